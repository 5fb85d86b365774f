/* Convolutions by Winograd's minimal filtering, along one axis or two.
 *
 * Along an axis, F(m, r) computes a tile of m outputs of a filter with r taps from a patch of m + r - 1 inputs, with
 * one multiplication for each of those. F(4 x 4, 3 x 3) thus multiplies four times less than a direct convolution does.
 *
 * Any window is a sum of such filters, called sheets here: one for each tap of the axes that are not transformed, for
 * each phase of a stride, and for each part of a long filter. Sheets count as further input channels. With a dilation,
 * the outputs of a tile are that far apart.
 *
 * Every pixel of a patch leaves its rounding error in every output of the tile. So a patch whose parts differ much in
 * size, or that holds a NaN or an infinity, is convolved directly. So is the whole of a call with too few tiles.
 */
#ifndef KILN_WINOGRAD_H
#define KILN_WINOGRAD_H

#include "dense.h"

typedef enum {
    KILN_F2_5,
    KILN_F3_4,
    KILN_F4_3,
    KILN_F5_2,
    KILN_F2X2_3X3,
    KILN_F3X3_2X2,
    KILN_F2X2_5X5,
    KILN_F3X3_4X4,
    KILN_F4X4_3X3,
    KILN_F5X5_2X2,
} kiln_winograd_form;

/* An axis that is not transformed has a tile of 1, and a sheet for each tap. */
typedef struct {
    int tile, taps, sheets;
} kiln_winograd_axis;

/* There is one group, of at least 16 input channels, and no axis that is transformed has both a stride and a dilation.
 *
 * Scratch: places * (block_tiles * (transformed.depth + 16 * block_panels) + 48) + channels + 16 floats, or what the
 * direct way needs if that is more. */
typedef struct {
    kiln_layer direct; /* The whole layer. */
    kiln_winograd_form form;
    kiln_winograd_axis height, width;
    ptrdiff_t block_tiles, block_panels; /* At most 48 and 4. */
    kiln_weights transformed;            /* A matrix for each place in the patch, one after another. */
    const float *channel_weights;        /* For each input channel, how much its square counts in the outputs. */
} kiln_winograd_layer;

KILN_API void kiln_winograd(const kiln_thread *thread, const kiln_winograd_layer *layer);

#endif
