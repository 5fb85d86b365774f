/* Dense layers and convolutions in 8-bit arithmetic, from floats to floats. */
#ifndef KILN_INTEGER_H
#define KILN_INTEGER_H

#include "dense.h"

/* x is rounded to q = clamp(round(x * inverse_scale) + zero_point, -128, 127). */
typedef struct {
    float inverse_scale;
    int zero_point;
} kiln_rounding;

/* Rounds `count` floats, a multiple of 16, to bytes that hold q ^ zero_point, so that padding is all zeros. */
typedef struct {
    ptrdiff_t count;
    kiln_rounding rounding;
    const float *x;
    void *y;
} kiln_round_layer;

KILN_API void kiln_round(const kiln_thread *thread, const kiln_round_layer *layer);

/* The layer's rows are rounded as they are needed. Where windows overlap, that would round each pixel many times, so x
 * may come from kiln_round instead. Its window then counts four channels as one.
 *
 * A panel of its weights is 16 float scales, which include the input's; the 16 int32 sums of its columns; and then, for
 * each four rows, those four int8 values of each column in turn. The first two of the four must add up to no more than
 * 128 in size, and so must the last two: x86 adds pairs of products in 16 bits.
 *
 * Scratch: block_rows * (depth / 4, rounded up) + 16 floats, and with a window, 7 * depth + 16 more. */
typedef struct {
    kiln_layer dense;
    kiln_rounding rounding;
    bool is_rounded;
} kiln_integer_layer;

KILN_API void kiln_integer_dense(const kiln_thread *thread, const kiln_integer_layer *layer);

/* kiln_multiply_block for int16 values, two of which take the place of each float of `a`. A panel is as above, but with
 * two int16 values in place of each four int8 ones. The sums of its columns are not used. */
KILN_API void kiln_multiply_pairs(const kiln_block_product *product);

#endif
