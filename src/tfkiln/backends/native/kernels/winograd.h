/* 3 x 3 convolution with stride 1 by Winograd's minimal filtering, F(2 x 2, 3 x 3) or F(4 x 4, 3 x 3).
 *
 * The output is cut into square tiles. Each is computed from a patch of (tile + 2)^2 pixels with one multiplication for
 * each of those, which is 2.25 or 4 times fewer than a direct convolution takes.
 *
 * Every pixel of a patch leaves its rounding error in every output of the tile. So a patch whose parts differ much in
 * size, or that holds a NaN or an infinity, is convolved directly: see `is_even`.
 */
#ifndef KILN_WINOGRAD_H
#define KILN_WINOGRAD_H

#include "integer.h"

/* There are at least 16 input channels.
 *
 * Scratch: (tile + 2)^2 * (block_tiles * (channels + 16 * block_panels) + 48) floats. */
typedef struct {
    int tile;                            /* 2 or 4. */
    ptrdiff_t block_tiles, block_panels; /* At most 48 tiles. */
    const float *x;
    const kiln_window *window;
    kiln_weights weights;         /* Transformed: a matrix of floats for each place in the patch, one after another. */
    const float *direct;          /* The same weights, packed as for kiln_dense. NULL for a layer in integers. */
    const float *channel_weights; /* For each input channel, how much its square counts. */
    const float *addend;          /* Laid out like y. Or NULL. */
    float *y;
    kiln_rounding rounding; /* All zero for a layer in floats. */
} kiln_winograd_layer;

typedef void kiln_block_multiplier(const kiln_block_product *product);

KILN_API void kiln_winograd_with(const kiln_thread *thread, const kiln_winograd_layer *layer,
                                 kiln_block_multiplier *multiply);

KILN_INLINE void kiln_winograd(const kiln_thread *thread, const kiln_winograd_layer *layer) {
    kiln_winograd_with(thread, layer, kiln_multiply_block);
}

/* x is rounded to 8 bits. Its transform and that of int8 weights then fit 16 bits, and their products are exact.
 * The channels are even in number, and the weights are packed for kiln_multiply_pairs. */
KILN_INLINE void kiln_integer_winograd(const kiln_thread *thread, const kiln_winograd_layer *layer) {
    kiln_winograd_with(thread, layer, kiln_multiply_pairs);
}

#endif
