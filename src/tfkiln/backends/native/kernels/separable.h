/* A two-dimensional depthwise convolution, together with the layers before and after it.
 *
 * The depthwise input is usually the largest tensor of such a block. Here it never exists whole: a few rows of a
 * panel or two of channels are made at a time, and used while they are in the nearest cache.
 */
#ifndef KILN_SEPARABLE_H
#define KILN_SEPARABLE_H

#include "dense.h"

/* y = project(depthwise(expand(x))). The weights of `expand` and `project` are floats, in one group.
 *
 * Scratch, each part rounded up to 16 floats, where ring_rows = (step_rows - 1) * stride + the window's height:
 *   ring_rows * padded width * channels, or at most 32 channels if one step covers the image;
 *   step_rows * output width * channels, or only 16 channels if there is no `project`;
 *   ring_rows * input width * depth + 16, if `expand` has a window. */
typedef struct {
    ptrdiff_t step_rows;            /* Of the output, computed at a time. */
    const kiln_dense_layer *expand; /* Its y is not used. Or NULL, to read x. */
    const float *x;
    const kiln_window *window;
    kiln_weights weights;            /* A row for each tap, and a column for each channel. */
    const kiln_dense_layer *project; /* Its x is not used. Or NULL, to write y. */
    float *y;
} kiln_separable_block;

KILN_API void kiln_separable(const kiln_thread *thread, const kiln_separable_block *block);

#endif
