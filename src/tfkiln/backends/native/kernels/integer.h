/* Products and convolutions of 8-bit levels. Sums are exact, so every processor gives the same levels. */
#ifndef KILN_INTEGER_H
#define KILN_INTEGER_H

#include "map.h"
#include "threads.h"
#include "window.h"

/* A number of steps becomes the level round(clamp(steps, low, high)) + zero_point. */
typedef struct {
    float low, high;
    uint32_t zero_point;
} kiln_rounding;

/* A result is (start + sum of x * (weight - weights_zero)) * scale, with x as an unsigned level. So a column's start
 * holds its bias, less what the zero point of x adds. */
typedef struct {
    ptrdiff_t rows, columns, depth; /* Columns and depth are those of one group. */
    ptrdiff_t groups;
    const kiln_window *window; /* Or NULL, if each row of y comes from the same row of x. */

    const uint8_t *x;
    uint8_t x_flip; /* x ^ x_flip is unsigned. */
    uint8_t x_zero; /* The unsigned level of zero, which padding has. */

    /* For all the columns, int32 starts, then float scales, then int8 weights. A vector may be read from any of them.
     */
    const char *parameters;
    int16_t weights_zero;

    void *y;
    kiln_rounding rounding;
    bool gives_floats; /* Then there is no rounding, and the map follows. */
    kiln_map map;

    ptrdiff_t scratch_bytes; /* What each thread may use. */
} kiln_integer_layer;

/* The weights of a group are panels of 16 columns, of which the last may be narrower. For each four rows, a panel holds
 * those four weights of each of its columns in turn. Rows past the depth hold weights_zero.
 *
 * Scratch: at least (depth + 32) * 2 bytes for each row and each column of a tile, and one row more. */
KILN_API void kiln_integer_dense(const kiln_thread *thread, const kiln_integer_layer *layer);

/* For a window of up to two axes. Each column is a channel, the weights are [tap][channel], and y is levels.
 *
 * Scratch: at least two vectors for each tap, and one for each pixel that a window spans. */
KILN_API void kiln_integer_depthwise(const kiln_thread *thread, const kiln_integer_layer *layer);

KILN_INLINE const char *kiln_integer_scales(const kiln_integer_layer *layer) {
    return layer->parameters + 4 * layer->groups * layer->columns;
}

KILN_INLINE const char *kiln_integer_weights(const kiln_integer_layer *layer) {
    return layer->parameters + 8 * layer->groups * layer->columns;
}

KILN_INLINE const uint8_t *kiln_end_of_x(const kiln_integer_layer *layer) {
    const kiln_window *w = layer->window;
    return layer->x + (w ? w->batch * w->depth.in * w->height.in * w->width.in * w->channels
                         : layer->rows * layer->depth * layer->groups);
}

#endif
