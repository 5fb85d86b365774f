/* What products, convolutions and pools have in common. Each sees its tensors as matrices with a row for each pixel. */
#ifndef KILN_LAYER_H
#define KILN_LAYER_H

#include "threads.h"
#include "weights.h"
#include "window.h"

/* y = map(clamp(f(x) + bias + addend)), in some of the rows. The kernel says what f is. */
typedef struct {
    kiln_range rows;
    kiln_matrix x, y;
    const kiln_window *window; /* Or NULL, if each row of y comes from the same row of x. */
    kiln_weights weights;
    kiln_matrix addend; /* Its values may be NULL. */
    kiln_clamp clamp;
    kiln_map map;

    /* The rest is for products. */
    kiln_block_multiplier *multiply;
    ptrdiff_t block_rows; /* How many rows to keep in the cache while the weights go by. */
    /* Each group has weights of its own. Groups of channels lie side by side in x and y. A stack's lie one below
     * another in y, so `rows` are those of each. */
    ptrdiff_t groups, x_group, weights_group_bytes;
    bool is_stack;
    ptrdiff_t x_step; /* From one column of x to the next, if there is no window. */
} kiln_layer;

typedef void kiln_kernel(const kiln_thread *thread, const kiln_layer *layer);

KILN_INLINE float *kiln_element(kiln_matrix matrix, ptrdiff_t row, ptrdiff_t column) {
    return matrix.values + (row * matrix.row + column);
}

#endif
