/* The patches that a convolution multiplies, as tables of where their pieces lie in the image. */
#ifndef KILN_PATCHES_H
#define KILN_PATCHES_H

#include "layer.h"

/* A piece is a pixel. In an image of few channels it is a line of the window, and lines that reach into the padding are
 * copied. Nothing else is.
 *
 * `*room` moves past what this takes: 2 * rows * taps + depth + 48 floats, and with fewer than 32 channels, at most
 * rows * depth more. */
KILN_API kiln_left kiln_find_patches(const kiln_layer *layer, ptrdiff_t group, kiln_range rows, float **room);

/* Copies whole patches to `to`, one after another. It needs no room. */
KILN_API void kiln_copy_patches(const kiln_layer *layer, ptrdiff_t group, kiln_range rows, float *to);

#endif
