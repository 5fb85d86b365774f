/* The innermost matrix product, on which every other is built: some rows of A times a panel or two of B.
 *
 * A panel is 16 columns wide on every target, one cache line a row, so weights are packed once for all of them. What
 * follows the target is how large a tile of the result fits in registers.
 */
#ifndef KILN_PANEL_H
#define KILN_PANEL_H

#include "vector.h"

enum { KILN_PANEL = 16, KILN_PANEL_VECTORS = KILN_PANEL / KILN_LANES };

/* A tile is at least two vectors wide, or each multiplication would wait for a load of its own. */
enum { KILN_TILE_PANELS = KILN_PANEL_VECTORS > 1 ? 1 : 2, KILN_TILE_VECTORS = KILN_TILE_PANELS * KILN_PANEL_VECTORS };

#if KILN_LANES == 16
#define KILN_TILE_ROWS 10
#define KILN_EACH_TILE_HEIGHT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10)
#elif KILN_LANES == 8 || KILN_NEON
#define KILN_TILE_ROWS 6
#define KILN_EACH_TILE_HEIGHT(X) X(1) X(2) X(3) X(4) X(5) X(6)
#else
#define KILN_TILE_ROWS 3
#define KILN_EACH_TILE_HEIGHT(X) X(1) X(2) X(3)
#endif

typedef enum {
    KILN_IDENTITY,
    KILN_CLAMP,
    KILN_LEAKY_RELU,
    KILN_HARD_SWISH,
    KILN_SIGMOID,
    KILN_TANH,
    KILN_SWISH,
    KILN_GELU,
    KILN_GELU_TANH,
} kiln_function;

typedef struct {
    kiln_function function;
    float low, high; /* Of KILN_CLAMP. */
    float slope;     /* Of KILN_LEAKY_RELU, below zero. */
} kiln_activation;

/* c = activation(a b + bias + addend). Distances are in floats. */
typedef struct {
    ptrdiff_t rows, depth, columns; /* The columns are some of one panel's, or all of KILN_TILE_PANELS panels'. */
    const float *a;
    ptrdiff_t a_row, a_step; /* a[i][k] is at i * a_row + k * a_step. */
    const float *b;          /* [depth][16] */
    ptrdiff_t b_panel;       /* From one panel of b to the next. */
    const float *bias;       /* 16 floats for each panel. Or NULL. */
    const float *addend;     /* Laid out like c, and may be c. Or NULL. */
    float *c;
    ptrdiff_t c_row, c_panel; /* With an addend, the panels of c are side by side. */
    kiln_activation activation;
    const void *upcoming; /* Memory to bring into the cache meanwhile, a little with each step. */
    ptrdiff_t upcoming_bytes;
} kiln_panel_product;

KILN_API void kiln_multiply_panel(const kiln_panel_product *product);

/* Applies an activation in place, to rows that are a panel wide and `stride` apart. */
KILN_API void kiln_activate_panel(const kiln_activation *activation, float *x, ptrdiff_t rows, ptrdiff_t stride);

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
