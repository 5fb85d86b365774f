/* Holds each function of vector_math.h to its stated bound, on every STRIDE-th float: check_vector_math STRIDE. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "vector_math.h"

typedef enum { IN_ULPS, IN_NORMAL_ULPS, TIMES_X } unit;

typedef struct {
    const char *name;
    vfloat (*ours)(vfloat);
    double (*exact)(double);
    double bound;
    unit unit;
} claim;

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static double swish(double x) { return x * sigmoid(x); }
static double gelu(double x) { return x * erfc(-x / sqrt(2)) / 2; }
static double gelu_tanh(double x) { return x * sigmoid(2 * sqrt(2 / acos(-1)) * (x + 0.044715 * x * x * x)); }
static double exp_in_range(double x) { return exp(x < -87 || x > 88 ? 0 : x); }
static vfloat vexp_quick_in_range(vfloat x) { return vexp_quick(vselect((x < -87) | (x > 88), vsplat(0), x)); }

static const claim claims[] = {
    {"exp", vexp, exp, 1.5, IN_ULPS},        {"exp_quick", vexp_quick_in_range, exp_in_range, 3, IN_ULPS},
    {"log", vlog, log, 1.5, IN_ULPS},        {"sigmoid", vsigmoid, sigmoid, 4, IN_NORMAL_ULPS},
    {"tanh", vtanh, tanh, 3.5, IN_ULPS},     {"erf", verf, erf, 2, IN_ULPS},
    {"gelu", vgelu, gelu, 3e-7, TIMES_X},    {"gelu_tanh", vgelu_tanh, gelu_tanh, 3e-7, TIMES_X},
    {"swish", vswish, swish, 3e-7, TIMES_X}, {"expm1", vexpm1, expm1, 2.5, IN_ULPS},
    {"log1p", vlog1p, log1p, 2.5, IN_ULPS},
};

static double error_of(const claim *claim, float x, float got) {
    const double want = claim->exact(x);
    if (isnan(want) || isnan(got)) return isnan(want) && isnan(got) ? 0 : INFINITY;
    if (signbit(got) != signbit((float)want)) return INFINITY;
    if (got == (float)want) return 0;
    if (x == 0 || isinf(x)) return INFINITY;
    if (claim->unit == TIMES_X) return fabs(got - want) / fmax(fabsf(x), 0x1p-126);
    if (claim->unit == IN_NORMAL_ULPS && want < 0x1p-126 && got < 0x1p-126) return 0;
    return fabs(got - want) / fmax(ldexp(1, ilogb(want) - 23), 0x1p-149);
}

static double worst_error(const claim *claim, vfloat x, double worst) {
    const vfloat y = claim->ours(x);
    for (int lane = 0; lane < KILN_LANES; lane++)
        worst = fmax(worst, error_of(claim, x[lane], y[lane]));
    return worst;
}

int main(int count, char **words) {
    const uint64_t stride = count > 1 ? strtoul(words[1], NULL, 10) : 1;
    const float edges[] = {0, 1, 0x1p-149f, 0x1p-126f, 0x1.fffffep127f, 88.72283f, 88.72284f, INFINITY, NAN};
    int failures = 0;
    for (const claim *claim = claims; claim < claims + sizeof claims / sizeof *claims; claim++) {
        double worst = 0;
        for (size_t i = 0; i < sizeof edges / sizeof *edges; i++)
            worst = worst_error(claim, vsplat(-edges[i]), worst_error(claim, vsplat(edges[i]), worst));
        for (uint64_t bits = 0; bits >> 32 == 0;) {
            vbits x = {0};
            for (int lane = 0; lane < KILN_LANES; lane++, bits += stride)
                x[lane] = (uint32_t)bits;
            worst = worst_error(claim, (vfloat)x, worst);
        }
        printf("%-10s %.3g of %.3g\n", claim->name, worst, claim->bound);
        failures += worst > claim->bound;
    }
    return failures;
}
