/* The innermost matrix product, on which every other is built: some rows of A times a panel or two of B.
 *
 * A panel is 16 columns wide on every target, one cache line a row, so weights are packed once for all of them. What
 * follows the target is how large a tile of the result fits in registers.
 */
#ifndef KILN_PANEL_H
#define KILN_PANEL_H

#include "map.h"
#include "vector.h"

enum { KILN_PANEL = 16, KILN_PANEL_VECTORS = KILN_PANEL / KILN_LANES };

/* A tile is at least two vectors wide, or each multiplication would wait for a load of its own. */
enum { KILN_TILE_PANELS = KILN_PANEL_VECTORS > 1 ? 1 : 2, KILN_TILE_VECTORS = KILN_TILE_PANELS * KILN_PANEL_VECTORS };

enum { KILN_TILE_COLUMNS = KILN_TILE_PANELS * KILN_PANEL };

/* With 8 lanes, a last half panel joins the panel before it, in tiles of three vectors and of three rows
 * or four. */
#define KILN_WIDE_TILE_ROWS (KILN_LANES == 8 ? 4 : 0)

#if KILN_LANES == 16
#define KILN_TILE_ROWS 10
#define KILN_EACH_TILE_HEIGHT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10)
#elif KILN_LANES == 8 || KILN_NEON
#define KILN_TILE_ROWS 6
#define KILN_EACH_TILE_HEIGHT(X) X(1) X(2) X(3) X(4) X(5) X(6)
#elif defined(__wasm__) /* Engines keep two of x86's 16 registers for themselves. */
#define KILN_TILE_ROWS 2
#define KILN_EACH_TILE_HEIGHT(X) X(1) X(2)
#else
#define KILN_TILE_ROWS 3
#define KILN_EACH_TILE_HEIGHT(X) X(1) X(2) X(3)
#endif

typedef struct {
    bool applies;
    float low, high;
} kiln_clamp;

typedef const float *kiln_piece __attribute__((may_alias));

/* The left operand of a product. Element [i][k] is at values + i * row + k * step. Or if there is a table, each row
 * comes in pieces of `piece` consecutive floats, and piece n of row i is at table[n * table_row + i]. */
typedef struct {
    const float *values;
    ptrdiff_t row, step;
    const kiln_piece *table;
    ptrdiff_t table_row, piece;
} kiln_left;

KILN_INLINE kiln_left kiln_plain_rows(const float *values, ptrdiff_t row) {
    return (kiln_left){.values = values, .row = row, .step = 1};
}

/* c = clamp(bias + a b + addend). Distances are in floats. */
typedef struct {
    ptrdiff_t rows, depth, columns; /* The columns are at most those of the widest tile. */
    kiln_left a;
    const float *b;     /* [depth][16] */
    ptrdiff_t b_panel;  /* From one panel of b to the next. */
    const float *bias;  /* 16 floats for each panel. Or NULL. */
    kiln_matrix addend; /* It may be c, and its values may be NULL. */
    kiln_matrix c;
    kiln_clamp clamp;
    const void *upcoming; /* Memory to bring into the cache meanwhile, a little with each step. */
    ptrdiff_t upcoming_bytes;
} kiln_panel_product;

KILN_API void kiln_multiply_panel(const kiln_panel_product *product);

/* Copies `count` floats without a call, which matters for runs as short as a pixel's channels. */
KILN_INLINE void kiln_copy(float *restrict to, const float *restrict from, ptrdiff_t count) {
    if (count < KILN_LANES) {
        kiln_copy_few(to, from, count);
        return;
    }
    for (ptrdiff_t i = 0; i < count - KILN_LANES; i += KILN_LANES)
        vstore(to + i, vload(from + i));
    vstore(to + count - KILN_LANES, vload(from + count - KILN_LANES));
}

/* to[j * to_row + i] = from[i * from_row + j], for `rows` values of i and `columns` of j. */
KILN_API void kiln_transpose(float *restrict to, ptrdiff_t to_row, const float *restrict from, ptrdiff_t from_row,
                             ptrdiff_t rows, ptrdiff_t columns);

/* Packs [depth][16] from the transpose of `columns` rows of a matrix, and zeros. */
KILN_INLINE void kiln_pack_transposed(float *to, const float *from, ptrdiff_t from_row, ptrdiff_t columns,
                                      ptrdiff_t depth) {
    if (columns < KILN_PANEL) memset(to, 0, depth * sizeof(float[KILN_PANEL]));
    kiln_transpose(to, KILN_PANEL, from, from_row, columns, depth);
}

/* Fills a panel's row from `count` floats that are `stride` apart, and zeros. */
KILN_INLINE void kiln_fill_panel_row(float *restrict to, const float *restrict from, ptrdiff_t count,
                                     ptrdiff_t stride) {
    if (stride == 1) {
        KILN_UNROLL
        for (int lane = 0; lane < KILN_PANEL; lane += KILN_LANES)
            vstore(to + lane, lane < count ? vload_first(from + lane, count - lane, 0) : vsplat(0));
        return;
    }
    for (ptrdiff_t i = 0; i < KILN_PANEL; i++)
        to[i] = i < count ? from[i * stride] : 0;
}

#endif
