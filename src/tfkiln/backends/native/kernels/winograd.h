/* 3 x 3 convolution with stride 1 by Winograd's minimal filtering, F(2 x 2, 3 x 3) or F(4 x 4, 3 x 3).
 *
 * The output is cut into square tiles. Each is computed from a patch of (tile + 2)^2 pixels with one multiplication for
 * each of those, which is 2.25 or 4 times fewer than a direct convolution takes.
 */
#ifndef KILN_WINOGRAD_H
#define KILN_WINOGRAD_H

#include "dense.h"

/* There are at least 16 input channels.
 *
 * Scratch: (tile + 2)^2 * (block_tiles * (channels + 16 * block_panels) + 48) floats. */
typedef struct {
    int tile; /* 2 or 4. */
    ptrdiff_t block_tiles, block_panels;
    const float *x;
    const kiln_window *window;
    kiln_weights weights; /* Transformed: a matrix of floats for each place in the patch, one after another. */
    const float *addend;  /* Laid out like y. Or NULL. */
    float *y;
} kiln_winograd_layer;

KILN_API void kiln_winograd(const kiln_thread *thread, const kiln_winograd_layer *layer);

#endif
