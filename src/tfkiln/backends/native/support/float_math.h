/* The functions on a register of 4-byte elements that generated loops use and kernels do not. See vector_math.h. */
#ifndef KILN_FLOAT_MATH_H
#define KILN_FLOAT_MATH_H

#include "double_math.h"
#include "vector_math.h"

/* One half of the lanes as doubles, and two such halves as one vector again. */
#define VHALF_AS_DOUBLES(x, half) VBUILD(vdouble, (x)[(half) * (KILN_LANES / 2) + lane])
#define VJOINED(type, halves)                                                                                          \
    ({                                                                                                                 \
        typedef VELEMENT(type) part __attribute__((vector_size(sizeof(type) / 2)));                                    \
        const part low = VCONVERT(part, halves[0]), high = VCONVERT(part, halves[1]);                                  \
        VBUILD(type, (lane < KILN_LANES / 2 ? low : high)[lane % (KILN_LANES / 2)]);                                   \
    })

KILN_INLINE vfloat vsqrt(vfloat x) {
#if KILN_AVX512 || KILN_AVX
    __asm__("vsqrtps %1, %0" : "=v"(x) : "v"(x));
    return x;
#elif KILN_NEON
    return vsqrtq_f32(x);
#else
    return VBUILD(vfloat, __builtin_sqrtf(x[lane]));
#endif
}

/* To the nearest whole number, and to the even one of two. Floats of 2^23 and more have no fraction. */
KILN_INLINE vfloat vround(vfloat x) {
#if KILN_AVX
    return __builtin_ia32_roundps256(x, 8);
#elif KILN_NEON
    return vrndnq_f32(x);
#else
    return vselect(vabs(x) < 0x1p23f, vcopysign(vabs(x) + 0x1p23f - 0x1p23f, x), x);
#endif
}

KILN_INLINE vfloat vfloor(vfloat x) {
#if KILN_AVX
    return __builtin_ia32_roundps256(x, 9);
#elif KILN_NEON
    return vrndmq_f32(x);
#else
    return vselect(vround(x) > x, vround(x) - 1.0f, vround(x));
#endif
}

static __attribute__((noinline, unused)) vfloat vsine_of_large(vfloat x, int quarters) {
    const vdouble halves[] = {vsine_64(VHALF_AS_DOUBLES(x, 0), quarters), vsine_64(VHALF_AS_DOUBLES(x, 1), quarters)};
    return VJOINED(vfloat, halves);
}

/* sin(x + quarters * pi / 2) within 2.5 ulp. */
KILN_INLINE vfloat vsine(vfloat x, const int quarters) {
    const vfloat rounded = vfma(x, vsplat(0.63661977f), vsplat(0x1.8p23f)), n = rounded - 0x1.8p23f;
    /* All but the last have 11 bits, so their products with an n below 2^13 are exact. */
    const float half_pi[] = {0x1.92p+0f, 0x1.fb4p-12f, 0x1.444p-24f, 0x1.68cp-39f, 0x1.1a6264p-54f};
    vfloat r = x;
    KILN_UNROLL
    for (int i = 0; i < 5; i++)
        r = vfma(n, vsplat(-half_pi[i]), r);
    const vfloat z = r * r;
    const vfloat sine = vfma(vpolynomial(z, -1.9515367e-4f, 8.332164e-3f, -0.16666655f) * z, r, r);
    const vfloat cosine = vpolynomial(z, 2.4436285e-5f, -1.3887349e-3f, 4.1666646e-2f, -0.5f, 1.0f);
    const vbits quadrant = (vbits)rounded + quarters;
    const vfloat y = (vfloat)((vbits)vselect((quadrant & 1) != 0, cosine, vcopysign(sine, r)) ^ quadrant >> 1 << 31);
    const vint large = vabs(x) > 12000.0f;
    return __builtin_expect(vany(large), false) ? vselect(large, vsine_of_large(x, quarters), y) : y;
}

KILN_INLINE vfloat vsin(vfloat x) { return vsine(x, 0); }
KILN_INLINE vfloat vcos(vfloat x) { return vsine(x, 1); }

/* The angle of the point (x, y) within 3 ulp. */
KILN_INLINE vfloat vatan2(vfloat y, vfloat x) {
    const vint is_steep = vabs(y) > vabs(x);
    const vfloat less = vselect(is_steep, vabs(x), vabs(y)), more = vselect(is_steep, vabs(y), vabs(x));
    /* Two zeros give a slope of 0, and two infinities one of 1. */
    const vfloat slope = vselect(less == more, vselect(more == 0.0f, more, vsplat(1)), less / more), z = slope * slope;
    const vfloat excess = vpolynomial(z, 2.9745866e-3f, -1.6581168e-2f, 4.3553516e-2f, -7.580576e-2f, 0.106789395f,
                                      -0.14214209f, 0.19994137f, -0.33333167f);
    const vfloat octant = vfma(excess * z, slope, slope), quadrant = vselect(is_steep, 1.5707964f - octant, octant);
    return vcopysign(vselect((vint)x < 0, 3.1415927f - quadrant, quadrant), y);
}

/* erfc x within 8 ulp. Results under 2^-126 may be 0. */
KILN_INLINE vfloat verfc(vfloat x) {
    /* erfc(a) = exp(-a^2) t p(t), with t = 2 / (2 + a). The square of `head` is exact. */
    const vfloat a = vat_most(vabs(x), vsplat(10.1f)), t = 2.0f / (2.0f + a), head = (vfloat)((vbits)a & 0xfffff000);
    const vfloat p = vpolynomial(t - 0.5f, 1.198171e-2f, -6.773155e-2f, 4.648691e-2f, 9.73734e-2f, -0.10296341f,
                                 -0.17202252f, 0.14574361f, 0.55894303f, 0.6871609f, 0.51079136f);
    /* What the square of `head` leaves out joins the argument of exp once that is reduced. */
    const vreduced reduced = vreduce_ln2(vat_least(-head * head, vsplat(-88.0f)));
    const vfloat near_one = vexpm1_reduced(vfma(head - a, head + a, reduced.rest)) + 1.0f;
    const vfloat tail = near_one * (t * p) * vpower_of_two(reduced.exponent);
    return vselect(x == 0.0f, vsplat(1), vselect(x < 0.0f, 2.0f - tail, tail));
}

/* x^y, worked out in doubles and so within 1 ulp. */
KILN_INLINE vfloat vpow(vfloat x, vfloat y) {
    const vfloat base = vabs(x), infinity = vsplat(__builtin_inff());
    vdouble halves[2];
    KILN_UNROLL
    for (int half = 0; half < 2; half++)
        halves[half] = vexp_64(VHALF_AS_DOUBLES(y, half) * vlog_64(VHALF_AS_DOUBLES(base, half)));
    const vint is_whole = vfloor(y) == y, is_odd = is_whole & (vfloor(y * 0.5f) != y * 0.5f);
    const vint is_one = (y == 0.0f) | (x == 1.0f) | ((base == 1.0f) & (vabs(y) == infinity));
    const vfloat magnitude = vselect(is_one, vsplat(1), VJOINED(vfloat, halves));
    const vint has_no_root = (x < 0.0f) & (x > -infinity) & ~is_whole; /* A lane of ones is a NaN. */
    return (vfloat)((vint)vselect(is_odd, vcopysign(magnitude, x), magnitude) | has_no_root);
}

/* fmod, which is exact in doubles while the quotient is small. */
KILN_INLINE vfloat vfmod(vfloat x, vfloat y) {
    const vfloat dividend = vabs(x), divisor = vabs(y);
    vdouble halves[2];
    KILN_UNROLL
    for (int half = 0; half < 2; half++) {
        const vdouble a = VHALF_AS_DOUBLES(dividend, half), b = VHALF_AS_DOUBLES(divisor, half);
        halves[half] = a - vfloor_64(a / b) * b;
    }
    vfloat rest = vcopysign(VJOINED(vfloat, halves), x);
    const vint is_hard = ~((dividend < divisor * 0x1p27f) & (divisor < __builtin_inff()));
    if (__builtin_expect(vany(is_hard), false))
        KILN_EACH_LANE if (is_hard[lane]) rest[lane] = __builtin_fmodf(x[lane], y[lane]);
    return rest;
}

/* sqrt(x^2 + y^2) within 2 ulp. A power of two brings the squares into range. */
KILN_INLINE vfloat vhypot(vfloat x, vfloat y) {
    const vfloat size = vabs(x) + vabs(y), infinity = vsplat(__builtin_inff());
    const vfloat scale =
        vselect(size > 0x1p50f, vsplat(0x1p-80f), vselect(size < 0x1p-50f, vsplat(0x1p100f), vsplat(1)));
    const vfloat a = x * scale, b = y * scale, inverse = (vfloat)(0x7f000000 - (vbits)scale);
    return vselect((vabs(x) == infinity) | (vabs(y) == infinity), infinity, vsqrt(vfma(a, a, b * b)) * inverse);
}

/* As kiln_quotient and kiln_remainder. Doubles divide 32-bit integers exactly. */
KILN_INLINE vint vquotient(vint a, vint b) {
    const vint is_special = (b == 0) | (b == -1), divisor = VSELECT(vint, is_special, VSPLAT(vint, 1), b);
    const vdouble halves[] = {VHALF_AS_DOUBLES(a, 0) / VHALF_AS_DOUBLES(divisor, 0),
                              VHALF_AS_DOUBLES(a, 1) / VHALF_AS_DOUBLES(divisor, 1)};
    return VSELECT(vint, is_special, (vint) - (vbits)a & b, VJOINED(vint, halves));
}

KILN_INLINE vint vremainder(vint a, vint b) { return (vint)((vbits)a - (vbits)vquotient(a, b) * (vbits)b) & (b != 0); }

/* As kiln_truncate_int32. */
KILN_INLINE vint vtruncate(vfloat x) { return VCONVERT(vint, vselect(vabs(x) < 0x1p31f, x, vsplat(-0x1p31f))); }

/* As the conversions of single 16-bit floats in elements.h. */
KILN_INLINE vfloat vfrom_bfloat16(vuint16 x) { return (vfloat)(VWIDEN(vbits, x) << 16); }

KILN_INLINE vuint16 vto_bfloat16(vfloat x) {
    const vbits bits = (vbits)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return VCONVERT(vuint16, VSELECT(vbits, x != x, bits | 0x400000, rounded) >> 16);
}

KILN_INLINE vfloat vfrom_float16(vuint16 x) {
#if KILN_AVX512 || (KILN_AVX && defined(__F16C__))
    vfloat wide;
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "v"(x));
    return wide;
#elif KILN_NEON
    return vcvt_f32_f16(vreinterpret_f16_u16(x));
#else
    const vint bits = VWIDEN(vint, x), exponent = bits & 0x7c00, rest = (bits & 0x7fff) << 13;
    const vfloat normal = (vfloat)VSELECT(vint, exponent == 0x7c00, rest | 0x7f800000, rest + ((127 - 15) << 23));
    const vfloat magnitude = vselect(exponent == 0, VCONVERT(vfloat, bits & 0x3ff) * 0x1p-24f, normal);
    return vcopysign(magnitude, (vfloat)((vbits)bits << 16));
#endif
}

KILN_INLINE vuint16 vto_float16(vfloat x) {
#if KILN_AVX512 || (KILN_AVX && defined(__F16C__))
    vuint16 narrow;
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(x));
    return narrow;
#elif KILN_NEON
    return vreinterpret_u16_f16(vcvt_f16_f32(x));
#else
    const vfloat magnitude = vabs(x);
    const vbits bits = (vbits)magnitude, normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    const vbits finite = VSELECT(vbits, magnitude < 0x1p-14f, (vbits)(magnitude + 0.5f) & 0x7ff, normal);
    const vbits special = 0x7c00 | ((vbits)(x != x) & 0x200);
    return VCONVERT(vuint16, VSELECT(vbits, magnitude < 65520.0f, finite, special) | ((vbits)x >> 16 & 0x8000));
#endif
}

#endif
