/* What the loops that hold a tile of sums in registers have in common. */
#ifndef KILN_TILES_H
#define KILN_TILES_H

#include "panel.h"

/* Sums that stay in registers: `height` rows of `width` vectors, both of them constants wherever these are inlined. */
typedef vfloat kiln_tile[KILN_TILE_ROWS][KILN_TILE_VECTORS + 1];

/* Where a tile's vector `j` is in a row of panels that are `spacing` apart. */
KILN_INLINE ptrdiff_t kiln_vector_in_panels(int j, ptrdiff_t spacing) {
    return j / KILN_PANEL_VECTORS * spacing + j % KILN_PANEL_VECTORS * KILN_LANES;
}

/* Asks for the lines that a tile will end by reading or writing. Their stride is too wide for the hardware to guess. */
KILN_INLINE void kiln_prefetch_tile(const int height, const float *lines, ptrdiff_t stride) {
    KILN_UNROLL
    for (int i = 0; i < height; i++, lines += stride) {
        KILN_PIN(lines);
        __builtin_prefetch(lines, 1);
    }
}

KILN_INLINE void kiln_start_tile(const int height, const int width, kiln_tile sums, const float *bias) {
    KILN_UNROLL
    for (int j = 0; j < width; j++) {
        const vfloat start = bias ? vload(bias + j * KILN_LANES) : vsplat(0);
        KILN_UNROLL
        for (int i = 0; i < height; i++)
            sums[i][j] = start;
    }
}

KILN_INLINE void kiln_clamp_tile(const int height, const int width, kiln_tile sums, const kiln_clamp *clamp) {
    if (!clamp->applies) return;
    const vfloat low = vsplat(clamp->low);
    KILN_UNROLL
    for (int i = 0; i < height * width; i++)
        sums[i / width][i % width] = vat_least(sums[i / width][i % width], low);
    if (clamp->high == __builtin_inff()) return;
    const vfloat high = vsplat(clamp->high);
    KILN_UNROLL
    for (int i = 0; i < height * width; i++)
        sums[i / width][i % width] = vat_most(sums[i / width][i % width], high);
}

/* Rows [first, end) of a product, in tiles of one height. `upcoming` is prefetched in steps of so many bytes. */
typedef void kiln_tile_loop(const kiln_panel_product *p, ptrdiff_t first, ptrdiff_t end, ptrdiff_t prefetch_step);

/* Loops for each height: for tiles of half the usual width, of all of it, and where they exist, of three halves. */
typedef kiln_tile_loop *const kiln_tile_loops[KILN_TILE_ROWS][3];
enum { KILN_HALF_TILE_VECTORS = KILN_TILE_VECTORS / 2 };

/* Defines the first two from an inline function, whose first arguments are given and whose next is the width. */
#define KILN_DEFINE_TILE_LOOPS(kind, height, function, ...)                                                            \
    static void whole_##kind##_tiles_##height(const kiln_panel_product *p, ptrdiff_t first, ptrdiff_t end,             \
                                              ptrdiff_t step) {                                                        \
        function(__VA_ARGS__, KILN_TILE_VECTORS, p, first, end, step);                                                 \
    }                                                                                                                  \
    static void half_##kind##_tiles_##height(const kiln_panel_product *p, ptrdiff_t first, ptrdiff_t end,              \
                                             ptrdiff_t step) {                                                         \
        function(__VA_ARGS__, KILN_HALF_TILE_VECTORS, p, first, end, step);                                            \
    }

/* A tile loop takes so many steps in depth at a time. Unrolling is worth a seventh of the speed where the core's other
 * hardware thread is busy. */
#ifdef __wasm__
enum { KILN_UNROLLED_STEPS = 1 }; /* V8 does all of a loop body's loads first, and then runs out of registers. */
#else
enum { KILN_UNROLLED_STEPS = 8 };
#endif

/* `upcoming` is fetched in several parts side by side, since one stream gets only half of the memory's bandwidth. */
enum { KILN_PREFETCHED_PARTS = 4 };

KILN_INLINE ptrdiff_t kiln_prefetched_part(const kiln_panel_product *p) {
    return (size_t)p->upcoming_bytes / KILN_PREFETCHED_PARTS;
}

KILN_INLINE uintptr_t kiln_first_prefetch(const kiln_panel_product *p, ptrdiff_t row, ptrdiff_t step) {
    return step ? (uintptr_t)p->upcoming + row * kiln_prefetched_part(p) / p->rows : (uintptr_t)p->b;
}

KILN_INLINE void kiln_prefetch_parts(uintptr_t upcoming, ptrdiff_t part) {
    KILN_UNROLL
    for (int i = 0; i < KILN_PREFETCHED_PARTS; i++, upcoming += part) {
        KILN_PIN(upcoming);
        __builtin_prefetch((const void *)upcoming, 0, 2);
    }
}

/* Moves on by `step` bytes in each part, which is at most two cache lines. */
KILN_INLINE uintptr_t kiln_prefetch_pass(uintptr_t upcoming, ptrdiff_t part, ptrdiff_t step) {
    kiln_prefetch_parts(upcoming, part);
    if (step > KILN_CACHE_LINE) kiln_prefetch_parts(upcoming + KILN_CACHE_LINE, part);
    return upcoming + step;
}

/* Asks for the lines that the tile beside this one will end with. */
KILN_INLINE void kiln_prefetch_ends(const int height, const int width, const kiln_panel_product *p, ptrdiff_t row) {
    const int panels = kiln_groups_of(width, KILN_PANEL_VECTORS);
    KILN_UNROLL
    for (int j = 0; j < panels; j++) {
        const ptrdiff_t beside = (panels + j) * KILN_PANEL;
        if (p->addend.values)
            kiln_prefetch_tile(height, p->addend.values + row * p->addend.row + beside, p->addend.row);
        if (p->c.row > panels * KILN_PANEL) kiln_prefetch_tile(height, p->c.values + row * p->c.row + beside, p->c.row);
    }
}

/* Points `a` at the rows of an A without pieces, for the tile that begins at `row`. */
KILN_INLINE void kiln_enter_rows(const int height, const kiln_panel_product *p, ptrdiff_t row, const float *a[]) {
    KILN_UNROLL
    for (int i = 0; i < height; i++) {
        a[i] = i ? a[i - 1] + p->a.row : p->a.values + row * p->a.row;
        KILN_PIN(a[i]);
    }
}

KILN_INLINE void kiln_advance_rows(const int height, const float *a[], ptrdiff_t distance) {
    KILN_UNROLL
    for (int i = 0; i < height; i++) {
        a[i] += distance;
        KILN_PIN(a[i]);
    }
}

KILN_INLINE void kiln_leave_rows(const int height, const int width, const kiln_panel_product *p, ptrdiff_t row,
                                 kiln_tile sums) {
    if (p->addend.values) {
        const ptrdiff_t stride = p->addend.row;
        const float *addend = p->addend.values + row * stride;
        KILN_UNROLL
        for (int i = 0; i < height; i++, addend += stride) {
            KILN_PIN(addend);
            KILN_UNROLL
            for (int j = 0; j < width; j++)
                sums[i][j] += vload(addend + j * KILN_LANES);
        }
    }
    kiln_clamp_tile(height, width, sums, &p->clamp);
    const ptrdiff_t stride = p->c.row;
    float *to = p->c.values + row * stride;
    KILN_UNROLL
    for (int i = 0; i < height; i++, to += stride) {
        KILN_PIN(to);
        KILN_UNROLL
        for (int j = 0; j < width; j++)
            vstore(to + j * KILN_LANES, sums[i][j]);
    }
}

#endif
