/* Sorting and searching. */
#ifndef KILN_ORDERING_H
#define KILN_ORDERING_H

#include "threads.h"

typedef enum { KILN_ORDER_FLOAT32, KILN_ORDER_FLOAT64, KILN_ORDER_INT32, KILN_ORDER_INT64 } kiln_ordered_type;

/* For each row, the positions of its first `count` elements in order. NaN is the largest value, the two zeros are
 * equal, and equal elements keep their order.
 *
 * Rows are shared out in `groups`, each with `room` pairs of words in `scratch`. If that is less than a row, the order
 * is descending, and the room holds a whole number of heaps of `count` entries. */
typedef struct {
    kiln_ordered_type type;
    bool is_descending;
    ptrdiff_t rows, columns, count, groups, room;
    const void *x;
    int32_t *positions;
    uint64_t *scratch;
} kiln_order_layer;

KILN_API void kiln_order(const kiln_thread *thread, const kiln_order_layer *layer);

/* Writes the positions at which `mask` is true, and returns how many there are. `positions` has room for all. */
KILN_API int64_t kiln_nonzero(const bool *mask, int64_t size, int32_t *positions);

#endif
