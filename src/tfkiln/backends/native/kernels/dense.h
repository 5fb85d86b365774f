/* Every product: dense layers, products of computed matrices, and convolutions as products of their patches. */
#ifndef KILN_DENSE_H
#define KILN_DENSE_H

#include "layer.h"

/* f(x) is x times the weights. With a window, its rows are the patches of x, each in the order depth, height, width,
 * channel.
 *
 * Scratch: what `multiply` needs, and with a window, what kiln_find_patches does for `block_rows` rows. */
KILN_API void kiln_dense(const kiln_thread *thread, const kiln_layer *layer);

/* One of `parts` consecutive shares of a range, cut at multiples of `unit` from its start. */
KILN_INLINE kiln_range kiln_share_of(kiln_range whole, ptrdiff_t parts, ptrdiff_t part, ptrdiff_t unit) {
    if (parts == 1) return whole;
    const kiln_range units = kiln_share(kiln_groups_of(whole.end - whole.begin, unit), parts, part);
    return (kiln_range){whole.begin + units.begin * unit, kiln_least(whole.begin + units.end * unit, whole.end)};
}

/* How a product is cut into tasks. */
typedef struct {
    ptrdiff_t row_parts, column_parts;
} kiln_grid;

enum { KILN_SHARED_ROWS = 48 };

/* The fewest rows for which a thread had better read all the weights than all the rows. */
KILN_INLINE ptrdiff_t kiln_least_share(ptrdiff_t weight_bytes) {
    return weight_bytes <= 320 << 10 ? KILN_TILE_ROWS : KILN_SHARED_ROWS;
}

#endif
