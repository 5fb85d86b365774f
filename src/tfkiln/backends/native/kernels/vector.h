/* Vectors of floats, as wide as the target's registers.
 *
 * Arithmetic is written with the ordinary operators of the GCC and Clang vector extensions, which also broadcast a
 * scalar operand. Define KILN_LANES as 4, 8 or 16 to choose another width: the compiler then splits or joins registers.
 */
#ifndef KILN_VECTOR_H
#define KILN_VECTOR_H

#include "common.h"

#ifndef KILN_LANES
#if defined(__AVX512F__)
#define KILN_LANES 16
#elif defined(__AVX__)
#define KILN_LANES 8
#else
#define KILN_LANES 4
#endif
#endif

/* x86 instructions are reached through built-ins and assembly, because parsing <immintrin.h> takes longer than
 * compiling a kernel. */
#if defined(__AVX512BW__) && defined(__AVX512DQ__) && KILN_LANES == 16
#define KILN_AVX512 1
#elif defined(__AVX__) && KILN_LANES == 8
#define KILN_AVX 1
#elif defined(__aarch64__) && KILN_LANES == 4
#define KILN_NEON 1
#include <arm_neon.h>
#endif

typedef float vfloat __attribute__((vector_size(4 * KILN_LANES)));
typedef int32_t vint __attribute__((vector_size(4 * KILN_LANES))); /* Also what a comparison gives: 0 or -1 a lane. */
typedef uint32_t vbits __attribute__((vector_size(4 * KILN_LANES)));
typedef float vfloat_unaligned __attribute__((vector_size(4 * KILN_LANES), aligned(4), may_alias));

#define KILN_SIGN_BIT 0x80000000u

#if KILN_AVX512
enum { KILN_USUAL_ROUNDING = 4 };
KILN_INLINE uint16_t kiln_first_bits(ptrdiff_t count) { return count > 0 ? (1u << count) - 1 : 0; }
#endif

KILN_INLINE vfloat vsplat(float x) { return x - (vfloat){0}; /* Adding zero would lose the sign of -0. */ }
KILN_INLINE vfloat vload(const float *from) { return *(const vfloat_unaligned *)from; }
KILN_INLINE void vstore(float *to, vfloat x) { *(vfloat_unaligned *)to = x; }

KILN_INLINE vint vlane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vint lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return lanes;
}

KILN_INLINE vfloat vselect(vint mask, vfloat yes, vfloat no) {
#if KILN_AVX
    return __builtin_ia32_blendvps256(no, yes, (vfloat)mask);
#else
    return (vfloat)((mask & (vint)yes) | (~mask & (vint)no));
#endif
}

KILN_INLINE vint vfirst_lanes(ptrdiff_t count) { return vlane_numbers() < (int32_t)kiln_least(count, KILN_LANES); }

/* Copies fewer floats than a vector holds, in pieces of fixed sizes. A masked store is slower than that on AMD. */
KILN_INLINE void kiln_copy_few(void *to, const void *from, ptrdiff_t count) {
    if (count <= 0) return;
    KILN_UNROLL
    for (int piece = KILN_LANES / 2; piece > 0; piece /= 2) {
        const ptrdiff_t done = (count & -(2 * piece)) * sizeof(float);
        if (count & piece) memcpy((char *)to + done, (const char *)from + done, piece * sizeof(float));
    }
}

/* The first `count` lanes, which may be more than there are, or fewer than none. The others are `fill`. */
KILN_INLINE vfloat vload_first(const float *from, ptrdiff_t count, float fill) {
    if (count >= KILN_LANES) return vload(from);
#if KILN_AVX512
    return __builtin_ia32_loadups512_mask((const void *)from, vsplat(fill), kiln_first_bits(count));
#elif KILN_AVX
    const vint wanted = vfirst_lanes(count);
    return (vfloat)((vint)__builtin_ia32_maskloadps256((const vfloat *)from, wanted) | (~wanted & (vint)vsplat(fill)));
#else
    vfloat x = vsplat(fill);
    kiln_copy_few(&x, from, count);
    return x;
#endif
}

KILN_INLINE void vstore_first(float *to, vfloat x, ptrdiff_t count) {
    if (count >= KILN_LANES)
        vstore(to, x);
    else
#if KILN_AVX512
        __builtin_ia32_storeups512_mask((void *)to, x, kiln_first_bits(count));
#else
        kiln_copy_few(to, &(vfloat[]){x}, count);
#endif
}

/* a * b + c, in one rounding where the target can. */
KILN_INLINE vfloat vfma(vfloat a, vfloat b, vfloat c) {
#if KILN_AVX512
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, KILN_USUAL_ROUNDING);
#elif KILN_AVX && defined(__FMA__) && !defined(__clang__)
    return __builtin_ia32_vfmaddps256(a, b, c);
#elif KILN_NEON
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

/* sum + a * b, for a sum that stays in its register through an unrolled loop. Left to choose among the instruction's
 * forms, GCC moves such sums from register to register, and with all the registers in use, through memory. */
KILN_INLINE vfloat vaccumulate(vfloat sum, vfloat a, vfloat b) {
#if (KILN_AVX512 || (KILN_AVX && defined(__FMA__))) && !defined(__clang__)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "vm"(b));
    return sum;
#else
    return vfma(a, b, sum);
#endif
}

/* For a vector that several multiplications use. GCC would load it again for each, and loads are the scarcer. */
KILN_INLINE vfloat vin_register(vfloat x) {
#if (KILN_AVX512 || KILN_AVX) && !defined(__clang__)
    __asm__("" : "+v"(x));
#endif
    return x;
}

/* The two bounds keep a NaN in `x`. What a NaN in the bound gives depends on the target. */
KILN_INLINE vfloat vat_least(vfloat x, vfloat low) {
#if KILN_AVX512
    __asm__("vmaxps %2, %1, %0" : "=v"(x) : "v"(low), "v"(x));
    return x;
#elif KILN_AVX
    return __builtin_ia32_maxps256(low, x);
#elif KILN_NEON
    return vmaxq_f32(low, x);
#elif KILN_LANES == 4 && defined(__wasm_simd128__)
    return __builtin_wasm_pmax_f32x4(x, low);
#else
    return vselect(low > x, low, x);
#endif
}

KILN_INLINE vfloat vat_most(vfloat x, vfloat high) {
#if KILN_AVX512
    __asm__("vminps %2, %1, %0" : "=v"(x) : "v"(high), "v"(x));
    return x;
#elif KILN_AVX
    return __builtin_ia32_minps256(high, x);
#elif KILN_NEON
    return vminq_f32(high, x);
#elif KILN_LANES == 4 && defined(__wasm_simd128__)
    return __builtin_wasm_pmin_f32x4(x, high);
#else
    return vselect(high < x, high, x);
#endif
}

KILN_INLINE vfloat vclamp(vfloat x, float low, float high) { return vat_most(vat_least(x, vsplat(low)), vsplat(high)); }

/* NaN if either operand is. */
KILN_INLINE vfloat vmax(vfloat a, vfloat b) { return vselect(b != b, b, vat_least(a, b)); }
KILN_INLINE vfloat vmin(vfloat a, vfloat b) { return vselect(b != b, b, vat_most(a, b)); }

KILN_INLINE vfloat vabs(vfloat x) { return (vfloat)((vbits)x & ~KILN_SIGN_BIT); }

KILN_INLINE vfloat vcopysign(vfloat magnitude, vfloat sign) {
    return (vfloat)((vbits)vabs(magnitude) | ((vbits)sign & KILN_SIGN_BIT));
}

KILN_INLINE float vsum_lanes(vfloat x) {
    typedef float quad __attribute__((vector_size(16)));
    union {
        vfloat whole;
        quad quads[KILN_LANES / 4];
    } parts = {x};
    quad sum = parts.quads[0];
    KILN_UNROLL
    for (int i = 1; i < KILN_LANES / 4; i++)
        sum += parts.quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* NaN if any lane is. */
KILN_INLINE float vmax_lanes(vfloat x) {
    vfloat most = x;
    KILN_UNROLL
    for (int lane = 1; lane < KILN_LANES; lane++)
        most = vmax(most, vsplat(x[lane]));
    return most[0];
}

#endif
