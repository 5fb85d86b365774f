/* Elementary functions on vectors, without branches or tables.
 *
 * Each error bound holds over the whole range of floats, with or without fused multiply-adds. NaN gives NaN, and
 * infinities and signed zeros give what libm does. The polynomials are minimax fits on the intervals named.
 */
#ifndef KILN_VECTOR_MATH_H
#define KILN_VECTOR_MATH_H

#include "vector.h"

/* Horner's rule. Coefficients run from the highest power down. */
#define vpolynomial(x, ...)                                                                                            \
    vhorner(x, (const float[]){__VA_ARGS__}, sizeof((const float[]){__VA_ARGS__}) / sizeof(float))

KILN_INLINE vfloat vhorner(vfloat x, const float *coefficients, size_t count) {
    vfloat sum = vsplat(coefficients[0]);
    KILN_UNROLL
    for (size_t i = 1; i < count; i++)
        sum = vfma(sum, x, vsplat(coefficients[i]));
    return sum;
}

/* x = n ln 2 + rest, with n whole and |rest| <= (ln 2) / 2. The low bits of `exponent` hold n + 127. */
typedef struct {
    vbits exponent;
    vfloat rest;
} vreduced;

KILN_INLINE vreduced vreduce_ln2(vfloat x) {
    const float rounder = 0x1.8p23f + 127; /* Floats of this size have no fraction. */
    vfloat rounded = vfma(x, vsplat(1.44269504f), vsplat(rounder));
    vfloat n = rounded - rounder;
    vfloat rest = vfma(n, vsplat(-0x1.62e4p-1f), x); /* Exact: this part of ln 2 is short. */
    return (vreduced){(vbits)rounded, vfma(n, vsplat(-0x1.7f7d1cp-20f), rest)};
}

KILN_INLINE vfloat vpower_of_two(vbits biased_exponent) { return (vfloat)(biased_exponent << 23); }

/* e^r - 1 for |r| <= (ln 2) / 2. */
KILN_INLINE vfloat vexpm1_reduced(vfloat r) {
    return vfma(vpolynomial(r, 1.3814613e-3f, 8.36871e-3f, 4.166839e-2f, 1.6666521e-1f, 4.9999994e-1f), r * r, r);
}

/* e^x within 1.5 ulp. */
KILN_INLINE vfloat vexp(vfloat x) {
    vreduced reduced = vreduce_ln2(vclamp(x, -104.0f, 89.0f));
    /* 2^n is applied in two halves, so that the result may be subnormal or overflow. */
    vbits both = reduced.exponent + 127, half = both >> 1;
    return (vexpm1_reduced(reduced.rest) + 1.0f) * vpower_of_two(half) * vpower_of_two(both - half);
}

/* e^x within 3 ulp for x in [-87, 88], 0 below -87.7 and infinite from 88.4 to 89. Not for x above 89. */
KILN_INLINE vfloat vexp_quick(vfloat x) {
    vreduced reduced = vreduce_ln2(vat_least(x, vsplat(-88.0f)));
    vfloat near_one = vpolynomial(reduced.rest, 8.312525e-3f, 4.1890115e-2f, 1.6667114e-1f, 4.999923e-1f, 1.0f, 1.0f);
    return near_one * vpower_of_two(reduced.exponent);
}

/* e^x - 1 within 2.5 ulp. */
KILN_INLINE vfloat vexpm1(vfloat x) {
    vreduced reduced = vreduce_ln2(vclamp(x, -20.0f, 89.0f));
    /* Half of the result is worked out, since 2^n itself may overflow. */
    vfloat near_zero = vexpm1_reduced(reduced.rest), half = vpower_of_two(reduced.exponent - 1);
    return vcopysign(vselect(vabs(x) < 0.3f, near_zero, 2.0f * vfma(near_zero, half, half - 0.5f)), x);
}

/* ln x within 1.5 ulp. */
KILN_INLINE vfloat vlog(vfloat x) {
    const float infinity = __builtin_inff();
    const uint32_t root_half = 0x3f3504f3;
    vint subnormal = x < 0x1p-126f;
    vbits bits = (vbits)vselect(subnormal, x * 0x1p23f, x) - root_half;
    /* x = 2^n (1 + f) with 1 + f in [sqrt(1/2), sqrt(2)), and ln(1 + f) = 2 atanh(s) = f - s (f - odd_terms). */
    vfloat n = __builtin_convertvector(((vint)bits >> 23) - (subnormal & 23), vfloat);
    vfloat f = (vfloat)((bits & 0x7fffff) + root_half) - 1.0f;
    vfloat s = f / (f + 2.0f);
    vfloat odd_terms = s * s * vpolynomial(s * s, 2.9874596e-1f, 3.9977443e-1f, 6.6666776e-1f);
    vfloat small = vfma(s, odd_terms - f, n * 0x1.7f7d1cp-20f);
    vfloat result = vfma(n, vsplat(0x1.62e4p-1f), f + small);
    vfloat special = vselect(x == 0.0f, vsplat(-infinity), vselect(x < 0.0f, vsplat(__builtin_nanf("")), x));
    return vselect((x > 0.0f) & (x < infinity), result, special);
}

/* ln(1 + x) within 2.5 ulp. */
KILN_INLINE vfloat vlog1p(vfloat x) {
    /* The second term makes up for the rounding of the sum. */
    vfloat sum = 1.0f + x, lost = (x - (sum - 1.0f)) / sum;
    return vcopysign(vlog(sum) + vselect(lost == lost, lost, vsplat(0)), x);
}

/* 1 / (1 + e^-x) within 4 ulp. Results under 2^-126 may be 0. */
KILN_INLINE vfloat vsigmoid(vfloat x) { return 1.0f / (1.0f + vexp_quick(vat_most(-x, vsplat(89.0f)))); }

/* tanh x within 3.5 ulp. */
KILN_INLINE vfloat vtanh(vfloat x) {
    vreduced reduced = vreduce_ln2(vat_most(vabs(x + x), vsplat(20.0f)));
    vfloat scale = vpower_of_two(reduced.exponent);
    vfloat expm1 = vfma(vexpm1_reduced(reduced.rest), scale, scale - 1.0f);
    return vcopysign(expm1 / (expm1 + 2.0f), x);
}

/* The chance that a standard normal variable is further than z >= 0 from zero, within 4e-7. */
KILN_INLINE vfloat vnormal_tails(vfloat z) {
    /* Fitted on [0, 5.5]. Beyond, it falls faster than the true logarithm, which is already negligible. */
    vfloat slope = vpolynomial(z, -1.5126153e-6f, 2.2603017e-5f, -1.1002377e-4f, -1.3343837e-4f, 4.9371663e-3f,
                               -3.6410123e-2f, -3.1829327e-1f, -7.978858e-1f);
    return vexp_quick(slope * z);
}

/* erf x within 2 ulp. */
KILN_INLINE vfloat verf(vfloat x) {
    vfloat excess = vpolynomial(x * x, 7.889123e-5f, -8.020842e-4f, 5.1895357e-3f, -2.6854444e-2f, 1.12836e-1f,
                                -3.7612626e-1f, 1.2837917e-1f); /* erf(x) / x - 1 on [-1, 1] */
    vfloat large = 1.0f - vnormal_tails(vabs(x) * 1.41421356f);
    return vselect(vabs(x) < 1.0f, vfma(excess, x, x), vcopysign(large, x));
}

/* x (1 + erf(x / sqrt 2)) / 2 within 3e-7 |x|. */
KILN_INLINE vfloat vgelu(vfloat x) {
    vfloat tail = 0.5f * vnormal_tails(vabs(x));
    return x * vselect(x < 0.0f, tail, 1.0f - tail);
}

/* x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2 within 3e-7 |x|. */
KILN_INLINE vfloat vgelu_tanh(vfloat x) {
    return x * vsigmoid(x * vpolynomial(x * x, 0.044715f * 1.59576912f, 1.59576912f));
}

/* x sigmoid(x) within 3e-7 |x|. That bound leaves room for a rough reduction: e^-x = 2^n 2^rest. */
KILN_INLINE vfloat vswish(vfloat x) {
    const float rounder = 0x1.8p23f + 127;
    const vfloat bounded = vclamp(x, -88.5f, 87.0f), to_power_of_two = vsplat(-1.44269504f);
    const vfloat rounded = vfma(bounded, to_power_of_two, vsplat(rounder));
    const vfloat rest = vfma(bounded, to_power_of_two, rounder - rounded);
    const vfloat near_one = vpolynomial(rest, 1.3300264e-3f, 9.6697088e-3f, 5.5505598e-2f, 2.4022281e-1f, 6.9314718e-1f, 1.0f);
    return x / vfma(near_one, vpower_of_two((vbits)rounded), vsplat(1));
}

#endif
