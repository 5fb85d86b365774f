#include "weights.h"

#include "widen.h"

KILN_INLINE bool has_scales(kiln_format format) { return format == KILN_INT8 || format == KILN_INT4; }

/* Rows are read in the least groups that fill whole bytes. */
KILN_INLINE int rows_per_group(kiln_format format) { return format == KILN_INT4 ? 2 : 1; }
KILN_INLINE int bytes_per_group(kiln_format format) {
    return format == KILN_FLOAT32 ? 64 : has_scales(format) ? 16 : 32;
}

/* One vector of a row of a group, before its scale. */
KILN_INLINE vfloat load_weights(kiln_format format, const char *group, int row, int vector) {
    const int column = vector * KILN_LANES;
    switch (format) {
    case KILN_FLOAT32: return vload((const float *)group + column);
    case KILN_FLOAT16: return vload_float16(group + 2 * column);
    case KILN_BFLOAT16: return vload_bfloat16(group + 2 * column);
    case KILN_INT8: return __builtin_convertvector(vload_int8(group + column), vfloat);
    default: {
        const vint pair = vload_int8(group + column);
        return __builtin_convertvector(row ? pair >> 4 : (vint)((vbits)pair << 28) >> 28, vfloat);
    }
    }
}

KILN_INLINE void unpack_panel(kiln_format format, const kiln_weights *w, const char *from, float *to) {
    for (ptrdiff_t done = 0; done < w->depth; done += w->block) {
        const float *scales = (const float *)from;
        if (has_scales(format)) from += sizeof(float[KILN_PANEL]);
        for (ptrdiff_t k = w->block; k > 0; k -= rows_per_group(format), from += bytes_per_group(format)) {
            KILN_UNROLL
            for (int i = 0; i < rows_per_group(format) * KILN_PANEL_VECTORS; i++, to += KILN_LANES) {
                const int j = i % KILN_PANEL_VECTORS;
                const vfloat values = load_weights(format, from, i / KILN_PANEL_VECTORS, j);
                vstore(to, has_scales(format) ? values * vload(scales + j * KILN_LANES) : values);
            }
        }
    }
}

/* The panels that are read side by side, and the products of each row with them. */
typedef struct {
    _Alignas(KILN_CACHE_LINE) float totals[KILN_STREAMED_ROWS * KILN_MOST_STREAMS * KILN_PANEL]; /* [row][stream][16] */
    const char *panels[KILN_MOST_STREAMS];
} panel_streams;

/* Adds to `sums`, which are laid out like the totals, the products with one group of rows of each panel. */
KILN_INLINE void add_group(kiln_format format, const int rows, vfloat sums[], const char *const panels[],
                           ptrdiff_t offset, const float *a, ptrdiff_t a_row) {
    const int vectors = kiln_streams_for(rows) * KILN_PANEL_VECTORS;
    KILN_UNROLL
    for (int k = 0; k < rows_per_group(format); k++) {
        KILN_UNROLL
        for (int i = 0; i < vectors; i++) {
            vfloat weights = load_weights(format, panels[i / KILN_PANEL_VECTORS] + offset, k, i % KILN_PANEL_VECTORS);
            if (rows > 1) weights = vin_register(weights);
            KILN_UNROLL
            for (int row = 0; row < rows; row++)
                sums[row * vectors + i] = vaccumulate(sums[row * vectors + i], vsplat(a[row * a_row + k]), weights);
        }
    }
}

/* Adds the products to the totals. Several streams keep more memory reads in flight than one. */
KILN_INLINE void stream_panels(kiln_format format, const int rows, const kiln_block_product *p, panel_streams *s) {
    const int streams = kiln_streams_for(rows), vectors = streams * KILN_PANEL_VECTORS;
    const int groups_at_once = rows == 1 ? KILN_CACHE_LINE / bytes_per_group(format) : 1;
    const ptrdiff_t a_row = p->a.row;
    const char *const panels[] = {s->panels[0], s->panels[1], s->panels[2], s->panels[3]};
    ptrdiff_t offset = 0;
    for (const float *a = p->a.values, *end = a + p->weights->depth; a < end;) {
        vfloat sums[KILN_STREAMED_ROWS * KILN_MOST_STREAMS * KILN_PANEL_VECTORS];
        KILN_UNROLL
        for (int i = 0; i < rows * vectors; i++)
            sums[i] = vsplat(0);
        const ptrdiff_t scales = offset;
        if (has_scales(format)) offset += sizeof(float[KILN_PANEL]);
        const float *const block_end = a + p->weights->block;
        while (block_end - a >= groups_at_once * rows_per_group(format)) {
            /* With more than a few instructions a line, the core would not look far enough ahead. */
            KILN_UNROLL
            for (int i = 0; i < streams; i++)
                if (format != KILN_FLOAT32 || rows > 1) __builtin_prefetch(panels[i] + offset + 12 * KILN_CACHE_LINE);
            KILN_UNROLL
            for (int i = 0; i < 4; i++) /* GCC would pass the pragma on to the loop around one that runs once. */
                if (i < groups_at_once)
                    add_group(format, rows, sums, panels, offset + i * bytes_per_group(format),
                              a + i * rows_per_group(format), a_row);
            a += groups_at_once * rows_per_group(format);
            offset += groups_at_once * bytes_per_group(format);
        }
        for (; groups_at_once > 1 && a < block_end; a += rows_per_group(format), offset += bytes_per_group(format))
            add_group(format, rows, sums, panels, offset, a, a_row);
        KILN_UNROLL
        for (int i = 0; i < rows * vectors; i++) {
            const float *scale = (const float *)(panels[i % vectors / KILN_PANEL_VECTORS] + scales);
            if (has_scales(format)) sums[i] *= vload(scale + i % KILN_PANEL_VECTORS * KILN_LANES);
            vstore(s->totals + i * KILN_LANES, vload(s->totals + i * KILN_LANES) + sums[i]);
        }
    }
}

/* Calls an inline function with the format as a constant, which gives each format a loop of its own. */
#define WITH_FORMAT(format, function, ...)                                                                             \
    if (KILN_USES(KILN_FLOAT16) && format == KILN_FLOAT16)                                                             \
        function(KILN_FLOAT16, __VA_ARGS__);                                                                           \
    else if (KILN_USES(KILN_BFLOAT16) && format == KILN_BFLOAT16)                                                      \
        function(KILN_BFLOAT16, __VA_ARGS__);                                                                          \
    else if (KILN_USES(KILN_INT8) && format == KILN_INT8)                                                              \
        function(KILN_INT8, __VA_ARGS__);                                                                              \
    else if (KILN_USES(KILN_INT4) && format == KILN_INT4)                                                              \
        function(KILN_INT4, __VA_ARGS__);                                                                              \
    else                                                                                                               \
        function(KILN_FLOAT32, __VA_ARGS__);

/* The product in a few panels that are `spacing` apart. */
KILN_INLINE void multiply_few_rows(const int rows, const kiln_block_product *p, ptrdiff_t first, ptrdiff_t spacing) {
    const kiln_weights *w = p->weights;
    const int streams = kiln_streams_for(rows);
    panel_streams s;
    ptrdiff_t places[KILN_STREAMED_ROWS * KILN_MOST_STREAMS], columns[KILN_STREAMED_ROWS * KILN_MOST_STREAMS];
    memset(s.panels, 0, sizeof s.panels);
    for (int row = 0, i = 0; row < rows; row++) {
        for (int stream = 0; stream < streams; stream++, i++) {
            /* A stream with no panel left repeats the first, whose lines are in the cache by then, and keeps nothing.
             */
            const bool spare = first + stream * spacing >= p->panels.end;
            const ptrdiff_t panel = spare ? first : first + stream * spacing;
            s.panels[stream] = kiln_panel_at(w, panel);
            places[i] = (panel - p->panels.begin) * KILN_PANEL;
            columns[i] = spare ? 0 : kiln_columns_in(w->columns, panel);
            for (int lane = 0; lane < KILN_PANEL; lane += KILN_LANES)
                vstore(s.totals + i * KILN_PANEL + lane,
                       w->bias ? vload(w->bias + panel * KILN_PANEL + lane) : vsplat(0));
            if (p->addend.values) __builtin_prefetch(p->addend.values + row * p->addend.row + places[i]);
            __builtin_prefetch(p->c.values + row * p->c.row + places[i], 1);
        }
    }
    WITH_FORMAT(w->format, stream_panels, rows, p, &s)
    for (int i = 0; i < rows * streams; i++) {
        for (int lane = 0, row = i / streams; lane < columns[i]; lane += KILN_LANES) {
            const ptrdiff_t column = places[i] + lane, count = columns[i] - lane;
            vfloat sum = vload(s.totals + i * KILN_PANEL + lane);
            if (p->addend.values) sum += vload_first(p->addend.values + row * p->addend.row + column, count, 0);
            if (p->clamp.applies) sum = vclamp(sum, p->clamp.low, p->clamp.high);
            vstore_first(p->c.values + row * p->c.row + column, sum, count);
        }
    }
}

/* Each stream has a run of panels to itself, so that it reads on without a jump. */
KILN_INLINE void stream_block(const int rows, const kiln_block_product *p) {
    const ptrdiff_t spacing = kiln_groups_of(p->panels.end - p->panels.begin, kiln_streams_for(rows));
    for (ptrdiff_t first = p->panels.begin; first < p->panels.begin + spacing; first++)
        multiply_few_rows(rows, p, first, spacing);
    kiln_map_columns(p, 0, kiln_block_columns(p));
}

KILN_API void kiln_multiply_block(const kiln_block_product *p) {
    const kiln_weights *w = p->weights;
    switch (p->a.table || p->a.step != 1 ? 0 : p->rows) {
    case 1: stream_block(1, p); return;
    case 2: stream_block(2, p); return;
    case KILN_STREAMED_ROWS: stream_block(KILN_STREAMED_ROWS, p); return;
    }
    /* The map follows a few tiles behind, while its input is still near. */
    enum { MAPPED_COLUMNS = 64 };
    const ptrdiff_t columns = kiln_block_columns(p);
    const ptrdiff_t widest = KILN_WIDE_TILE_ROWS && p->rows >= 6 ? KILN_TILE_COLUMNS * 3 / 2 : KILN_TILE_COLUMNS;
    for (ptrdiff_t column = 0, mapped = 0; column < columns;) {
        const ptrdiff_t count = columns - column <= widest ? columns - column : KILN_TILE_COLUMNS;
        kiln_panel_product product = kiln_product_in_columns(p, column, count);
        if (w->format != KILN_FLOAT32) {
            const char *packed = (const char *)product.b;
            product.b = p->room;
            product.b_panel = w->depth * KILN_PANEL;
            for (int i = 0; i * KILN_PANEL < count; i++)
                WITH_FORMAT(w->format, unpack_panel, w, packed + i * w->panel_bytes, p->room + i * product.b_panel)
        }
        kiln_multiply_panel(&product);
        column += count;
        if (column == columns || (column - mapped >= MAPPED_COLUMNS && columns - column > KILN_TILE_COLUMNS)) {
            kiln_map_columns(p, mapped, column - mapped);
            mapped = column;
        }
    }
}

#undef WITH_FORMAT
