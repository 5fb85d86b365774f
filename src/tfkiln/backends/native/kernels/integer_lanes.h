/* The few vector operations that the integer kernels are made of. A lane has 32 bits: a sum, a float, or neighbouring
 * factors of a sum. Without an operating system there is one lane, which suits a microcontroller's registers.
 */
#ifndef KILN_INTEGER_LANES_H
#define KILN_INTEGER_LANES_H

#include "integer.h"
#include "vector.h"

#ifdef KILN_FREESTANDING
#define KILN_SUM_LANES 1
#else
#define KILN_SUM_LANES KILN_LANES
#if KILN_AVX512 || (KILN_AVX && defined(__AVX2__))
#define KILN_WIDE_X86 1
#endif
#if (KILN_AVX512 && defined(__AVX512VNNI__)) || (KILN_NEON && defined(__ARM_FEATURE_DOTPROD))
#define KILN_MULTIPLIES_BYTES 1
#endif
#endif

/* Even in small code, a tile's sums have to stay in registers. */
#define KILN_TILE_INLINE static inline __attribute__((always_inline, unused))
#ifdef __clang__
#define KILN_TILE_UNROLL _Pragma("clang loop unroll(full)")
#else
#define KILN_TILE_UNROLL _Pragma("GCC unroll 64")
#endif

/* Sums are unsigned, because the lanes past a layer's last column hold anything and may wrap around. */
typedef uint32_t vsums __attribute__((vector_size(4 * KILN_SUM_LANES), may_alias));
typedef int32_t vsigned __attribute__((vector_size(4 * KILN_SUM_LANES)));
typedef int16_t vhalves __attribute__((vector_size(4 * KILN_SUM_LANES)));
typedef float vreals __attribute__((vector_size(4 * KILN_SUM_LANES)));
typedef uint8_t vbytes __attribute__((vector_size(KILN_SUM_LANES)));

KILN_TILE_INLINE vsums kiln_load_lanes(const void *from) {
    vsums lanes;
    memcpy(&lanes, from, sizeof lanes);
    return lanes;
}

/* A byte for each lane. */
KILN_TILE_INLINE vsums kiln_spread_bytes(const uint8_t *from) {
#if KILN_WIDE_X86
    vsums lanes;
    __asm__("vpmovzxbd %1, %0" : "=v"(lanes) : "m"(*(const uint8_t (*)[KILN_SUM_LANES])from));
    return lanes;
#else
    vbytes bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, vsums);
#endif
}

/* Adds to each lane the two products of its signed halves. */
KILN_TILE_INLINE vsums kiln_add_pair_products(vsums sum, vsums a, vsums b) {
#if KILN_WIDE_X86 && KILN_MULTIPLIES_BYTES
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "vm"(b));
    return sum;
#elif KILN_WIDE_X86
    vsums products; /* Written out for the reason that vaccumulate is. */
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "vm"(b));
    return sum;
#elif KILN_SUM_LANES == 4 && defined(__SSE2__)
    return sum + (vsums)__builtin_ia32_pmaddwd128((vhalves)a, (vhalves)b);
#elif KILN_SUM_LANES == 4 && defined(__wasm_simd128__)
    return sum + (vsums)__builtin_wasm_dot_s_i32x4_i16x8((vhalves)a, (vhalves)b);
#elif KILN_SUM_LANES == 4 && KILN_NEON
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sum + (vsums)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#elif KILN_SUM_LANES == 1 && defined(__ARM_FEATURE_SIMD32) && !defined(__aarch64__)
    return (vsums){__builtin_arm_smlad(a[0], b[0], sum[0])};
#else
    const vsigned low = ((vsigned)(a << 16) >> 16) * ((vsigned)(b << 16) >> 16);
    return sum + (vsums)low + (vsums)(((vsigned)a >> 16) * ((vsigned)b >> 16));
#endif
}

#if KILN_MULTIPLIES_BYTES
/* Adds to each lane the four products of its bytes. The weights are signed, and so on Arm are the inputs. */
KILN_TILE_INLINE vsums kiln_add_byte_products(vsums sum, vsums inputs, vsums weights) {
#if KILN_NEON
    return (vsums)vdotq_s32((int32x4_t)sum, (int8x16_t)inputs, (int8x16_t)weights);
#else
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
    return sum;
#endif
}
#endif

/* The first or the last two of each lane's signed bytes, as its halves. */
KILN_TILE_INLINE vhalves kiln_widen_pair(vsums quads, const int pair) {
#if KILN_WIDE_X86
    const vsums first = (vsums)(vlane_numbers() & 3) * 0x04000400 + 0x01000000;
    vhalves spread;
    __asm__("vpshufb %2, %1, %0" : "=v"(spread) : "v"(quads), "v"(first + pair * 0x02000200));
    return spread >> 8;
#else
    const vsums bytes = quads >> 16 * pair;
    return (vhalves)((bytes << 8 & 0xff00) | (bytes << 16 & 0xff000000)) >> 8;
#endif
}

/* kiln_rounding, in registers. */
typedef struct {
    vreals low, high;
    vsums zero_point;
} kiln_rounder;

KILN_TILE_INLINE kiln_rounder kiln_rounder_for(kiln_rounding rounding) {
    return (kiln_rounder){rounding.low + (vreals){0}, rounding.high + (vreals){0}, rounding.zero_point + (vsums){0}};
}

KILN_TILE_INLINE vreals kiln_scaled(vsums sums, vreals scales) {
    return __builtin_convertvector((vsigned)sums, vreals) * scales;
}

KILN_TILE_INLINE void kiln_store_reals(float *to, vreals x, ptrdiff_t count) {
#if KILN_SUM_LANES == 1
    (void)count, *to = x[0];
#else
    vstore_first(to, x, count);
#endif
}

/* Rounds to even, and stores the first `count` lanes, or all of them if there are no more. */
KILN_TILE_INLINE void kiln_store_levels(uint8_t *to, vreals steps, kiln_rounder rounder, ptrdiff_t count) {
#if KILN_SUM_LANES == 1
    steps[0] = steps[0] < rounder.low[0] ? rounder.low[0] : steps[0] > rounder.high[0] ? rounder.high[0] : steps[0];
#else
    steps = vat_most(vat_least(steps, rounder.low), rounder.high);
#endif
    /* Floats of this size have no fraction, and their low bits count in ones. */
    const vsums levels = (vsums)(steps + 0x1.8p23f) + rounder.zero_point;
#if KILN_WIDE_X86 && KILN_AVX
    typedef uint32_t half __attribute__((vector_size(16)));
    vsums quads;
    half bytes;
    __asm__("vpshufb %2, %1, %0" : "=x"(quads) : "x"(levels), "x"(0x0c080400 + (vsums){0}));
    __asm__("vextracti128 $1, %1, %0\n\tvpunpckldq %0, %x1, %0" : "=&x"(bytes) : "x"(quads));
#elif KILN_WIDE_X86
    vbytes bytes;
    __asm__("vpmovdb %1, %0" : "=x"(bytes) : "v"(levels));
#else
    typedef uint16_t vshorts __attribute__((vector_size(2 * KILN_SUM_LANES)));
    const vbytes bytes = __builtin_convertvector(__builtin_convertvector(levels, vshorts), vbytes);
#endif
    if (count >= KILN_SUM_LANES) {
        memcpy(to, &bytes, KILN_SUM_LANES);
        return;
    }
    const __typeof__(bytes) few = bytes;
    KILN_TILE_UNROLL
    for (int piece = KILN_SUM_LANES / 2; piece > 0; piece /= 2) {
        const ptrdiff_t done = count & -(2 * piece);
        if (count & piece) memcpy(to + done, (const char *)&few + done, piece);
    }
}

#endif
