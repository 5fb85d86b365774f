/* Elementary functions on a register of doubles. Each is within 3 ulp, and treats special values as libm does.
 *
 * The polynomials are Taylor series, cut off where the next term no longer counts.
 */
#ifndef KILN_DOUBLE_MATH_H
#define KILN_DOUBLE_MATH_H

#include "lanes.h"

typedef double vdouble __attribute__((vector_size(sizeof(vfloat))));
typedef int64_t vlong __attribute__((vector_size(sizeof(vfloat))));
typedef uint64_t vlong_bits __attribute__((vector_size(sizeof(vfloat))));

#define KILN_SIGN_BIT64 ((uint64_t)1 << 63)
#define KILN_ROUNDER64 0x1.8p52 /* Doubles of this size have no fraction, so adding it rounds into the low bits. */

KILN_INLINE vdouble vsplat_64(double x) { return VSPLAT(vdouble, x); }
KILN_INLINE vdouble vselect_64(vlong mask, vdouble yes, vdouble no) { return VSELECT(vdouble, mask, yes, no); }
KILN_INLINE vdouble vabs_64(vdouble x) { return (vdouble)((vlong_bits)x & ~KILN_SIGN_BIT64); }

KILN_INLINE vdouble vcopysign_64(vdouble magnitude, vdouble sign) {
    return (vdouble)((vlong_bits)vabs_64(magnitude) | ((vlong_bits)sign & KILN_SIGN_BIT64));
}

KILN_INLINE vdouble vfma_64(vdouble a, vdouble b, vdouble c) {
#if KILN_AVX512
    return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, KILN_USUAL_ROUNDING);
#elif KILN_AVX && defined(__FMA__) && !defined(__clang__)
    return __builtin_ia32_vfmaddpd256(a, b, c);
#elif KILN_NEON
    return vfmaq_f64(c, a, b);
#else
    return a * b + c;
#endif
}

KILN_INLINE vdouble vsqrt_64(vdouble x) {
#if KILN_AVX512 || KILN_AVX
    __asm__("vsqrtpd %1, %0" : "=v"(x) : "v"(x));
    return x;
#elif KILN_NEON
    return vsqrtq_f64(x);
#else
    return VBUILD(vdouble, __builtin_sqrt(x[lane]));
#endif
}

/* NaN if either operand is. */
KILN_INLINE vdouble vmax_64(vdouble a, vdouble b) { return vselect_64((vlong)((a > b) | (a != a)), a, b); }
KILN_INLINE vdouble vmin_64(vdouble a, vdouble b) { return vselect_64((vlong)((a < b) | (a != a)), a, b); }

/* Keeps a NaN in `x`. */
KILN_INLINE vdouble vclamp_64(vdouble x, double low, double high) {
    return vselect_64((vlong)(x < low), vsplat_64(low), vselect_64((vlong)(x > high), vsplat_64(high), x));
}

KILN_INLINE vdouble vround_64(vdouble x) {
    return vselect_64((vlong)(vabs_64(x) < 0x1p52), vcopysign_64(vabs_64(x) + 0x1p52 - 0x1p52, x), x);
}

KILN_INLINE vdouble vfloor_64(vdouble x) {
    const vdouble nearest = vround_64(x);
    return vselect_64((vlong)(nearest > x), nearest - 1.0, nearest);
}

#define vpolynomial_64(x, ...)                                                                                         \
    vhorner_64(x, (const double[]){__VA_ARGS__}, sizeof((const double[]){__VA_ARGS__}) / sizeof(double))

/* Even and odd powers are summed apart, which halves the chain of dependent operations. */
KILN_INLINE vdouble vhorner_64(vdouble x, const double *coefficients, size_t count) {
    vdouble sums[] = {vsplat_64(coefficients[0]), vsplat_64(coefficients[1])};
    KILN_UNROLL
    for (size_t i = 2; i < count; i++)
        sums[i % 2] = vfma_64(sums[i % 2], x * x, vsplat_64(coefficients[i]));
    return vfma_64(sums[count % 2], x, sums[1 - count % 2]);
}

#define KILN_LN2_HIGH 0x1.62e42ffp-1 /* Short enough that its product with an exponent is exact. */
#define KILN_LN2_LOW -0x1.718432a1b0e26p-35

/* e^x = 2^n (1 + excess), where the low bits of `exponent` hold n + 1023. */
typedef struct {
    vlong_bits exponent;
    vdouble excess;
} vexponential_64;

KILN_INLINE vexponential_64 vsplit_exp_64(vdouble x) {
    const vdouble rounded = vfma_64(x, vsplat_64(1.4426950408889634), vsplat_64(KILN_ROUNDER64 + 1023));
    const vdouble n = rounded - (KILN_ROUNDER64 + 1023);
    const vdouble r = vfma_64(n, vsplat_64(-KILN_LN2_LOW), vfma_64(n, vsplat_64(-KILN_LN2_HIGH), x));
    const vdouble series = vpolynomial_64(r, 1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880,
                                          1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2);
    return (vexponential_64){(vlong_bits)rounded, vfma_64(series, r * r, r)};
}

KILN_INLINE vdouble vpower_of_two_64(vlong_bits biased_exponent) { return (vdouble)(biased_exponent << 52); }

KILN_INLINE vdouble vexp_64(vdouble x) {
    const vexponential_64 e = vsplit_exp_64(vclamp_64(x, -746, 710));
    /* 2^n is applied in two halves, so that the result may be subnormal or overflow. */
    const vlong_bits both = e.exponent + 1023, half = both >> 1;
    return (e.excess + 1.0) * vpower_of_two_64(half) * vpower_of_two_64(both - half);
}

KILN_INLINE vdouble vexpm1_64(vdouble x) {
    const vexponential_64 e = vsplit_exp_64(vclamp_64(x, -40, 710));
    const vdouble half = vpower_of_two_64(e.exponent - 1); /* 2^n itself may overflow. */
    return vcopysign_64(vselect_64((vlong)(vabs_64(x) < 0.3), e.excess, 2.0 * vfma_64(e.excess, half, half - 0.5)), x);
}

KILN_INLINE vdouble vsigmoid_64(vdouble x) { return 1.0 / (1.0 + vexp_64(-x)); }

KILN_INLINE vdouble vtanh_64(vdouble x) {
    const vexponential_64 e = vsplit_exp_64(vclamp_64(vabs_64(x + x), 0, 40));
    const vdouble scale = vpower_of_two_64(e.exponent), expm1 = vfma_64(e.excess, scale, scale - 1.0);
    return vcopysign_64(expm1 / (expm1 + 2.0), x);
}

/* erfc x within 8 ulp. */
KILN_INLINE vdouble verfc_64(vdouble x) {
    /* erfc(a) = exp(-a^2) t p(t), with t = 4 / (4 + a). The square of `head` is exact. */
    const vdouble a = vclamp_64(vabs_64(x), 0, 27.5), t = 4.0 / (4.0 + a), head = (vdouble)((vlong_bits)a >> 27 << 27);
    const vdouble p = vpolynomial_64(
        t - 0.5625, 0.0017167294190651684, -0.001692898729787807, -0.004868805500056624, 0.004401362665885274,
        0.010407138397617234, -0.006533377234988122, -0.022651340291166288, 0.002548318732613741, 0.04892484405544371,
        0.03284185023315, -0.08013990342010331, -0.17674039277924125, -0.056040959712746086, 0.38729888663192885,
        1.040617372228764, 1.6343937743203993, 1.9249846801185757, 1.8376724945473775, 1.4733766496526504,
        1.0107421500723799, 0.5990076675876481, 0.3078220955665328);
    const vdouble rest = vpolynomial_64((head - a) * (head + a), 1. / 6, 1. / 2, 1, 1);
    const vdouble tail = vexp_64(-head * head) * (t * p * rest);
    return vselect_64((vlong)(x == 0.0), vsplat_64(1), vselect_64((vlong)(x < 0.0), 2.0 - tail, tail));
}

/* erf x within 4 ulp. */
KILN_INLINE vdouble verf_64(vdouble x) {
    const vdouble ratio = vpolynomial_64(x * x, -7.795898827002142e-10, 1.3720064546777686e-08, -1.6208483801871705e-07,
                                         1.6447424703317362e-06, -1.492473690741966e-05, 0.00012055294904839707,
                                         -0.0008548325975389692, 0.0052239776071164225, -0.02686617064323777,
                                         0.11283791670945006, -0.37612638903183543, 1.1283791670955126);
    return vselect_64((vlong)(vabs_64(x) < 1.0), x * ratio, vcopysign_64(1.0 - verfc_64(vabs_64(x)), x));
}

KILN_INLINE vdouble vlog_64(vdouble x) {
    const double infinity = __builtin_inf();
    const uint64_t root_half = 0x3fe6a09e667f3bcd, one = 0x3ff0000000000000;
    const vlong subnormal = (vlong)(x < 0x1p-1022);
    const vlong_bits bits = (vlong_bits)vselect_64(subnormal, x * 0x1p52, x) + (one - root_half);
    /* x = 2^n (1 + f) with 1 + f in [sqrt(1/2), sqrt(2)), and ln(1 + f) = 2 atanh(s) = f - s (f - odd_terms). */
    const vlong_bits exponent = (bits >> 52) - (vlong_bits)(subnormal & 52);
    const vdouble n = (vdouble)(exponent + (vlong_bits)vsplat_64(KILN_ROUNDER64)) - (KILN_ROUNDER64 + 1023);
    const vdouble f = (vdouble)((bits & 0xfffffffffffff) + root_half) - 1.0, s = f / (f + 2.0);
    const vdouble odd_terms =
        s * s * vpolynomial_64(s * s, 2. / 21, 2. / 19, 2. / 17, 2. / 15, 2. / 13, 2. / 11, 2. / 9, 2. / 7, .4, 2. / 3);
    const vdouble result = vfma_64(n, vsplat_64(KILN_LN2_HIGH), f + vfma_64(s, odd_terms - f, n * KILN_LN2_LOW));
    const vdouble special =
        vselect_64((vlong)(x == 0.0), vsplat_64(-infinity), (vdouble)((vlong)x | (vlong)(x < 0.0))); /* Ones are NaN. */
    return vselect_64((vlong)((x > 0.0) & (x < infinity)), result, special);
}

KILN_INLINE vdouble vlog1p_64(vdouble x) {
    /* The second term makes up for the rounding of the sum. */
    const vdouble sum = 1.0 + x, lost = (x - (sum - 1.0)) / sum;
    return vcopysign_64(vlog_64(sum) + vselect_64((vlong)(lost == lost), lost, vsplat_64(0)), x);
}

/* sin(x + quarters * pi / 2). Arguments beyond a million go to libm, which knows more digits of pi. */
KILN_INLINE vdouble vsine_64(vdouble x, const int quarters) {
    const vdouble rounded = vfma_64(x, vsplat_64(0.6366197723675814), vsplat_64(KILN_ROUNDER64));
    const vdouble n = rounded - KILN_ROUNDER64;
    const double half_pi[] = {0x1.921fb544p+0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69, 0x1.b839a252049c1p-104};
    vdouble r = x;
    KILN_UNROLL
    for (int i = 0; i < 4; i++)
        r = vfma_64(n, vsplat_64(-half_pi[i]), r);
    const vdouble z = r * r;
    const vdouble odd = vpolynomial_64(z, 1. / 355687428096000, -1. / 1307674368000, 1. / 6227020800, -1. / 39916800,
                                       1. / 362880, -1. / 5040, 1. / 120, -1. / 6);
    const vdouble even = vpolynomial_64(z, 1. / 20922789888000, -1. / 87178291200, 1. / 479001600, -1. / 3628800,
                                        1. / 40320, -1. / 720, 1. / 24, -1. / 2);
    const vlong_bits quadrant = (vlong_bits)rounded + quarters;
    const vdouble sine = vcopysign_64(vfma_64(odd * z, r, r), r), cosine = vfma_64(even, z, vsplat_64(1));
    vdouble y = (vdouble)((vlong_bits)vselect_64((vlong)((quadrant & 1) != 0), cosine, sine) ^ quadrant >> 1 << 63);
    const vlong large = (vlong)(vabs_64(x) > 1e6);
    if (__builtin_expect(vany((vint)large), false))
        for (int lane = 0; lane < VLANES_OF(vdouble); lane++)
            if (large[lane]) y[lane] = quarters ? __builtin_cos(x[lane]) : __builtin_sin(x[lane]);
    return y;
}

/* The angle of the point (x, y). */
KILN_INLINE vdouble vatan2_64(vdouble y, vdouble x) {
    const vlong is_steep = (vlong)(vabs_64(y) > vabs_64(x));
    const vdouble less = vselect_64(is_steep, vabs_64(x), vabs_64(y)),
                  more = vselect_64(is_steep, vabs_64(y), vabs_64(x));
    /* Two zeros give a slope of 0, and two infinities one of 1. */
    const vdouble equal = vselect_64((vlong)(more == 0.0), more, vsplat_64(1));
    const vdouble slope = vselect_64((vlong)(less == more), equal, less / more);
    /* atan s = atan c + atan((s - c) / (1 + s c)), with c the nearest of 0, 1/2 and 1. */
    const vlong is_middling = (vlong)(slope > 0.28), is_high = (vlong)(slope > 0.72);
    const vdouble c = vselect_64(is_high, vsplat_64(1), vselect_64(is_middling, vsplat_64(0.5), vsplat_64(0)));
    const vdouble of_half = vselect_64(is_middling, vsplat_64(0.4636476090008061), vsplat_64(0));
    const vdouble r = (slope - c) / vfma_64(slope, c, vsplat_64(1)), z = r * r;
    const vdouble excess = vpolynomial_64(z, -1. / 27, 1. / 25, -1. / 23, 1. / 21, -1. / 19, 1. / 17, -1. / 15, 1. / 13,
                                          -1. / 11, 1. / 9, -1. / 7, 1. / 5, -1. / 3);
    const vdouble octant = vselect_64(is_high, vsplat_64(0.7853981633974483), of_half) + vfma_64(excess * z, r, r);
    const vdouble quadrant = vselect_64(is_steep, 1.5707963267948966 - octant, octant);
    return vcopysign_64(vselect_64((vlong)((vlong)x < 0), 3.141592653589793 - quadrant, quadrant), y);
}

KILN_INLINE vdouble vsin_64(vdouble x) { return vsine_64(x, 0); }
KILN_INLINE vdouble vcos_64(vdouble x) { return vsine_64(x, 1); }

#endif
