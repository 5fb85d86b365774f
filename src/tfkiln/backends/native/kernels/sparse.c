/* A tile here is one row of up to six panels. It loads a vector for each multiplication, so it is slower than a dense
 * tile, and its weights must be in the nearest cache. All the rows therefore go through one slab of 64 rows of the
 * weights before the next. A bit mask says which of those each row of A needs.
 */
#include "sparse.h"

enum { SLAB = 64, MOST_SPARSE_PANELS = 6, FEWEST_SPARSE_PANELS = 4, SAMPLED_ROWS = 3 };

/* Above this share of nonzeros, dense tiles are quicker. */
#define DENSEST (KILN_LANES == 8 ? 0.6 : KILN_LANES == 16 ? 0.5 : KILN_TILE_ROWS > 3 ? 0.4 : 0.0)

typedef uint64_t slab_mask __attribute__((may_alias));

KILN_INLINE uint64_t nonzero_lanes(vfloat x) {
#if KILN_AVX512
    enum { NOT_EQUAL_OR_NAN = 4 };
    return __builtin_ia32_cmpps512_mask(x, vsplat(0), NOT_EQUAL_OR_NAN, -1, KILN_USUAL_ROUNDING);
#elif KILN_AVX
    return __builtin_ia32_movmskps256((vfloat)(x != 0.0f));
#elif KILN_NEON
    return vaddvq_s32((x != 0.0f) & (1 << vlane_numbers()));
#else
    uint64_t mask = 0;
    for (int lane = 0; lane < KILN_LANES; lane++)
        mask |= (uint64_t)(x[lane] != 0) << lane;
    return mask;
#endif
}

KILN_INLINE uint64_t mask_of(const float *a, ptrdiff_t count) {
    uint64_t mask = 0;
    KILN_UNROLL
    for (int k = 0; k < SLAB; k += KILN_LANES) {
        if (k % KILN_PANEL == 0 && k >= count) break;
        mask |= nonzero_lanes(vload(a + k)) << k;
    }
    return mask;
}

KILN_INLINE const float *piece_of(const kiln_left *a, ptrdiff_t piece, ptrdiff_t row) {
    return a->table ? a->table[piece * a->table_row + row] : a->values + row * a->row;
}

/* Writes a row's masks `rows` apart, and counts its nonzeros. */
static ptrdiff_t mask_row(const kiln_block_product *p, ptrdiff_t row) {
    const ptrdiff_t depth = p->weights->depth, length = p->a.table ? p->a.piece : depth;
    slab_mask *mask = (slab_mask *)p->room + row;
    ptrdiff_t nonzeros = 0;
    for (ptrdiff_t piece = 0; piece * length < depth; piece++) {
        const float *a = piece_of(&p->a, piece, row);
        for (ptrdiff_t k = 0; k < length; k += SLAB, mask += p->rows) {
            *mask = mask_of(a + k, length - k);
            nonzeros += __builtin_popcountll(*mask);
        }
    }
    return nonzeros;
}

typedef struct {
    const kiln_block_product *block;
    ptrdiff_t column;       /* In the block. */
    ptrdiff_t piece, start; /* Of A. */
    const slab_mask *masks;
    const char *b, *upcoming;
    bool is_first, is_last;
} slab_product;

KILN_INLINE void multiply_slab(const int panels, const slab_product *slab) {
    const kiln_block_product *p = slab->block;
    const int vectors = panels * KILN_PANEL_VECTORS;
    const ptrdiff_t rows = p->rows, panel_bytes = p->weights->panel_bytes;
    const float *bias = p->weights->bias ? p->weights->bias + p->panels.begin * KILN_PANEL + slab->column : NULL;
    const ptrdiff_t lines_each = kiln_groups_of(SLAB, rows);
    const char *b[MOST_SPARSE_PANELS];
    KILN_UNROLL
    for (int j = 0; j < panels; j++) {
        b[j] = slab->b + j * panel_bytes;
        KILN_PIN(b[j]);
    }
    float *c = p->c.values + slab->column;
    for (ptrdiff_t row = 0; row < rows; row++, c += p->c.row) {
        const float *a = piece_of(&p->a, slab->piece, row) + slab->start;
        for (ptrdiff_t line = row * lines_each; line < kiln_least(SLAB, (row + 1) * lines_each); line++) {
            KILN_UNROLL
            for (int j = 0; j < panels; j++)
                __builtin_prefetch(slab->upcoming + j * panel_bytes + line * KILN_CACHE_LINE, 0, 2);
        }
        if (row + 1 < rows) {
            const float *next = piece_of(&p->a, slab->piece, row + 1) + slab->start;
            KILN_UNROLL
            for (int k = 0; k < SLAB; k += KILN_PANEL)
                __builtin_prefetch(next + k);
            KILN_UNROLL
            for (int j = 0; j < panels; j++)
                __builtin_prefetch(c + p->c.row + j * KILN_PANEL, 1);
        }
        const float *addend =
            slab->is_last && p->addend.values ? p->addend.values + row * p->addend.row + slab->column : NULL;
        if (addend) {
            KILN_UNROLL
            for (int j = 0; j < panels; j++)
                __builtin_prefetch(addend + j * KILN_PANEL);
        }
        static const float no_bias[MOST_SPARSE_PANELS * KILN_PANEL];
        const float *start = !slab->is_first ? c : bias ? bias : no_bias;
        vfloat sums[MOST_SPARSE_PANELS * KILN_PANEL_VECTORS];
        KILN_UNROLL
        for (int j = 0; j < vectors; j++)
            sums[j] = vload(start + j * KILN_LANES);
        for (uint64_t mask = slab->masks[row]; mask; mask &= mask - 1) {
            const ptrdiff_t k = __builtin_ctzll(mask);
            const vfloat factor = vsplat(a[k]);
            ptrdiff_t offset = k * sizeof(float[KILN_PANEL]);
            KILN_PIN(offset);
            KILN_UNROLL
            for (int j = 0; j < vectors; j++) {
                const float *weights = (const float *)(b[j / KILN_PANEL_VECTORS] + offset);
                sums[j] = vaccumulate(sums[j], factor, vload(weights + j % KILN_PANEL_VECTORS * KILN_LANES));
            }
        }
        if (addend) {
            KILN_UNROLL
            for (int j = 0; j < vectors; j++)
                sums[j] += vload(addend + j * KILN_LANES);
        }
        if (slab->is_last && p->clamp.applies) {
            KILN_UNROLL
            for (int j = 0; j < vectors; j++)
                sums[j] = vclamp(sums[j], p->clamp.low, p->clamp.high);
        }
        KILN_UNROLL
        for (int j = 0; j < vectors; j++)
            vstore(c + j * KILN_LANES, sums[j]);
    }
}

static void multiply_sparse_panels(const kiln_block_product *p, ptrdiff_t first, int panels) {
    const ptrdiff_t depth = p->weights->depth, length = p->a.table ? p->a.piece : depth;
    slab_product slab = {
        .block = p,
        .column = (first - p->panels.begin) * KILN_PANEL,
        .masks = (const slab_mask *)p->room,
        .b = kiln_panel_at(p->weights, first),
        .is_first = true,
    };
    for (ptrdiff_t done = 0; done < depth; slab.b = slab.upcoming, slab.masks += p->rows, slab.is_first = false) {
        const ptrdiff_t count = kiln_least(SLAB, length - slab.start);
        done += count;
        slab.is_last = done == depth;
        slab.upcoming =
            slab.is_last ? kiln_panel_at(p->weights, first + panels) : slab.b + count * sizeof(float[KILN_PANEL]);
        switch (panels) {
        case 4: multiply_slab(4, &slab); break;
        case 5: multiply_slab(5, &slab); break;
        default: multiply_slab(6, &slab); break;
        }
        slab.start += count;
        if (slab.start == length) slab.start = 0, slab.piece++;
    }
    kiln_map_columns(p, slab.column, panels * KILN_PANEL);
}

/* A few rows are looked at first, so that a dense block costs little more than it would have. */
static bool mask_if_sparse(const kiln_block_product *p) {
    ptrdiff_t nonzeros = 0;
    for (int i = 0; i < SAMPLED_ROWS; i++)
        nonzeros += mask_row(p, (2 * i + 1) * p->rows / (2 * SAMPLED_ROWS));
    if (nonzeros >= DENSEST * SAMPLED_ROWS * p->weights->depth) return false;
    nonzeros = 0;
    for (ptrdiff_t row = 0; row < p->rows; row++)
        nonzeros += mask_row(p, row);
    return nonzeros < (DENSEST + 0.05) * p->rows * p->weights->depth;
}

KILN_API void kiln_multiply_sparse(const kiln_block_product *p) {
    const ptrdiff_t end = kiln_least(p->panels.end, p->weights->columns / KILN_PANEL);
    ptrdiff_t panel = p->panels.begin;
    if (DENSEST > 0 && p->rows >= 16 && end - panel >= FEWEST_SPARSE_PANELS && mask_if_sparse(p)) {
        for (ptrdiff_t left; (left = end - panel) >= FEWEST_SPARSE_PANELS;) {
            const int panels = left == 7 ? MOST_SPARSE_PANELS : left / kiln_groups_of(left, MOST_SPARSE_PANELS);
            multiply_sparse_panels(p, panel, panels);
            panel += panels;
        }
    }
    if (panel == p->panels.end) return;
    kiln_block_product rest = *p;
    const ptrdiff_t skipped = (panel - p->panels.begin) * KILN_PANEL;
    rest.panels.begin = panel;
    rest.c.values += skipped;
    rest.first_column += skipped;
    if (rest.addend.values) rest.addend.values += skipped;
    kiln_multiply_block(&rest);
}

#undef DENSEST
