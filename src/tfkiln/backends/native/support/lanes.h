/* Vectors in generated loops. `count` is how many elements are left, which may be more than a vector holds. Floats and
 * 32-bit integers move alike, and a bool is a lane of 0 or -1. */
#ifndef KILN_LANES_H
#define KILN_LANES_H

#include "vector_math.h"

#define KILN_EACH_LANE for (int lane = 0; lane < KILN_LANES; lane++)

typedef int8_t vbytes __attribute__((vector_size(KILN_LANES), aligned(1), may_alias));
typedef int32_t kiln_word __attribute__((may_alias));

KILN_INLINE vint vsplat_int(int32_t x) { return x + (vint){0}; }
KILN_INLINE vint vselect_int(vint mask, vint yes, vint no) { return (mask & yes) | (~mask & no); }

KILN_INLINE vint vcount_from(int64_t first, int64_t step) {
    return (vint)((uint32_t)first + (vbits)vlane_numbers() * (uint32_t)step);
}

KILN_INLINE vfloat vget(const void *from, int64_t stride, int64_t count) {
    const kiln_word *words = from;
    if (__builtin_expect(stride == 1 && count >= KILN_LANES, true)) return vload(from);
    if (stride == 0) return (vfloat)vsplat_int(*words);
    if (stride == 1) return vload_first(from, count, 0);
    vint x = {0};
    const int64_t last = count - 1;
    KILN_UNROLL
    KILN_EACH_LANE x[lane] = words[(lane < last ? lane : last) * stride];
    return (vfloat)x;
}

KILN_INLINE void vput(void *to, int64_t stride, int64_t count, vfloat x) {
    if (__builtin_expect(stride == 1 && count >= KILN_LANES, true))
        vstore(to, x);
    else if (stride == 1)
        vstore_first(to, x, count);
    else
        for (int64_t lane = 0; lane < KILN_LANES && lane < count; lane++)
            ((kiln_word *)to)[lane * stride] = ((vint)x)[lane];
}

KILN_INLINE vint vget_bools(const bool *from, int64_t stride, int64_t count) {
    if (stride == 1 && count >= KILN_LANES) return __builtin_convertvector(*(const vbytes *)from, vint) != 0;
    if (stride == 0) return vsplat_int(-*from);
    vint x = {0};
    for (int64_t lane = 0; lane < KILN_LANES && lane < count; lane++)
        x[lane] = -from[lane * stride];
    return x;
}

KILN_INLINE void vput_bools(bool *to, int64_t stride, int64_t count, vint x) {
    if (stride == 1 && count >= KILN_LANES)
        *(vbytes *)to = __builtin_convertvector(-x, vbytes);
    else
        for (int64_t lane = 0; lane < KILN_LANES && lane < count; lane++)
            to[lane * stride] = x[lane];
}

KILN_INLINE vfloat vsqrt(vfloat x) {
#if KILN_AVX512
    __asm__("vsqrtps %1, %0" : "=v"(x) : "v"(x));
    return x;
#elif KILN_AVX
    return __builtin_ia32_sqrtps256(x);
#elif KILN_NEON
    return vsqrtq_f32(x);
#else
    KILN_EACH_LANE x[lane] = __builtin_sqrtf(x[lane]);
    return x;
#endif
}

/* To the nearest whole number, and to the even one of two. Floats of 2^23 and more have no fraction. */
KILN_INLINE vfloat vround(vfloat x) { return vselect(vabs(x) < 0x1p23f, vcopysign(vabs(x) + 0x1p23f - 0x1p23f, x), x); }
KILN_INLINE vfloat vfloor(vfloat x) { return vselect(vround(x) > x, vround(x) - 1.0f, vround(x)); }

/* A sum that loses nothing however long it gets: `lost` is what rounding has dropped from `sum`. Terms are gathered
 * plainly in `recent`, a few at a time, which keeps the correction out of the inner loop. */
typedef struct {
    vfloat sum, lost, recent;
    int terms;
} vtotal;

KILN_INLINE vtotal vtotal_add(vtotal total, vfloat x) {
    total.recent += x;
    if (__builtin_expect(++total.terms < 32, true)) return total;
    const vfloat term = total.recent + total.lost, sum = total.sum + term, lost = term - (sum - total.sum);
    return (vtotal){sum, vselect(vabs(lost) < __builtin_inff(), lost, (vfloat){0}), {0}, 0};
}

KILN_INLINE vfloat vtotal_value(vtotal total) { return total.sum + (total.recent + total.lost); }
KILN_INLINE float vmin_lanes(vfloat x) { return -vmax_lanes(-x); }

#endif
