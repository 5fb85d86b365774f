#include "panel.h"

#include "tiles.h"
#include "vector_math.h"

KILN_INLINE vfloat vhard_swish(vfloat x) { return x * vclamp(x + 3.0f, 0, 6) * (1.0f / 6); }

KILN_API void kiln_activate_panel(const kiln_activation *activation, float *x, ptrdiff_t rows, ptrdiff_t stride) {
    const kiln_activation f = *activation;
#define MAP(expression)                                                                                                \
    for (; rows > 0; rows--, x += stride) {                                                                            \
        KILN_UNROLL                                                                                                    \
        for (int i = 0; i < KILN_PANEL; i += KILN_LANES) {                                                             \
            const vfloat v = vload(x + i);                                                                             \
            vstore(x + i, expression);                                                                                 \
        }                                                                                                              \
    }                                                                                                                  \
    return
    switch (f.function) {
    case KILN_IDENTITY: return;
    case KILN_CLAMP: MAP(vclamp(v, f.low, f.high));
    case KILN_LEAKY_RELU: MAP(vselect(v > 0.0f, v, v * f.slope));
    case KILN_HARD_SWISH: MAP(vhard_swish(v));
    case KILN_SIGMOID: MAP(vsigmoid(v));
    case KILN_TANH: MAP(vtanh(v));
    case KILN_SWISH: MAP(vswish(v));
    case KILN_GELU: MAP(vgelu(v));
    case KILN_GELU_TANH: MAP(vgelu_tanh(v));
    }
#undef MAP
}

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

/* Interleaving rows 0 with 2 and 1 with 3, twice over, transposes four rows. */
KILN_INLINE void interleave_quads(quad q[4]) {
    const quad a = q[0], b = q[1], c = q[2], d = q[3];
    q[0] = (quad){a[0], c[0], a[1], c[1]};
    q[1] = (quad){a[2], c[2], a[3], c[3]};
    q[2] = (quad){b[0], d[0], b[1], d[1]};
    q[3] = (quad){b[2], d[2], b[3], d[3]};
}

KILN_API void kiln_transpose(float *restrict to, ptrdiff_t to_row, const float *restrict from, ptrdiff_t from_row,
                             ptrdiff_t rows, ptrdiff_t columns) {
    const ptrdiff_t whole_rows = rows - rows % 4, whole_columns = columns - columns % 4;
    for (ptrdiff_t i = 0; i < whole_rows; i += 4) {
        for (ptrdiff_t j = 0; j < whole_columns; j += 4) {
            quad q[4];
            KILN_UNROLL
            for (int k = 0; k < 4; k++)
                q[k] = *(const quad *)(from + (i + k) * from_row + j);
            interleave_quads(q);
            interleave_quads(q);
            KILN_UNROLL
            for (int k = 0; k < 4; k++)
                *(quad *)(to + (j + k) * to_row + i) = q[k];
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
        vfloat row[KILN_TILE_VECTORS];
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
    const float *b_end = p->b + p->depth * KILN_PANEL;
    const float *unrolled_end = p->a_step == 1 ? b_end - p->depth % KILN_UNROLLED_STEPS * KILN_PANEL : p->b;
    const ptrdiff_t part = kiln_prefetched_part(p), b_panel = p->b_panel;
    uintptr_t upcoming = kiln_first_prefetch(p, first, prefetch_step);
    for (ptrdiff_t row = first; row < end; row += height) {
        const float *a[KILN_TILE_ROWS], *b = p->b;
        kiln_enter_rows(height, width, p, row, a);
        kiln_tile sums;
        kiln_start_tile(height, width, sums, p->bias);
        for (; b < unrolled_end; b += KILN_UNROLLED_STEPS * KILN_PANEL) {
            upcoming = kiln_prefetch_pass(upcoming, part, prefetch_step);
            take_steps(KILN_UNROLLED_STEPS, height, width, sums, a, b, b_panel);
            kiln_advance_rows(height, a, KILN_UNROLLED_STEPS);
        }
        for (; b < b_end; b += KILN_PANEL) {
            take_steps(1, height, width, sums, a, b, b_panel);
            kiln_advance_rows(height, a, p->a_step);
        }
        kiln_leave_rows(height, width, p, row, sums);
    }
}

#define DEFINE_TILES(height) KILN_DEFINE_TILE_LOOPS(float, height, multiply_tiles, height)
KILN_EACH_TILE_HEIGHT(DEFINE_TILES)
#undef DEFINE_TILES

#define LIST_TILES(height) {whole_float_tiles_##height, half_float_tiles_##height},
static kiln_tile_loops float_tile_loops = {KILN_EACH_TILE_HEIGHT(LIST_TILES)};
#undef LIST_TILES

/* Tiles differ in height by at most 1, since a short last tile would leave the multipliers waiting on each other. */
static void multiply_whole_vectors(kiln_tile_loops loops, const kiln_panel_product *p) {
    const bool half = p->columns <= KILN_HALF_TILE_VECTORS * KILN_LANES;
    const ptrdiff_t tiles = kiln_groups_of(p->rows, KILN_TILE_ROWS), height = p->rows / tiles;
    const ptrdiff_t in_taller = p->rows % tiles * (height + 1);
    const ptrdiff_t passes = tiles * (p->depth / KILN_UNROLLED_STEPS);
    const ptrdiff_t step = p->upcoming_bytes && passes ? kiln_groups_of(kiln_prefetched_part(p), passes) : 0;
    if (in_taller) loops[height][half](p, 0, in_taller, step);
    loops[height - 1][half](p, in_taller, p->rows, step);
    for (int panel = 0; p->activation.function > KILN_CLAMP && panel * KILN_PANEL < p->columns; panel++)
        kiln_activate_panel(&p->activation, p->c + panel * p->c_panel, p->rows, p->c_row);
}

/* A panel that c has no room for is computed in a buffer. */
static void multiply_ragged(kiln_tile_loops loops, const kiln_panel_product *p) {
    enum { BUFFER_ROWS = 4 * KILN_TILE_ROWS };
    _Alignas(KILN_CACHE_LINE) float buffer[BUFFER_ROWS][KILN_PANEL] = {{0}};
    kiln_panel_product part = *p;
    part.c = buffer[0];
    part.c_row = KILN_PANEL;
    part.addend = p->addend ? buffer[0] : NULL;
    for (ptrdiff_t first = 0; first < p->rows; first += BUFFER_ROWS) {
        part.rows = kiln_least(BUFFER_ROWS, p->rows - first);
        part.a = p->a + first * p->a_row;
        for (ptrdiff_t i = 0; p->addend && i < part.rows; i++)
            kiln_copy(buffer[i], p->addend + (first + i) * p->c_row, p->columns);
        multiply_whole_vectors(loops, &part);
        for (ptrdiff_t i = 0; i < part.rows; i++)
            kiln_copy(p->c + (first + i) * p->c_row, buffer[i], p->columns);
    }
}

KILN_API void kiln_multiply_panel_with(kiln_tile_loops loops, const kiln_panel_product *p) {
    if (p->rows == 0) return;
    const bool exactly_half = p->columns == KILN_HALF_TILE_VECTORS * KILN_LANES && p->activation.function <= KILN_CLAMP;
    if (p->columns >= KILN_PANEL || exactly_half)
        multiply_whole_vectors(loops, p);
    else
        multiply_ragged(loops, p);
}

KILN_API void kiln_multiply_panel(const kiln_panel_product *p) { kiln_multiply_panel_with(float_tile_loops, p); }
