#include "separable.h"

#include "tiles.h"

/* The latest rows of one panel of the depthwise input, with zeros for padding on both sides. */
typedef struct {
    float *values;
    ptrdiff_t rows, row_size;
} row_ring;

/* Rings lie one after another. */
static row_ring later_ring(row_ring ring, ptrdiff_t count) {
    ring.values += count * ring.rows * ring.row_size;
    return ring;
}

static float *ring_row(row_ring ring, ptrdiff_t row) { return ring.values + row % ring.rows * ring.row_size; }

/* Some rows of output in one panel. */
typedef struct {
    row_ring ring;
    const kiln_axis *height, *width;
    kiln_range rows;
    const float *weights, *bias;
    const kiln_activation *activation;
    float *y;
    ptrdiff_t y_pixel;
} depthwise_rows;

/* Adds one tap's products to `count` pixels, whose inputs are `stride` pixels apart. */
KILN_INLINE void add_tap(const int count, kiln_tile sums, const float *in, ptrdiff_t stride, const float *weights) {
    KILN_UNROLL
    for (int i = 0; i < count; i++) {
        KILN_UNROLL
        for (int j = 0, lane = 0; j < KILN_PANEL_VECTORS; j++, lane += KILN_LANES)
            sums[i][j] = vaccumulate(sums[i][j], vload(weights + lane), vload(in + i * stride * KILN_PANEL + lane));
    }
}

/* Adds a row of taps. The usual strides are constants in loops of their own, which spares each load an index. */
KILN_INLINE void add_taps(const int count, kiln_tile sums, const float *in, const kiln_axis *width,
                          const float *weights) {
    const ptrdiff_t step = width->dilation * KILN_PANEL;
    const float *end = weights + width->taps * KILN_PANEL;
    if (width->stride == 1)
        for (; weights < end; in += step, weights += KILN_PANEL)
            add_tap(count, sums, in, 1, weights);
    else if (width->stride == 2)
        for (; weights < end; in += step, weights += KILN_PANEL)
            add_tap(count, sums, in, 2, weights);
    else
        for (; weights < end; in += step, weights += KILN_PANEL)
            add_tap(count, sums, in, width->stride, weights);
}

/* Works `count` pixels at a time, in registers. A row's last tile overlaps the one before if it must. */
KILN_INLINE void convolve_tiles(const int count, const depthwise_rows *r) {
    const kiln_axis width = *r->width;
    const ptrdiff_t ring_size = r->ring.rows * r->ring.row_size, row_step = r->height->dilation * r->ring.row_size;
    float *y = r->y;
    for (ptrdiff_t row = r->rows.begin; row < r->rows.end; row++, y += width.out * r->y_pixel) {
        const kiln_range taps = kiln_taps_inside(r->height, row);
        const ptrdiff_t top = kiln_tap_position(r->height, row, taps.begin) % r->ring.rows * r->ring.row_size;
        for (ptrdiff_t next = 0; next < width.out; next += count) {
            const ptrdiff_t x = kiln_least(next, width.out - count);
            const float *column = r->ring.values + x * width.stride * KILN_PANEL;
            kiln_tile sums;
            kiln_start_tile(count, KILN_PANEL_VECTORS, sums, r->bias);
            if (r->y_pixel > KILN_PANEL) kiln_prefetch_tile(count, y + x * r->y_pixel, r->y_pixel);
            for (ptrdiff_t tap = taps.begin, at = top; tap < taps.end; tap++) {
                add_taps(count, sums, column + at, &width, r->weights + tap * width.taps * KILN_PANEL);
                at += at + row_step < ring_size ? row_step : row_step - ring_size;
            }
            kiln_finish_tile(count, KILN_PANEL_VECTORS, sums, NULL, r->activation, y + x * r->y_pixel, r->y_pixel, 0);
        }
    }
}

/* With no factor to broadcast, there is a register for one more row than a product's tile has. */
enum { LONG_RUN = KILN_TILE_ROWS > 3 ? 7 : 3, MIDDLE_RUN = KILN_TILE_ROWS > 3 ? 5 : 2, SHORT_RUN = MIDDLE_RUN - 1 };

/* Some rows of the output in one panel, written to `y` with pixels `y_pixel` apart. */
static void convolve_rows(const kiln_separable_block *block, ptrdiff_t panel, row_ring ring, kiln_range rows, float *y,
                          ptrdiff_t y_pixel) {
    const ptrdiff_t across = block->window->width.out;
    const depthwise_rows r = {
        .ring = ring,
        .height = &block->window->height,
        .width = &block->window->width,
        .rows = rows,
        .weights = kiln_panel_at(&block->weights, panel),
        .bias = block->weights.bias + panel * KILN_PANEL,
        .activation = &block->weights.activation,
        .y = y,
        .y_pixel = y_pixel,
    };
    if (across >= LONG_RUN && kiln_round_up(across, LONG_RUN) <= across + across / 4)
        convolve_tiles(LONG_RUN, &r);
    else if (across >= MIDDLE_RUN && kiln_round_up(across, MIDDLE_RUN) <= kiln_round_up(across, SHORT_RUN))
        convolve_tiles(MIDDLE_RUN, &r);
    else if (across >= SHORT_RUN)
        convolve_tiles(SHORT_RUN, &r);
    else
        convolve_tiles(1, &r);
    if (r.activation->function > KILN_CLAMP)
        kiln_activate_panel(r.activation, y, (rows.end - rows.begin) * across, y_pixel);
}

/* Copies one panel of some rows of pixels, which are `pixel_size` apart, into the ring. */
static void copy_to_ring(const kiln_axis *width, row_ring ring, kiln_range rows, const float *from,
                         ptrdiff_t pixel_size, ptrdiff_t channels) {
    for (ptrdiff_t row = rows.begin; row < rows.end; row++) {
        float *to = ring_row(ring, row) + width->before * KILN_PANEL;
        for (ptrdiff_t left = width->in; left > 0; left--, to += KILN_PANEL, from += pixel_size)
            kiln_fill_panel_row(to, from, channels, 1);
    }
}

/* Computes some rows of the expansion into a ring for each of one tile's panels. Rows too short to fill tiles by
 * themselves are computed several at a time, and copied. */
static void expand_to_rings(const kiln_weights *weights, kiln_range panels, const kiln_axis *width, row_ring ring,
                            kiln_range rows, const float *source) {
    enum { SHORT_ROW = 24, BUFFER_PIXELS = 128 };
    _Alignas(KILN_CACHE_LINE) float buffers[KILN_TILE_PANELS][BUFFER_PIXELS * KILN_PANEL];
    const ptrdiff_t across = panels.end - panels.begin;
    const bool buffered = width->in < SHORT_ROW;
    const ptrdiff_t count = rows.end - rows.begin,
                    passes = kiln_groups_of(count, buffered ? BUFFER_PIXELS / width->in : 1);
    kiln_panel_product product = {
        .depth = weights->depth,
        .columns = across * KILN_PANEL,
        .a = source,
        .a_row = weights->depth,
        .a_step = 1,
        .b = kiln_panel_at(weights, panels.begin),
        .b_panel = weights->depth * KILN_PANEL,
        .bias = weights->bias ? weights->bias + panels.begin * KILN_PANEL : NULL,
        .c_row = KILN_PANEL,
        .c_panel = buffered ? BUFFER_PIXELS * KILN_PANEL : ring.rows * ring.row_size,
        .activation = weights->activation,
        .upcoming = kiln_panel_at(weights, panels.end),
        .upcoming_bytes = across * weights->panel_bytes,
    };
    for (ptrdiff_t pass = 0, row = rows.begin; pass < passes; pass++) {
        const kiln_range some = {row, buffered ? rows.begin + kiln_share(count, passes, pass).end : row + 1};
        product.rows = (some.end - some.begin) * width->in;
        product.c = buffered ? buffers[0] : ring_row(ring, row) + width->before * KILN_PANEL;
        kiln_multiply_panel(&product);
        for (ptrdiff_t i = 0; buffered && i < across; i++)
            copy_to_ring(width, later_ring(ring, i), some, buffers[i], KILN_PANEL, KILN_PANEL);
        product.a += product.rows * product.a_row;
        product.upcoming_bytes = 0;
        row = some.end;
    }
}

/* A task's share of the work and of the scratch. */
typedef struct {
    const kiln_separable_block *block;
    ptrdiff_t image;
    kiln_range panels;
    row_ring ring;
    ptrdiff_t rings; /* One for each panel. They take turns in fewer if no rows need be kept. */
    float *convolved, *patches;
} separable_task;

static void lay_out_scratch(separable_task *task, float *scratch) {
    const kiln_separable_block *block = task->block;
    const kiln_axis *height = &block->window->height, *width = &block->window->width;
    const ptrdiff_t right_edge = width->before + width->in;
    const ptrdiff_t padded =
        kiln_most(right_edge, (width->out - 1) * width->stride + (width->taps - 1) * width->dilation + 1);
    const ptrdiff_t rows = (block->step_rows - 1) * height->stride + (height->taps - 1) * height->dilation + 1;
    const ptrdiff_t panels = task->panels.end - task->panels.begin;
    task->rings = block->step_rows < height->out ? panels : kiln_least(panels, block->expand ? KILN_TILE_PANELS : 1);
    const ptrdiff_t kept_panels = block->project ? kiln_panel_count(&block->weights) : 1;
    task->ring = (row_ring){scratch, rows, padded * KILN_PANEL};
    task->convolved = later_ring(task->ring, task->rings).values;
    task->patches = task->convolved + block->step_rows * width->out * kept_panels * KILN_PANEL;
    for (float *row = scratch; row < task->convolved; row += task->ring.row_size) {
        memset(row, 0, width->before * sizeof(float[KILN_PANEL]));
        memset(row + right_edge * KILN_PANEL, 0, (padded - right_edge) * sizeof(float[KILN_PANEL]));
    }
}

static void project_pixels(const kiln_dense_layer *project, const float *convolved, ptrdiff_t first, ptrdiff_t count) {
    const ptrdiff_t columns = project->weights.columns;
    kiln_multiply_block(&(kiln_block_product){
        .weights = &project->weights,
        .panels = {0, kiln_panel_count(&project->weights)},
        .rows = count,
        .a = convolved,
        .a_row = kiln_round_up(project->weights.depth, KILN_PANEL),
        .addend = project->addend ? project->addend + first * columns : NULL,
        .c = project->y + first * columns,
        .c_row = columns,
    });
}

/* Computes the output rows `out`, for which the input rows `in` are yet to be made. */
static void take_step(const separable_task *task, kiln_range in, kiln_range out) {
    const kiln_separable_block *block = task->block;
    const kiln_window *w = block->window;
    const ptrdiff_t top = task->image * w->height.in;
    const kiln_range pixels = {(top + in.begin) * w->width.in, (top + in.end) * w->width.in};
    const float *source = block->expand ? kiln_dense_rows(block->expand, 0, pixels, task->patches)
                                        : block->x + pixels.begin * w->channels;
    const ptrdiff_t first = (task->image * w->height.out + out.begin) * w->width.out;
    const ptrdiff_t count = (out.end - out.begin) * w->width.out;

    for (ptrdiff_t panel = task->panels.begin; panel < task->panels.end; panel++) {
        const ptrdiff_t column = panel * KILN_PANEL, columns = kiln_columns_in(w->channels, panel);
        const row_ring ring = later_ring(task->ring, (panel - task->panels.begin) % task->rings);
        const kiln_range tile = {panel, kiln_least(panel + KILN_TILE_PANELS, task->panels.end)};
        if (!block->expand)
            copy_to_ring(&w->width, ring, in, source + column, w->channels, columns);
        else if ((panel - task->panels.begin) % KILN_TILE_PANELS == 0)
            expand_to_rings(&block->expand->weights, tile, &w->width, ring, in, source);
        if (block->project) {
            convolve_rows(block, panel, ring, out, task->convolved + column, kiln_round_up(w->channels, KILN_PANEL));
        } else if (columns == KILN_PANEL) {
            convolve_rows(block, panel, ring, out, block->y + first * w->channels + column, w->channels);
        } else {
            convolve_rows(block, panel, ring, out, task->convolved, KILN_PANEL);
            for (ptrdiff_t i = 0; i < count; i++)
                kiln_copy(block->y + (first + i) * w->channels + column, task->convolved + i * KILN_PANEL, columns);
        }
    }
    if (block->project) project_pixels(block->project, task->convolved, first, count);
}

typedef struct {
    const kiln_separable_block *block;
    kiln_grid grid; /* Of each image. */
} separable_job;

static void do_separable_band(const kiln_thread *thread, const void *untyped, ptrdiff_t index) {
    const separable_job *job = untyped;
    const kiln_separable_block *block = job->block;
    const kiln_axis *height = &block->window->height;
    const ptrdiff_t band = index / job->grid.column_parts;
    const kiln_range rows = kiln_share(height->out, job->grid.row_parts, band % job->grid.row_parts);
    separable_task task = {
        .block = block,
        .image = band / job->grid.row_parts,
        .panels = kiln_share(kiln_panel_count(&block->weights), job->grid.column_parts, index % job->grid.column_parts),
    };
    lay_out_scratch(&task, thread->scratch);
    for (ptrdiff_t row = rows.begin, made = 0; row < rows.end; row += block->step_rows) {
        const kiln_range out = {row, kiln_least(row + block->step_rows, rows.end)};
        const ptrdiff_t needed =
            kiln_most(made, kiln_least(height->in, kiln_tap_position(height, out.end - 1, height->taps - 1) + 1));
        take_step(&task, (kiln_range){kiln_least(needed, kiln_most(made, kiln_tap_position(height, row, 0))), needed},
                  out);
        made = needed;
    }
}

KILN_API void kiln_separable(const kiln_thread *thread, const kiln_separable_block *block) {
    const kiln_window *w = block->window;
    if (kiln_output_pixels(w) == 0) return;
    const ptrdiff_t panels = kiln_panel_count(&block->weights);
    const ptrdiff_t depth = block->weights.depth + (block->expand ? block->expand->weights.depth : 0) +
                            (block->project ? block->project->weights.columns : 0);
    const int threads = kiln_threads_for(thread, (double)kiln_output_pixels(w) * panels * depth);
    /* Neighbouring bands both make the input rows between them, so short images are shared out by channel. */
    const ptrdiff_t parts = w->batch % threads == 0 || w->batch >= 4 * threads ? 1 : threads;
    const bool by_channel = !block->project && w->height.out < 8 * parts && panels >= parts;
    const kiln_grid grid = by_channel ? (kiln_grid){1, parts} : (kiln_grid){kiln_least(parts, w->height.out), 1};
    const kiln_thread workers = {threads > 1 ? thread->pool : NULL, thread->scratch};
    kiln_run(&workers, do_separable_band, &(separable_job){block, grid}, w->batch * grid.row_parts * grid.column_parts);
}
