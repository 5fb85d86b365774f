/* Operations on single elements that C lacks, or leaves undefined for some operands. */
#ifndef KILN_ELEMENTS_H
#define KILN_ELEMENTS_H

#include "common.h"

typedef uint64_t kiln_any_word __attribute__((may_alias, aligned(4)));

#define KILN_BITCAST(from, to, x)                                                                                      \
    (((union {                                                                                                         \
         from given;                                                                                                   \
         to wanted;                                                                                                    \
     }){x})                                                                                                            \
         .wanted)

KILN_INLINE float kiln_from_bfloat16(uint16_t x) { return KILN_BITCAST(uint32_t, float, (uint32_t)x << 16); }

KILN_INLINE uint16_t kiln_to_bfloat16(float x) {
    const uint32_t bits = KILN_BITCAST(float, uint32_t, x);
    return (uint16_t)(x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

KILN_INLINE float kiln_from_float16(uint16_t x) {
    const uint32_t sign = (uint32_t)(x & 0x8000) << 16, rest = (uint32_t)(x & 0x7fff) << 13;
    const float subnormal = (float)(x & 0x3ff) * 0x1p-24f;
    const uint32_t exponent = x & 0x7c00, rebased = rest + ((127 - 15) << 23);
    const uint32_t magnitude = exponent == 0x7c00 ? rest | 0x7f800000
                               : exponent         ? rebased
                                                  : KILN_BITCAST(float, uint32_t, subnormal);
    return KILN_BITCAST(uint32_t, float, sign | magnitude);
}

KILN_INLINE uint16_t kiln_to_float16(float x) {
    const uint32_t bits = KILN_BITCAST(float, uint32_t, x), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
    const float magnitude = __builtin_fabsf(x);
    if (!(magnitude < 65520.0f)) return (uint16_t)(sign | (x != x ? 0x7e00 : 0x7c00));
    /* Floats near one half are as far apart as subnormal halves, so the addition does the rounding. */
    if (magnitude < 0x1p-14f) return (uint16_t)(sign | (KILN_BITCAST(float, uint32_t, magnitude + 0.5f) & 0x7ff));
    return (uint16_t)(sign | (rest - ((127 - 15) << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}

KILN_INLINE int8_t kiln_from_int4(uint8_t x) { return (int8_t)(((x & 15) ^ 8) - 8); }
KILN_INLINE uint8_t kiln_to_int4(int8_t x) { return x & 15; }
KILN_INLINE uint8_t kiln_from_uint4(uint8_t x) { return x & 15; }
KILN_INLINE uint8_t kiln_to_uint4(uint8_t x) { return x & 15; }

/* What is out of range gives what it does in TensorFlow on x86. */
KILN_INLINE int32_t kiln_truncate_int32(double x) { return x > -0x1p31 && x < 0x1p31 ? (int32_t)x : INT32_MIN; }
KILN_INLINE int64_t kiln_truncate_int64(double x) { return x > -0x1p63 && x < 0x1p63 ? (int64_t)x : INT64_MIN; }

KILN_INLINE uint64_t kiln_truncate_uint64(double x) {
    return x >= 0x1p63 && x < 0x1p64 ? (uint64_t)x : (uint64_t)kiln_truncate_int64(x);
}

KILN_INLINE int64_t kiln_quotient(int64_t a, int64_t b) { return b == -1 ? (int64_t)-(uint64_t)a : b ? a / b : 0; }
KILN_INLINE int64_t kiln_remainder(int64_t a, int64_t b) { return b == -1 || b == 0 ? 0 : a % b; }

KILN_INLINE uint64_t kiln_power(uint64_t base, uint64_t exponent) {
    uint64_t power = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) power *= base;
    return power;
}

KILN_INLINE double kiln_gelu(double x) { return 0.5 * x * __builtin_erfc(-0.7071067811865476 * x); }

KILN_INLINE double kiln_gelu_tanh(double x) {
    return 0.5 * x * (1 + __builtin_tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)));
}

/* e^z - 1 and ln(1 + z), without the cancellation near zero. */
KILN_INLINE double _Complex kiln_complex_expm1(double _Complex z) {
    const double x = __real__ z, y = __imag__ z, half = __builtin_sin(y / 2);
    const double real = __builtin_expm1(x) * __builtin_cos(y) - 2 * half * half;
    return __builtin_complex(real, __builtin_exp(x) * __builtin_sin(y));
}

KILN_INLINE double _Complex kiln_complex_log1p(double _Complex z) {
    const double x = __real__ z, y = __imag__ z;
    if (!(__builtin_cabs(z) < 0.5)) return __builtin_clog(1 + z);
    return __builtin_complex(__builtin_log1p(x * (2 + x) + y * y) / 2, __builtin_atan2(y, 1 + x));
}

#endif
