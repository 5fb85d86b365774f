/* Constant matrices, packed in panels when the model is compiled, and products with them on one thread. */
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
    ptrdiff_t block;       /* Rows that share their scales, a divisor of the depth. The depth, for floats. */
    ptrdiff_t panel_bytes; /* From one panel to the next. */
    const float *bias;     /* Padded to whole panels. Or NULL. */
    kiln_activation activation;
} kiln_weights;

/* In columns, on any target, since scratch is sized before the target is known. */
enum { KILN_WIDEST_TILE = 2 * KILN_PANEL };

/* c = activation(a weights + bias + addend), in some of the panels. `c` and `addend` point to the first of those. */
typedef struct {
    const kiln_weights *weights;
    kiln_range panels;
    ptrdiff_t rows;
    const float *a;
    ptrdiff_t a_row;
    const float *addend; /* Laid out like c. Or NULL. */
    float *c;
    ptrdiff_t c_row;
    float *unpacked;      /* Room for KILN_WIDEST_TILE columns of floats, unless the weights are floats. */
    const void *upcoming; /* The panel that will be wanted after these. Or NULL. */
} kiln_block_product;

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

/* How many of a block's panels, from `panel` on, one tile spans. */
KILN_INLINE int kiln_panels_in_tile(const kiln_block_product *p, ptrdiff_t panel) {
    const ptrdiff_t end = panel + KILN_TILE_PANELS;
    return end <= p->panels.end && end * KILN_PANEL <= p->weights->columns ? KILN_TILE_PANELS : 1;
}

/* Those panels' part of the block's product. */
KILN_INLINE kiln_panel_product kiln_product_in_panels(const kiln_block_product *p, ptrdiff_t panel) {
    const kiln_weights *w = p->weights;
    const ptrdiff_t column = (panel - p->panels.begin) * KILN_PANEL, count = kiln_panels_in_tile(p, panel);
    return (kiln_panel_product){
        .rows = p->rows,
        .depth = w->depth,
        .columns = count * kiln_columns_in(w->columns, panel),
        .a = p->a,
        .a_row = p->a_row,
        .a_step = 1,
        .b = kiln_panel_at(w, panel),
        .b_panel = w->panel_bytes / sizeof(float),
        .bias = w->bias ? w->bias + panel * KILN_PANEL : NULL,
        .addend = p->addend ? p->addend + column : NULL,
        .c = p->c + column,
        .c_row = p->c_row,
        .c_panel = KILN_PANEL,
        .activation = w->activation,
        .upcoming = panel + count == p->panels.end && p->upcoming ? p->upcoming : kiln_panel_at(w, panel + count),
        .upcoming_bytes = count * w->panel_bytes,
    };
}

#endif
