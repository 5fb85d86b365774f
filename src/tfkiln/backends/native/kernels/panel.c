#include "panel.h"

#include "tiles.h"

/* With AVX, a vector holds two groups of four rows, which the same instructions transpose side by side. */
#if defined(__AVX__) && KILN_LANES >= 8
enum { TRANSPOSED_ROWS = 8 };
#define FIRST_HALVES(a, b) {a[0], b[0], a[1], b[1], a[4], b[4], a[5], b[5]}
#define SECOND_HALVES(a, b) {a[2], b[2], a[3], b[3], a[6], b[6], a[7], b[7]}
#else
enum { TRANSPOSED_ROWS = 4 };
#define FIRST_HALVES(a, b) {a[0], b[0], a[1], b[1]}
#define SECOND_HALVES(a, b) {a[2], b[2], a[3], b[3]}
#endif

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
typedef float stacked_quads __attribute__((vector_size(4 * TRANSPOSED_ROWS), aligned(4), may_alias));

KILN_INLINE stacked_quads load_quads(const float *from, ptrdiff_t row) {
#if defined(__AVX__) && KILN_LANES >= 8
    stacked_quads both;
    __asm__("vmovups %1, %x0\n\tvinsertf128 $1, %2, %0, %0"
            : "=&x"(both)
            : "m"(*(const quad *)from), "m"(*(const quad *)(from + 4 * row)));
    return both;
#else
    return (void)row, *(const stacked_quads *)from;
#endif
}

/* Interleaving rows 0 with 2 and 1 with 3, twice over, transposes four rows. */
KILN_INLINE void interleave_quads(stacked_quads q[4]) {
    const stacked_quads a = q[0], b = q[1], c = q[2], d = q[3];
    q[0] = (stacked_quads)FIRST_HALVES(a, c);
    q[1] = (stacked_quads)SECOND_HALVES(a, c);
    q[2] = (stacked_quads)FIRST_HALVES(b, d);
    q[3] = (stacked_quads)SECOND_HALVES(b, d);
}
#undef FIRST_HALVES
#undef SECOND_HALVES

KILN_API void kiln_transpose(float *restrict to, ptrdiff_t to_row, const float *restrict from, ptrdiff_t from_row,
                             ptrdiff_t rows, ptrdiff_t columns) {
    const ptrdiff_t whole_rows = rows - rows % TRANSPOSED_ROWS, whole_columns = columns - columns % 4;
    for (ptrdiff_t i = 0; i < whole_rows; i += TRANSPOSED_ROWS) {
        for (ptrdiff_t j = 0; j < whole_columns; j += 4) {
            stacked_quads q[4];
            KILN_UNROLL
            for (int k = 0; k < 4; k++)
                q[k] = load_quads(from + (i + k) * from_row + j, from_row);
            interleave_quads(q);
            interleave_quads(q);
            KILN_UNROLL
            for (int k = 0; k < 4; k++)
                *(stacked_quads *)(to + (j + k) * to_row + i) = q[k];
        }
    }
    for (ptrdiff_t i = 0; i < rows; i++)
        for (ptrdiff_t j = i < whole_rows ? whole_columns : 0; j < columns; j++)
            to[j * to_row + i] = from[i * from_row + j];
}

/* Adds to a tile the products of `steps` neighbouring columns of A and as many rows of B. */
KILN_INLINE void take_steps(const int steps, const int height, const int width, kiln_tile sums, const float *a[],
                            const float *b, ptrdiff_t b_panel) {
    KILN_UNROLL
    for (int k = 0; k < steps; k++) {
        vfloat row[KILN_TILE_VECTORS + 1];
        KILN_UNROLL
        for (int j = 0; j < width; j++)
            row[j] = vin_register(vload(b + k * KILN_PANEL + kiln_vector_in_panels(j, b_panel)));
        KILN_UNROLL
        for (int i = 0; i < height; i++) {
            const vfloat factor = vsplat(a[i][k]);
            KILN_UNROLL
            for (int j = 0; j < width; j++)
                sums[i][j] = vaccumulate(sums[i][j], factor, row[j]);
        }
    }
}

KILN_INLINE void multiply_tiles(const int height, const int width, const kiln_panel_product *p, ptrdiff_t first,
                                ptrdiff_t end, ptrdiff_t prefetch_step) {
    /* Short tiles are rare, and not worth the time that unrolling them takes the C compiler. */
    const int tallest = width > KILN_TILE_VECTORS ? KILN_WIDE_TILE_ROWS : KILN_TILE_ROWS;
    const bool unrolls = height >= tallest - (width == KILN_TILE_VECTORS ? KILN_TILE_ROWS / 4 : 0);
    const float *const b_end = p->b + p->depth * KILN_PANEL;
    const ptrdiff_t piece = p->a.table ? p->a.piece : p->depth;
    const ptrdiff_t unrolled = unrolls && p->a.step == 1 ? piece - piece % KILN_UNROLLED_STEPS : 0;
    const ptrdiff_t part = kiln_prefetched_part(p), b_panel = p->b_panel;
    uintptr_t upcoming = kiln_first_prefetch(p, first, prefetch_step);
    for (ptrdiff_t row = first; row < end; row += height) {
        const float *a[KILN_TILE_ROWS], *b = p->b;
        const kiln_piece *pieces = p->a.table ? p->a.table + row : NULL;
        kiln_prefetch_ends(height, width, p, row);
        kiln_tile sums;
        kiln_start_tile(height, width, sums, p->bias);
        while (b < b_end) {
            if (pieces) {
                KILN_UNROLL
                for (int i = 0; i < height; i++)
                    a[i] = pieces[i];
                pieces += p->a.table_row;
            } else {
                kiln_enter_rows(height, p, row, a);
            }
            const float *const unrolled_end = b + unrolled * KILN_PANEL, *const piece_end = b + piece * KILN_PANEL;
            for (; unrolls && b < unrolled_end; b += KILN_UNROLLED_STEPS * KILN_PANEL) {
                if (prefetch_step) upcoming = kiln_prefetch_pass(upcoming, part, prefetch_step);
                take_steps(KILN_UNROLLED_STEPS, height, width, sums, a, b, b_panel);
                kiln_advance_rows(height, a, KILN_UNROLLED_STEPS);
            }
            for (const ptrdiff_t step = p->a.step; b < piece_end; b += KILN_PANEL) {
                take_steps(1, height, width, sums, a, b, b_panel);
                kiln_advance_rows(height, a, step);
            }
        }
        kiln_leave_rows(height, width, p, row, sums);
    }
}

#define DEFINE_TILES(height)                                                                                           \
    KILN_DEFINE_TILE_LOOPS(float, height, multiply_tiles, height)                                                      \
    static void wide_float_tiles_##height(const kiln_panel_product *p, ptrdiff_t first, ptrdiff_t end,                 \
                                          ptrdiff_t step) {                                                            \
        if (height > 2 && height <= KILN_WIDE_TILE_ROWS)                                                               \
            multiply_tiles(height, KILN_TILE_VECTORS + 1, p, first, end, step);                                        \
    }
KILN_EACH_TILE_HEIGHT(DEFINE_TILES)
#undef DEFINE_TILES

#define LIST_TILES(height) {half_float_tiles_##height, whole_float_tiles_##height, wide_float_tiles_##height},
static kiln_tile_loops tile_loops = {KILN_EACH_TILE_HEIGHT(LIST_TILES)};
#undef LIST_TILES

enum { HALF_TILE_COLUMNS = KILN_TILE_COLUMNS / 2 };

/* Tiles differ in height by at most 1, since a short last tile would leave the multipliers waiting on each other. */
static void multiply_whole_vectors(const kiln_panel_product *p) {
    const int form = (p->columns - 1) / HALF_TILE_COLUMNS;
    const unsigned rows = p->rows, tiles = form == 2 ? (rows + 3) / 4 : (rows + KILN_TILE_ROWS - 1) / KILN_TILE_ROWS;
    const ptrdiff_t height = rows / tiles, in_taller = rows % tiles * (height + 1);
    const ptrdiff_t passes = tiles * (p->depth / KILN_UNROLLED_STEPS);
    const ptrdiff_t step = p->upcoming_bytes && passes ? kiln_groups_of(kiln_prefetched_part(p), passes) : 0;
    if (in_taller) tile_loops[height][form](p, 0, in_taller, step);
    tile_loops[height - 1][form](p, in_taller, rows, step);
}

/* A tile that c has no room for is computed in a buffer. */
static void multiply_ragged(const kiln_panel_product *p) {
    enum { BUFFER_ROWS = 8 * KILN_TILE_ROWS, BUFFER_COLUMNS = 2 * KILN_PANEL };
    _Alignas(KILN_CACHE_LINE) float buffer[BUFFER_ROWS][BUFFER_COLUMNS];
    const ptrdiff_t columns = p->columns, width = kiln_round_up(columns, HALF_TILE_COLUMNS);
    kiln_panel_product part = *p;
    part.c = (kiln_matrix){buffer[0], BUFFER_COLUMNS};
    if (p->addend.values) part.addend = part.c;
    for (ptrdiff_t first = 0; first < p->rows; first += part.rows) {
        part.rows =
            p->rows - first < BUFFER_ROWS ? p->rows - first : BUFFER_ROWS - 2 * KILN_TILE_ROWS; /* None is short. */
        if (p->a.table)
            part.a.table = p->a.table + first;
        else
            part.a.values = p->a.values + first * p->a.row;
        for (ptrdiff_t j = 0; p->addend.values && j < width; j += KILN_LANES) {
            const float *from = p->addend.values + first * p->addend.row + j;
            for (ptrdiff_t i = 0; i < part.rows; i++, from += p->addend.row)
                vstore(buffer[i] + j, vload_first(from, columns - j, 0));
        }
        multiply_whole_vectors(&part);
        /* Column by column, so that each loop copies pieces of one size. */
        ptrdiff_t j = 0;
        KILN_UNROLL
        for (int piece = KILN_LANES; piece > 0; piece /= 2) {
            for (; j + piece <= columns; j += piece) {
                float *to = p->c.values + first * p->c.row + j;
                for (ptrdiff_t i = 0, stride = p->c.row; i < part.rows; i++, to += stride)
                    memcpy(to, buffer[i] + j, piece * sizeof(float));
            }
        }
    }
}

KILN_API void kiln_multiply_panel(const kiln_panel_product *p) {
    if (p->rows == 0) return;
    if (p->columns % HALF_TILE_COLUMNS == 0)
        multiply_whole_vectors(p);
    else
        multiply_ragged(p);
}
