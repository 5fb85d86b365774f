/* Holds the functions of float_math.h and double_math.h to their bounds, on special and random operands:
 * check_generated_math COUNT. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "elements.h"
#include "float_math.h"

static const double specials[] = {0, 1, 2, 3, 0.5, 0x1p-149, 0x1p-126, 0x1p-1074, 0x1p127, 0x1p1023, INFINITY, NAN};
enum { SPECIALS = 2 * sizeof specials / sizeof *specials };

static uint64_t random_bits(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state ^ state >> 29;
}

/* The first operands are all the pairs of special values. Later ones are of any size, of a usual size, or whole. */
static double operand(long number, int which, int bits) {
    if (number < SPECIALS * SPECIALS) {
        const int place = which ? number / SPECIALS : number % SPECIALS;
        return place % 2 ? -specials[place / 2] : specials[place / 2];
    }
    const double fraction = (double)(int64_t)random_bits() * 0x1p-63;
    switch (random_bits() % 4) {
    case 0:
        return bits == 32 ? KILN_BITCAST(uint32_t, float, random_bits())
                          : KILN_BITCAST(uint64_t, double, random_bits());
    case 1: return ldexp(fraction, random_bits() % 24);
    case 2: return rint(fraction * 20);
    default: return fraction * 4;
    }
}

/* In units of the last place of a type with this many bits. */
static double error_of(long double want, double got, int bits) {
    const double rounded = bits == 32 ? (float)want : (double)want, smallest = bits == 32 ? 0x1p-149 : 0x1p-1074;
    if (isnan(want) || isnan(got)) return isnan(want) && isnan(got) ? 0 : INFINITY;
    if (!signbit(got) != !signbit(rounded)) return INFINITY;
    if (got == rounded) return 0;
    if (want == 0 || isinf(want)) return INFINITY;
    return fabsl(got - want) / fmaxl(ldexpl(1, ilogbl(want) - (bits == 32 ? 23 : 52)), smallest);
}

static int failures;

/* `ours` is an expression in the vectors x and y, and `exact` one in their lanes a and b. */
#define CHECK(type, bound, ours, exact)                                                                                \
    do {                                                                                                               \
        const int bits = 8 * sizeof(VELEMENT(type));                                                                   \
        double worst = 0;                                                                                              \
        for (long first = 0; first < count; first += VLANES_OF(type)) {                                                \
            type x = {0}, y = {0};                                                                                     \
            for (int lane = 0; lane < VLANES_OF(type); lane++)                                                         \
                x[lane] = operand(first + lane, 0, bits), y[lane] = operand(first + lane, 1, bits);                    \
            const type got = ours;                                                                                     \
            for (int lane = 0; lane < VLANES_OF(type); lane++) {                                                       \
                const long double a = x[lane], b __attribute__((unused)) = y[lane];                                    \
                worst = fmax(worst, error_of(exact, got[lane], bits));                                                 \
            }                                                                                                          \
        }                                                                                                              \
        printf("%-16s %.3g of %.3g\n", #ours, worst, (double)bound);                                                   \
        failures += worst > bound;                                                                                     \
    } while (0)

static vfloat vnormal(vfloat x) { return vselect(vabs(x) < 0x1p-126f, vsplat(0), x); }
static long double normal(long double x) { return x < 0x1p-126 ? 0 : x; }

int main(int words, char **word) {
    const long count = words > 1 ? atol(word[1]) : 1000000;
    CHECK(vfloat, 2.5, vsin(x), sinl(a));
    CHECK(vfloat, 2.5, vcos(x), cosl(a));
    CHECK(vfloat, 3, vatan2(x, y), atan2l(a, b));
    CHECK(vfloat, 8, vnormal(verfc(x)), normal(erfcl(a)));
    CHECK(vfloat, 1, vpow(x, y), powl(a, b));
    CHECK(vfloat, 0, vfmod(x, y), fmodl(a, b));
    CHECK(vfloat, 2, vhypot(x, y), hypotl(a, b));
    CHECK(vfloat, 0, vround(x), rintl(a));
    CHECK(vfloat, 0, vfloor(x), floorl(a));
    CHECK(vdouble, 3, vexp_64(x), expl(a));
    CHECK(vdouble, 4, verf_64(x), erfl(a));
    CHECK(vdouble, 8, verfc_64(x), erfcl(a));
    CHECK(vdouble, 3, vexpm1_64(x), expm1l(a));
    CHECK(vdouble, 3, vlog_64(x), logl(a));
    CHECK(vdouble, 3, vlog1p_64(x), log1pl(a));
    CHECK(vdouble, 3, vtanh_64(x), tanhl(a));
    CHECK(vdouble, 3, vsin_64(x), sinl(a));
    CHECK(vdouble, 3, vcos_64(x), cosl(a));
    CHECK(vdouble, 3, vatan2_64(x, y), atan2l(a, b));
    CHECK(vdouble, 0, vround_64(x), rintl(a));
    CHECK(vdouble, 0, vfloor_64(x), floorl(a));
    return failures;
}
