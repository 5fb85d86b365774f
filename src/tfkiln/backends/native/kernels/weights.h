/* The right operands of products, which are usually packed in panels, and products with them on one thread. */
#ifndef KILN_WEIGHTS_H
#define KILN_WEIGHTS_H

#include "panel.h"

/* A panel holds its rows one after another, 16 values each, with zeros past the matrix's last column.
 *
 * The integer formats cut a panel into blocks of rows, each headed by 16 float scales. A byte of KILN_INT4 holds the
 * same column of two neighbouring rows, the first in its low bits. */
typedef enum { KILN_FLOAT32, KILN_FLOAT16, KILN_BFLOAT16, KILN_INT8, KILN_INT4 } kiln_format;

typedef struct {
    const void *panels;
    ptrdiff_t depth, columns;
    kiln_format format;
    ptrdiff_t block;                 /* Rows that share their scales, a divisor of the depth. The depth, for floats. */
    ptrdiff_t panel_bytes;           /* From one panel to the next. */
    const float *bias;               /* Padded to whole panels. Or NULL. */
    ptrdiff_t row_step, column_step; /* Of a matrix that is not packed. */
} kiln_weights;

/* In columns, on any target, since scratch is sized before the target is known. */
enum { KILN_WIDEST_TILE = 2 * KILN_PANEL };

/* c = map(clamp(bias + a weights + addend)), in some of the panels. `c` and `addend` point to the first of those. */
typedef struct {
    const kiln_weights *weights;
    kiln_range panels;
    ptrdiff_t rows;
    kiln_left a;
    kiln_matrix addend; /* Its values may be NULL. */
    kiln_matrix c;
    kiln_clamp clamp;
    const kiln_map *map;               /* Or NULL. */
    ptrdiff_t first_row, first_column; /* Where c is in the map's result. */
    float *room;                       /* For the multiplier's own use. */
    const void *upcoming;              /* The panel that will be wanted after these. Or NULL. */
} kiln_block_product;

typedef void kiln_block_multiplier(const kiln_block_product *product);

/* For weights in panels. Room: KILN_WIDEST_TILE columns of floats, unless the weights are floats. */
KILN_API void kiln_multiply_block(const kiln_block_product *product);

/* With so few rows that reading the weights takes longer than multiplying, several panels are read side by side. */
enum { KILN_STREAMED_ROWS = 3, KILN_MOST_STREAMS = 4 };

/* How many: as many as leave their sums in registers. */
KILN_INLINE int kiln_streams_for(ptrdiff_t rows) {
    return rows > KILN_STREAMED_ROWS ? 1 : KILN_TILE_ROWS > 3 ? KILN_MOST_STREAMS + 1 - rows : 1 + (rows == 1);
}

KILN_INLINE ptrdiff_t kiln_panel_count(const kiln_weights *w) { return kiln_groups_of(w->columns, KILN_PANEL); }

KILN_INLINE const void *kiln_panel_at(const kiln_weights *w, ptrdiff_t panel) {
    return (const char *)w->panels + panel * w->panel_bytes;
}

KILN_INLINE ptrdiff_t kiln_columns_in(ptrdiff_t columns, ptrdiff_t panel) {
    return kiln_least(KILN_PANEL, columns - panel * KILN_PANEL);
}

KILN_INLINE ptrdiff_t kiln_block_columns(const kiln_block_product *p) {
    return kiln_least(p->panels.end * KILN_PANEL, p->weights->columns) - p->panels.begin * KILN_PANEL;
}

/* The part of a block's product that is one tile wide, and begins `column` columns into the block. */
KILN_INLINE kiln_panel_product kiln_product_in_columns(const kiln_block_product *p, ptrdiff_t column, ptrdiff_t count) {
    const kiln_weights *w = p->weights;
    const ptrdiff_t panel = p->panels.begin + column / KILN_PANEL, panels = kiln_groups_of(count, KILN_PANEL);
    const bool is_last = panel + panels == p->panels.end;
    const bool stays_cached = kiln_panel_count(w) * w->panel_bytes <= 16 << 10;
    return (kiln_panel_product){
        .rows = p->rows,
        .depth = w->depth,
        .columns = count,
        .a = p->a,
        .b = kiln_panel_at(w, panel),
        .b_panel = w->panel_bytes / sizeof(float),
        .bias = w->bias ? w->bias + panel * KILN_PANEL : NULL,
        .addend = {p->addend.values ? p->addend.values + column : NULL, p->addend.row},
        .c = {p->c.values + column, p->c.row},
        .clamp = p->clamp,
        .upcoming = is_last && p->upcoming ? p->upcoming : kiln_panel_at(w, panel + panels),
        .upcoming_bytes = stays_cached ? 0 : panels * w->panel_bytes,
    };
}

/* Applies a block's map to some of its columns. */
KILN_INLINE void kiln_map_columns(const kiln_block_product *p, ptrdiff_t column, ptrdiff_t count) {
    if (!p->map) return;
    const kiln_range columns = {p->first_column + column, p->first_column + column + count};
    kiln_apply(p->map, (kiln_range){p->first_row, p->first_row + p->rows}, columns, p->c.values + column, p->c.row);
}

#endif
