/* The position of the largest element in each row of a product, as greedy decoding asks of its logits.
 *
 * Reading the weights is nearly all the cost, so a copy rounded to 8 bits is multiplied first. By Cauchy-Schwarz, a
 * column's true result is within |x| |its rounding errors| of that estimate. Only the few columns that may still be the
 * largest are then computed in full, so the answer is that of the full product.
 */
#ifndef KILN_BEST_COLUMN_H
#define KILN_BEST_COLUMN_H

#include "dense.h"

/* The first of equals wins, and NaN counts as -infinity.
 *
 * Scratch: 32 * depth + block_rows * (depth + columns) floats. */
typedef struct {
    ptrdiff_t rows, block_rows;
    const float *x;
    ptrdiff_t x_row;
    kiln_weights rounded;
    const float *doubt; /* For each column, a bound on its estimate's error where |x| = 1. */
    const float *exact; /* [columns][depth] */
    int32_t *y;
} kiln_best_column_layer;

KILN_API void kiln_best_column(const kiln_thread *thread, const kiln_best_column_layer *layer);

/* For the `count` largest of each row, as retrieval asks of its scores. In `y`, a row's elements that may be among
 * those are exact, and the others are estimates that lie below all of them. There are at least 16 * count columns.
 *
 * Scratch: 32 * depth + 4 * count + 16 floats. */
typedef struct {
    kiln_best_column_layer product; /* Its block_rows and its y are not used. */
    ptrdiff_t count;
    float *y;
} kiln_best_scores_layer;

KILN_API void kiln_best_scores(const kiln_thread *thread, const kiln_best_scores_layer *layer);

#endif
