#include "strided.h"

#include "rows.h"

/* So many rows are packed at a time, for one tile's columns. They stay in the nearest cache. */
enum { PACKED_DEPTH = 256 };

static const float *first_weight(const kiln_block_product *p) {
    return (const float *)p->weights->panels + p->panels.begin * KILN_PANEL * p->weights->column_step;
}

static void multiply_by_packing(const kiln_block_product *p, ptrdiff_t columns) {
    _Alignas(KILN_CACHE_LINE) float packed[KILN_TILE_PANELS][PACKED_DEPTH][KILN_PANEL];
    const kiln_weights *w = p->weights;
    for (ptrdiff_t done = 0; done == 0 || done < w->depth; done += PACKED_DEPTH) {
        const ptrdiff_t depth = kiln_least(PACKED_DEPTH, w->depth - done);
        for (ptrdiff_t column = 0; column < columns; column += KILN_TILE_COLUMNS) {
            kiln_panel_product product =
                kiln_product_in_columns(p, column, kiln_least(KILN_TILE_COLUMNS, columns - column));
            for (ptrdiff_t at = 0; at < product.columns; at += KILN_PANEL) {
                const float *b = first_weight(p) + done * w->row_step + (column + at) * w->column_step;
                const ptrdiff_t count = kiln_least(KILN_PANEL, product.columns - at);
                if (w->row_step == 1)
                    kiln_pack_transposed(packed[at / KILN_PANEL][0], b, w->column_step, count, depth);
                else
                    for (ptrdiff_t k = 0; k < depth; k++)
                        kiln_fill_panel_row(packed[at / KILN_PANEL][k], b + k * w->row_step, count, w->column_step);
            }
            product.depth = depth;
            product.a.values += done * p->a.step;
            product.b = packed[0][0];
            product.b_panel = PACKED_DEPTH * KILN_PANEL;
            product.upcoming_bytes = 0;
            /* The addend and the clamp wait for the whole sum, which is the caller's work if it comes in parts. */
            if (w->depth > PACKED_DEPTH) product.addend.values = NULL, product.clamp.applies = false;
            if (done) product.bias = NULL, product.addend = product.c;
            kiln_multiply_panel(&product);
        }
    }
}

/* `height` rows of A times `width` columns of B, with the lanes along the depth. Rows past the last repeat it. */
KILN_INLINE void multiply_dot_tiles(const int height, const int width, const kiln_block_product *p, ptrdiff_t column) {
    const kiln_weights *w = p->weights;
    const kiln_left left = p->a;
    const ptrdiff_t depth = w->depth, piece = left.table ? left.piece : depth, b_column = w->column_step;
    const float *bias = w->bias ? w->bias + p->panels.begin * KILN_PANEL + column : NULL;
    for (ptrdiff_t row = 0; row < p->rows; row += height) {
        vfloat sums[8][4];
        KILN_UNROLL
        for (int i = 0; i < height * width; i++)
            sums[i / width][i % width] = vsplat(0);
        const float *b = first_weight(p) + column * b_column;
        for (ptrdiff_t done = 0, entry = 0; done < depth; done += piece, b += piece, entry += left.table_row) {
            const float *a[8];
            KILN_UNROLL
            for (int i = 0; i < height; i++) {
                const ptrdiff_t at = kiln_least(row + i, p->rows - 1);
                a[i] = left.table ? left.table[entry + at] : left.values + at * left.row;
            }
#define ADD_PRODUCTS(count)                                                                                            \
    vfloat weights[4];                                                                                                 \
    KILN_UNROLL                                                                                                        \
    for (int j = 0; j < width; j++)                                                                                    \
        weights[j] = vin_register(vload_first(b + j * b_column + k, count, 0));                                        \
    KILN_UNROLL                                                                                                        \
    for (int i = 0; i < height; i++) {                                                                                 \
        const vfloat x = vin_register(vload_first(a[i] + k, count, 0));                                                \
        KILN_UNROLL                                                                                                    \
        for (int j = 0; j < width; j++)                                                                                \
            sums[i][j] = vaccumulate(sums[i][j], x, weights[j]);                                                       \
    }
            ptrdiff_t k = 0;
            for (; k + KILN_LANES <= piece; k += KILN_LANES) {
                ADD_PRODUCTS(KILN_LANES)
            }
            if (k < piece) {
                ADD_PRODUCTS((piece - k) & (KILN_LANES - 1))
            }
#undef ADD_PRODUCTS
        }
        KILN_UNROLL
        for (int i = 0; i < height; i++) {
            float *c = p->c.values + kiln_least(row + i, p->rows - 1) * p->c.row + column;
            KILN_UNROLL
            for (int j = 0; j < width; j++)
                c[j] = vsum_lanes(sums[i][j]) + (bias ? bias[j] : 0);
        }
    }
}

static void multiply_by_dots(const kiln_block_product *p, ptrdiff_t columns) {
    for (ptrdiff_t column = 0, width; column < columns; column += width) {
        const ptrdiff_t left = columns - column;
        width = p->rows == 1 && left >= 4 ? 4 : left == 4 ? 2 : kiln_least(left, 3);
        switch (width) {
        case 1: multiply_dot_tiles(4, 1, p, column); break;
        case 2: multiply_dot_tiles(4, 2, p, column); break;
        case 3: multiply_dot_tiles(4, 3, p, column); break;
        default: multiply_dot_tiles(1, 4, p, column); break;
        }
    }
}

static void multiply_by_rows(const kiln_block_product *p, ptrdiff_t columns) {
    const kiln_weights *w = p->weights;
    for (ptrdiff_t i = 0; i < p->rows; i++) {
        float *c = p->c.values + i * p->c.row;
        if (w->bias)
            kiln_copy(c, w->bias + p->panels.begin * KILN_PANEL, columns);
        else
            memset(c, 0, columns * sizeof(float));
        kiln_add_scaled_rows(c, columns, first_weight(p), w->row_step, w->depth, p->a.values + i * p->a.row, p->a.step);
    }
}

static void add_and_clamp(const kiln_block_product *p, ptrdiff_t columns) {
    for (ptrdiff_t i = 0; (p->addend.values || p->clamp.applies) && i < p->rows; i++) {
        for (ptrdiff_t j = 0; j < columns; j += KILN_LANES) {
            float *c = p->c.values + i * p->c.row + j;
            vfloat sum = vload_first(c, columns - j, 0);
            if (p->addend.values) sum += vload_first(p->addend.values + i * p->addend.row + j, columns - j, 0);
            vstore_first(c, p->clamp.applies ? vclamp(sum, p->clamp.low, p->clamp.high) : sum, columns - j);
        }
    }
}

/* Packing pays only if several rows use each panel, and several columns fill it. */
KILN_API void kiln_multiply_strided(const kiln_block_product *p) {
    const kiln_weights *w = p->weights;
    const ptrdiff_t columns = kiln_block_columns(p);
    const bool are_few = p->rows <= 4 || (w->columns <= KILN_FEW_COLUMNS && w->depth >= 2 * KILN_LANES);
    const bool by_dots = p->a.table || (p->a.step == 1 && w->row_step == 1 && are_few);
    const bool by_rows = !by_dots && w->column_step == 1 && p->rows <= 2;
    (by_dots ? multiply_by_dots : by_rows ? multiply_by_rows : multiply_by_packing)(p, columns);
    if (by_dots || by_rows || w->depth > PACKED_DEPTH) add_and_clamp(p, columns);
    kiln_map_columns(p, 0, columns);
}
