/* Products with constant weights: dense layers, and convolutions as products of their patches. */
#ifndef KILN_DENSE_H
#define KILN_DENSE_H

#include "threads.h"
#include "weights.h"
#include "window.h"

/* y = activation(rows weights + bias + addend), where the rows are
 *   with a window: the patches of the image x, each in the order depth, height, width, channel;
 *   with a gate:   those of x, each times the gate's row for its image;
 *   otherwise:     those of x.
 *
 * Scratch: block_rows * depth + 16 floats with a window or a gate, and 32 * depth for narrow weights. */
typedef struct {
    ptrdiff_t rows;
    ptrdiff_t block_rows; /* How many rows to keep in the cache while the weights go by. */
    const float *x;
    const kiln_window *window;
    ptrdiff_t groups; /* Of channels. Each has weights of its own, whose panels follow those of the one before. */
    const float *gate;
    ptrdiff_t rows_per_gate;
    kiln_weights weights;
    const float *addend; /* Laid out like y. Or NULL. */
    float *y;
} kiln_dense_layer;

KILN_API void kiln_dense(const kiln_thread *thread, const kiln_dense_layer *layer);

/* Some of a layer's rows, consecutive in memory: in x if they are there as they are, or else written to `room`. */
KILN_API const float *kiln_dense_rows(const kiln_dense_layer *layer, ptrdiff_t group, kiln_range rows, float *room);

/* Completes and computes a product in some rows of a layer. All but its `a` and `unpacked` are given. */
typedef void kiln_dense_step(const kiln_dense_layer *layer, ptrdiff_t group, kiln_range rows,
                             kiln_block_product *product, float *scratch);

/* kiln_dense with other arithmetic. `prepares` says that each step works on its rows before it multiplies them. */
KILN_API void kiln_dense_with(const kiln_thread *thread, const kiln_dense_layer *layer, kiln_dense_step *step,
                              bool prepares);

/* How a product is cut into tasks. */
typedef struct {
    ptrdiff_t row_parts, column_parts;
} kiln_grid;

/* Threads share out rows if each gets `least_share` of them: the layers before and after are likely to do the same, and
 * results are slow to move between cores. With fewer, they share out columns, so that the weights are read once. */
KILN_INLINE kiln_grid kiln_plan_grid(ptrdiff_t rows, ptrdiff_t block_rows, ptrdiff_t least_share, ptrdiff_t panels,
                                     int threads) {
    const ptrdiff_t blocks = kiln_groups_of(rows, block_rows);
    if (rows < least_share * threads && threads <= panels) return (kiln_grid){blocks, threads};
    const ptrdiff_t row_parts = kiln_least(kiln_round_up(blocks, threads), kiln_most(blocks, rows / KILN_TILE_ROWS));
    return (kiln_grid){row_parts, kiln_least(panels, kiln_groups_of(threads, row_parts))};
}

#endif
