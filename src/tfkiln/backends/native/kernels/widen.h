/* Loads that widen narrow numbers to a vector of 32-bit lanes. */
#ifndef KILN_WIDEN_H
#define KILN_WIDEN_H

#include "vector.h"

/* GCC widens generic vectors in several steps where x86 has one instruction. */
#if KILN_AVX && defined(__AVX2__) && defined(__F16C__) && !defined(__clang__)
#define KILN_WIDEN_BY_BUILTIN 1
#endif

typedef int8_t vint8_unaligned __attribute__((vector_size(KILN_LANES), aligned(1), may_alias));
typedef int16_t vint16_unaligned __attribute__((vector_size(2 * KILN_LANES), aligned(2), may_alias));

KILN_INLINE vint vload_int8(const void *from) {
#if KILN_AVX512
    vint wide;
    __asm__("vpmovsxbd %1, %0" : "=v"(wide) : "m"(*(const vint8_unaligned *)from));
    return wide;
#elif KILN_WIDEN_BY_BUILTIN
    typedef long long halves __attribute__((vector_size(16)));
    typedef char bytes __attribute__((vector_size(16)));
    long long eight;
    memcpy(&eight, from, sizeof eight);
    return __builtin_ia32_pmovsxbd256((bytes)(halves){eight, 0});
#else
    return __builtin_convertvector(__builtin_convertvector(*(const vint8_unaligned *)from, vint16_unaligned), vint);
#endif
}

KILN_INLINE vint vload_int16(const void *from) {
#if KILN_AVX512
    vint wide;
    __asm__("vpmovsxwd %1, %0" : "=v"(wide) : "m"(*(const vint16_unaligned *)from));
    return wide;
#elif KILN_WIDEN_BY_BUILTIN
    return __builtin_ia32_pmovsxwd256(*(const vint16_unaligned *)from);
#else
    return __builtin_convertvector(*(const vint16_unaligned *)from, vint);
#endif
}

KILN_INLINE vfloat vload_bfloat16(const void *from) { return (vfloat)((vbits)vload_int16(from) << 16); }

/* For finite numbers only. */
KILN_INLINE vfloat vload_float16(const void *from) {
#if KILN_AVX512
    vfloat wide;
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*(const vint16_unaligned *)from));
    return wide;
#elif KILN_WIDEN_BY_BUILTIN
    return __builtin_ia32_vcvtph2ps256(*(const vint16_unaligned *)from);
#elif KILN_NEON
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
    /* Sign, exponent and fraction move to their places, and the product corrects the exponent's bias. */
    return (vfloat)((vbits)vload_int16(from) << 13 & 0x8fffe000) * 0x1p112f;
#endif
}

#endif
