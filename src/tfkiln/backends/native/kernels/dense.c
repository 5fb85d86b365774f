#include "dense.h"

/* The lines of a patch, one for each of the window's rows, are `step` apart in the image. */
typedef struct {
    const float *first; /* At the left edge of the image. */
    ptrdiff_t step, count;
} patch_lines;

/* Copies the lines of one patch, a tap at a time. */
static void copy_taps(const kiln_window *w, ptrdiff_t channels, patch_lines lines, ptrdiff_t out, float *to) {
    const kiln_range taps = kiln_taps_inside(&w->width, out);
    const ptrdiff_t line_size = w->width.taps * channels;
    if (taps.end - taps.begin < w->width.taps) memset(to, 0, lines.count * line_size * sizeof(float));
    for (ptrdiff_t i = 0; i < lines.count; i++, to += line_size) {
        for (ptrdiff_t tap = taps.begin; tap < taps.end; tap++) {
            const float *pixel = lines.first + i * lines.step + kiln_tap_position(&w->width, out, tap) * w->channels;
            kiln_copy(to + tap * channels, pixel, channels);
        }
    }
}

/* Copies lines that are consecutive in the image, `left` floats into rows of `row_size`. Whole vectors are moved, which
 * matters for an image of few channels: what they take from beside a row is masked, and what they write past a line's
 * end is overwritten, because each line's last vector goes first. */
KILN_INLINE void copy_lines(patch_lines lines, ptrdiff_t left, ptrdiff_t row_size, ptrdiff_t line_size, float *to) {
    for (ptrdiff_t at = (line_size - 1) / KILN_LANES * KILN_LANES; at >= 0; at -= KILN_LANES) {
        const vint position = vlane_numbers() + (int32_t)(left + at);
        const vint inside = (position >= 0) & (position < (int32_t)row_size);
        for (ptrdiff_t i = 0; i < lines.count; i++)
            vstore(to + i * line_size + at, (vfloat)((vint)vload(lines.first + (i * lines.step + left + at)) & inside));
    }
    vstore(to + lines.count * line_size, vsplat(0)); /* Padding may follow. */
}

static void gather_patches(const kiln_dense_layer *layer, ptrdiff_t group, kiln_range rows, float *to) {
    const kiln_window *w = layer->window;
    const ptrdiff_t channels = w->channels / layer->groups, line_size = w->width.taps * channels;
    const ptrdiff_t row_size = w->width.in * w->channels, x_size = w->batch * w->depth.in * w->height.in * row_size;
    const ptrdiff_t plane_size = w->height.taps * line_size;
    const bool consecutive = w->width.dilation == 1 && layer->groups == 1 && w->depth.taps == 1;
    const bool by_lines = consecutive && channels < 32 && row_size < INT32_MAX / 2;
    for (ptrdiff_t row = rows.begin; row < rows.end;) {
        const kiln_pixel first = kiln_output_pixel(w, row);
        const kiln_range zs = kiln_taps_inside(&w->depth, first.z), ys = kiln_taps_inside(&w->height, first.y);
        const bool at_edge = (zs.end - zs.begin) * (ys.end - ys.begin) < w->depth.taps * w->height.taps;
        const ptrdiff_t count = kiln_least(rows.end - row, w->width.out - first.x);
        if (at_edge) memset(to, 0, count * layer->weights.depth * sizeof(float));
        for (ptrdiff_t z = zs.begin; z < zs.end && ys.begin < ys.end; z++) {
            const ptrdiff_t start = kiln_input_row(w, first, z, ys.begin) * w->channels + group * channels;
            const patch_lines lines = {layer->x + start, w->height.dilation * row_size, ys.end - ys.begin};
            float *plane = to + z * plane_size + ys.begin * line_size;
            for (ptrdiff_t out = first.x; out < first.x + count; out++, plane += layer->weights.depth) {
                const ptrdiff_t left = kiln_tap_position(&w->width, out, 0) * channels;
                const ptrdiff_t reach = start + (lines.count - 1) * lines.step + left + line_size + KILN_LANES;
                if (by_lines && start + left >= 0 && reach <= x_size) {
                    copy_lines(lines, left, row_size, line_size, plane);
                } else {
                    copy_taps(w, channels, lines, out, plane);
                }
            }
        }
        row += count;
        to += count * layer->weights.depth;
    }
}

static void gate_rows(const kiln_dense_layer *layer, kiln_range rows, float *gated) {
    const ptrdiff_t depth = layer->weights.depth;
    for (ptrdiff_t row = rows.begin; row < rows.end; row++, gated += depth) {
        const float *x = layer->x + row * depth, *gate = layer->gate + row / layer->rows_per_gate * depth;
        ptrdiff_t k = 0;
        for (; k + KILN_LANES <= depth; k += KILN_LANES)
            vstore(gated + k, vload(x + k) * vload(gate + k));
        for (; k < depth; k++)
            gated[k] = x[k] * gate[k];
    }
}

KILN_API const float *kiln_dense_rows(const kiln_dense_layer *layer, ptrdiff_t group, kiln_range rows, float *room) {
    if (layer->window)
        gather_patches(layer, group, rows, room);
    else if (layer->gate)
        gate_rows(layer, rows, room);
    else
        return layer->x + rows.begin * layer->weights.depth;
    return room;
}

typedef struct {
    const kiln_dense_layer *layer;
    kiln_grid grid;
    kiln_dense_step *step;
} dense_job;

static void do_dense_block(const kiln_thread *thread, const void *job, ptrdiff_t index) {
    const kiln_dense_layer *layer = ((const dense_job *)job)->layer;
    const kiln_grid grid = ((const dense_job *)job)->grid;
    const ptrdiff_t band = index / grid.column_parts, group = band / grid.row_parts;
    const ptrdiff_t panel_count = kiln_panel_count(&layer->weights);
    const kiln_range rows = kiln_share(layer->rows, grid.row_parts, band % grid.row_parts);
    const ptrdiff_t unit = kiln_streams_for(layer->rows);
    const kiln_range units =
        kiln_share(kiln_groups_of(panel_count, unit), grid.column_parts, index % grid.column_parts);
    const kiln_range panels = {units.begin * unit, kiln_least(units.end * unit, panel_count)};

    kiln_weights weights = layer->weights;
    weights.panels = kiln_panel_at(&weights, group * panel_count);
    if (weights.bias) weights.bias += group * panel_count * KILN_PANEL;
    const ptrdiff_t y_row = layer->groups * weights.columns;
    const ptrdiff_t place = rows.begin * y_row + group * weights.columns + panels.begin * KILN_PANEL;
    kiln_block_product product = {
        .weights = &weights,
        .panels = panels,
        .rows = rows.end - rows.begin,
        .a_row = weights.depth,
        .addend = layer->addend ? layer->addend + place : NULL,
        .c = layer->y + place,
        .c_row = y_row,
        .upcoming = panels.end < panel_count ? NULL : weights.panels,
    };
    ((const dense_job *)job)->step(layer, group, rows, &product, thread->scratch);
}

KILN_API void kiln_dense_with(const kiln_thread *thread, const kiln_dense_layer *layer, kiln_dense_step *step,
                              bool prepares) {
    if (layer->rows == 0) return;
    const ptrdiff_t panels = kiln_panel_count(&layer->weights);
    /* A row of a panel takes about a cycle to multiply, and two to fetch. */
    const double cycles = (double)(layer->rows + 1) * layer->weights.depth * panels * layer->groups;
    const int threads = kiln_threads_for(thread, cycles);
    const bool weights_stay_cached = panels * layer->weights.panel_bytes <= 320 << 10;
    const ptrdiff_t least_share = weights_stay_cached ? KILN_TILE_ROWS : 48;
    kiln_grid grid = kiln_plan_grid(layer->rows, layer->block_rows, least_share, panels, threads);
    /* Where no task has rows to prepare, long ones are cut finer, so that a slow thread holds up less. */
    if (threads > 1 && !prepares) {
        const ptrdiff_t tasks = grid.row_parts * grid.column_parts;
        const ptrdiff_t least_panels = layer->rows > KILN_STREAMED_ROWS ? 2 * KILN_TILE_PANELS : 8 * KILN_MOST_STREAMS;
        const ptrdiff_t finer = kiln_least(cycles / (4e4 * tasks), 12 * threads / tasks);
        grid.column_parts *= kiln_most(1, kiln_least(finer, panels / (least_panels * grid.column_parts)));
    }
    const kiln_thread workers = {threads > 1 ? thread->pool : NULL, thread->scratch};
    kiln_run(&workers, do_dense_block, &(dense_job){layer, grid, step},
             grid.row_parts * grid.column_parts * layer->groups);
}

static void multiply_float_block(const kiln_dense_layer *layer, ptrdiff_t group, kiln_range rows,
                                 kiln_block_product *product, float *scratch) {
    const bool narrow = layer->weights.format != KILN_FLOAT32;
    product->unpacked = scratch;
    product->a = kiln_dense_rows(layer, group, rows, scratch + (narrow ? KILN_WIDEST_TILE * layer->weights.depth : 0));
    kiln_multiply_block(product);
}

KILN_API void kiln_dense(const kiln_thread *thread, const kiln_dense_layer *layer) {
    kiln_dense_with(thread, layer, multiply_float_block, layer->window || layer->gate);
}
