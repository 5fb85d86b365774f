/* The image goes by in tiles, and each tile one vector of channels at a time. Its pixels, padding and all, are first
 * staged as cells that hold a level and the level to its right. So one multiplication takes two taps, and no loop
 * has to mind the image's edges.
 */
#include "integer_lanes.h"

enum {
    PIXELS_AT_ONCE = KILN_SUM_LANES == 1 ? 4 : 8,
    MOST_TILE_PIXELS = KILN_SUM_LANES == 1 ? 48 : 256,
    CHANNELS_IN_A_TASK = 64, /* So that threads seldom write to one cache line. */
};

typedef struct {
    const kiln_integer_layer *layer;
    ptrdiff_t taps_at_once; /* 2, unless the taps of a line are not adjacent. */
    ptrdiff_t pitch;        /* Pixels from one cell to the next: 2 if no pair of taps begins on an odd one. */
    ptrdiff_t steps;        /* Multiplications for each result. */
    ptrdiff_t tile_height, tile_width, tiles_down, tiles_across;
    const uint8_t *x_end;
} depthwise_job;

typedef struct {
    ptrdiff_t image, top, left;  /* The input under its first cell. */
    ptrdiff_t lines, line_cells; /* Of its input. */
    ptrdiff_t pixels;
    /* For each result: its first cell, and its place in y. Both are in bytes. */
    int32_t from[MOST_TILE_PIXELS + PIXELS_AT_ONCE];
    ptrdiff_t to[MOST_TILE_PIXELS];
} depthwise_tile;

typedef struct {
    vsums weights;
    ptrdiff_t offset; /* In bytes, from a result's first cell. */
} depthwise_step;

KILN_INLINE ptrdiff_t span_of(const kiln_axis *axis, ptrdiff_t outputs) {
    return (outputs - 1) * axis->stride + (axis->taps - 1) * axis->dilation + 1;
}

KILN_INLINE ptrdiff_t cells_across(const depthwise_job *job, ptrdiff_t outputs) {
    return (span_of(&job->layer->window->width, outputs) + job->pitch - 1) >> (job->pitch - 1);
}

static void lay_out_tile(const depthwise_job *job, ptrdiff_t index, depthwise_tile *tile) {
    const kiln_window *w = job->layer->window;
    const ptrdiff_t band = index / job->tiles_across, x0 = index % job->tiles_across * job->tile_width;
    const ptrdiff_t y0 = band % job->tiles_down * job->tile_height;
    const ptrdiff_t height = kiln_least(job->tile_height, w->height.out - y0);
    const ptrdiff_t width = kiln_least(job->tile_width, w->width.out - x0);
    tile->image = band / job->tiles_down;
    tile->top = kiln_tap_position(&w->height, y0, 0);
    tile->left = kiln_tap_position(&w->width, x0, 0);
    tile->lines = span_of(&w->height, height);
    tile->line_cells = cells_across(job, width);
    tile->pixels = height * width;
    const ptrdiff_t across = w->width.stride / job->pitch * sizeof(vsums), channels = w->channels;
    for (ptrdiff_t y = 0, at = 0; y < height; y++) {
        const ptrdiff_t from = y * w->height.stride * tile->line_cells * sizeof(vsums);
        const ptrdiff_t to = ((tile->image * w->height.out + y0 + y) * w->width.out + x0) * channels;
        for (ptrdiff_t x = 0; x < width; x++, at++) {
            tile->from[at] = from + x * across;
            tile->to[at] = to + x * channels;
        }
    }
    memset(tile->from + tile->pixels, 0, PIXELS_AT_ONCE * sizeof *tile->from);
}

static void find_steps(const depthwise_job *job, const depthwise_tile *tile, ptrdiff_t channel, depthwise_step *steps) {
    const kiln_window *w = job->layer->window;
    const uint8_t *weights = (const uint8_t *)kiln_integer_weights(job->layer) + channel;
    const uint32_t zero = 0x80 + job->layer->weights_zero;
    const ptrdiff_t channels = w->channels, taps = w->width.taps, at_once = job->taps_at_once;
    const ptrdiff_t across = w->width.dilation * at_once / job->pitch * sizeof(vsums);
    for (ptrdiff_t y = 0; y < w->height.taps; y++, weights += taps * channels) {
        ptrdiff_t offset = y * w->height.dilation * tile->line_cells * sizeof(vsums);
        for (ptrdiff_t x = 0; x < taps; x += at_once, offset += across) {
            vsums pair = ((kiln_spread_bytes(weights + x * channels) ^ 0x80) - zero) & 0xffff;
            if (at_once == 2 && x + 1 < taps)
                pair |= ((kiln_spread_bytes(weights + (x + 1) * channels) ^ 0x80) - zero) << 16;
            *steps++ = (depthwise_step){pair, offset};
        }
    }
}

/* One input line, for one vector of channels. Levels are not yet flipped. */
typedef struct {
    const uint8_t *start, *x_end;
    ptrdiff_t width, channels; /* A line of padding has no width. */
    vsums padding;
} depthwise_line;

KILN_TILE_INLINE vsums level_at(const bool is_last, const depthwise_line *line, ptrdiff_t x) {
    if ((size_t)x >= (size_t)line->width) return line->padding;
    const uint8_t *from = line->start + x * line->channels;
    if (!is_last) return kiln_spread_bytes(from);
    uint8_t last[KILN_SUM_LANES] = {0};
    memcpy(last, from, kiln_least(KILN_SUM_LANES, line->x_end - from));
    return kiln_spread_bytes(last);
}

/* A vector of the last line of all may reach past the end of x. */
KILN_TILE_INLINE void stage_line(const bool is_last, ptrdiff_t pitch, depthwise_line line, ptrdiff_t x, vsums flips,
                                 vsums *cells, ptrdiff_t count) {
    if (pitch == 2) {
        for (ptrdiff_t i = 0; i < count; i++, x += 2)
            cells[i] = (level_at(is_last, &line, x) | level_at(is_last, &line, x + 1) << 16) ^ flips;
        return;
    }
    vsums level = level_at(is_last, &line, x);
    for (ptrdiff_t i = 0; i < count; i++) {
        const vsums next = level_at(is_last, &line, ++x);
        cells[i] = (level | next << 16) ^ flips;
        level = next;
    }
}

static void stage_tile(const depthwise_job *job, const depthwise_tile *tile, ptrdiff_t channel, vsums *cells) {
    const kiln_integer_layer *layer = job->layer;
    const kiln_window *w = layer->window;
    const vsums flips = layer->x_flip * 0x10001u + (vsums){0};
    const ptrdiff_t line_bytes = w->width.in * w->channels, count = tile->line_cells, left = tile->left;
    depthwise_line line = {layer->x, job->x_end, 0, w->channels,
                           (uint32_t)(layer->x_zero ^ layer->x_flip) + (vsums){0}};
    for (ptrdiff_t y = tile->top; y < tile->top + tile->lines; y++, cells += count) {
        line.width = (size_t)y < (size_t)w->height.in ? w->width.in : 0;
        line.start = line.width ? layer->x + (tile->image * w->height.in + y) * line_bytes + channel : layer->x;
        if (KILN_SUM_LANES > 1 && line.x_end - line.start < line_bytes - w->channels + KILN_SUM_LANES)
            stage_line(true, job->pitch, line, left, flips, cells, count);
        else
            stage_line(false, job->pitch, line, left, flips, cells, count);
    }
}

static __attribute__((noinline)) void convolve_tile(const depthwise_job *job, const depthwise_tile *tile,
                                                    ptrdiff_t channel, const depthwise_step *steps, const char *cells) {
    const kiln_integer_layer *layer = job->layer;
    const vsums start = kiln_load_lanes(layer->parameters + 4 * channel);
    const vreals scales = (vreals)kiln_load_lanes(kiln_integer_scales(layer) + 4 * channel);
    const kiln_rounder rounder = kiln_rounder_for(layer->rounding);
    const depthwise_step *end = steps + job->steps;
    const ptrdiff_t count = layer->columns - channel, pixels = tile->pixels;
    uint8_t *y = (uint8_t *)layer->y + channel;
    for (ptrdiff_t first = 0; first < pixels; first += PIXELS_AT_ONCE) {
        vsums sums[PIXELS_AT_ONCE];
        const char *from[PIXELS_AT_ONCE];
        KILN_TILE_UNROLL
        for (int i = 0; i < PIXELS_AT_ONCE; i++) {
            sums[i] = start;
            from[i] = cells + tile->from[first + i];
        }
        for (const depthwise_step *step = steps; step < end; step++) {
            const depthwise_step now = *step;
            KILN_TILE_UNROLL
            for (int i = 0; i < PIXELS_AT_ONCE; i++)
                sums[i] = kiln_add_pair_products(sums[i], now.weights, *(const vsums *)(from[i] + now.offset));
        }
        if (KILN_SUM_LANES > 1 && count >= KILN_SUM_LANES && first + PIXELS_AT_ONCE <= pixels) {
            KILN_TILE_UNROLL
            for (int i = 0; i < PIXELS_AT_ONCE; i++)
                kiln_store_levels(y + tile->to[first + i], kiln_scaled(sums[i], scales), rounder, KILN_SUM_LANES);
        } else {
            KILN_TILE_UNROLL
            for (int i = 0; i < PIXELS_AT_ONCE; i++)
                if (first + i < pixels)
                    kiln_store_levels(y + tile->to[first + i], kiln_scaled(sums[i], scales), rounder, count);
        }
    }
}

static void do_depthwise_tiles(const kiln_thread *thread, const void *untyped, ptrdiff_t begin, ptrdiff_t end) {
    const depthwise_job *job = untyped;
    const ptrdiff_t channels = job->layer->columns, parts = kiln_groups_of(channels, CHANNELS_IN_A_TASK);
    depthwise_step *steps = (depthwise_step *)thread->scratch;
    vsums *cells = (vsums *)(steps + job->steps);
    depthwise_tile tile;
    for (ptrdiff_t index = begin; index < end; index++) {
        const ptrdiff_t first = index % parts * CHANNELS_IN_A_TASK;
        if (index == begin || first == 0) lay_out_tile(job, index / parts, &tile);
        for (ptrdiff_t channel = first; channel < kiln_least(channels, first + CHANNELS_IN_A_TASK);
             channel += KILN_SUM_LANES) {
            find_steps(job, &tile, channel, steps);
            stage_tile(job, &tile, channel, cells);
            convolve_tile(job, &tile, channel, steps, (const char *)cells);
        }
    }
}

/* The largest tiles whose cells fit in the nearest cache, made even, and enough of them for the threads. */
static void choose_tiles(depthwise_job *job, int threads) {
    enum { NEAR_BYTES = 16 << 10, FEWEST_LINES_TO_SHARE = 3 };
    const kiln_window *w = job->layer->window;
    const ptrdiff_t room = job->layer->scratch_bytes - job->steps * sizeof(depthwise_step);
    const ptrdiff_t window = span_of(&w->height, 1) * cells_across(job, 1);
    const ptrdiff_t most_cells = kiln_least(room, kiln_most(NEAR_BYTES, 4 * window * sizeof(vsums))) / sizeof(vsums);
    ptrdiff_t width = kiln_least(w->width.out, MOST_TILE_PIXELS / kiln_least(w->height.out, 8));
    ptrdiff_t height = kiln_least(w->height.out, MOST_TILE_PIXELS / width);
    while (span_of(&w->height, height) * cells_across(job, width) > most_cells) {
        if (width > 2 * height || height == 1)
            width -= 1 + width / 8;
        else
            height -= 1 + height / 8;
    }
    ptrdiff_t down = kiln_groups_of(w->height.out, height);
    if (w->batch < threads && w->height.out >= threads * FEWEST_LINES_TO_SHARE) down = kiln_round_up(down, threads);
    job->tile_height = kiln_groups_of(w->height.out, down);
    job->tile_width = kiln_groups_of(w->width.out, kiln_groups_of(w->width.out, width));
    job->tiles_down = kiln_groups_of(w->height.out, job->tile_height);
    job->tiles_across = kiln_groups_of(w->width.out, job->tile_width);
}

KILN_API void kiln_integer_depthwise(const kiln_thread *thread, const kiln_integer_layer *layer) {
    const kiln_window *w = layer->window;
    depthwise_job job = {.layer = layer, .taps_at_once = w->width.dilation == 1 ? 2 : 1, .x_end = kiln_end_of_x(layer)};
    job.pitch = job.taps_at_once == 2 && w->width.stride % 2 == 0 ? 2 : 1;
    job.steps = w->height.taps * kiln_groups_of(w->width.taps, job.taps_at_once);
    const double cycles = (double)layer->rows * kiln_groups_of(layer->columns, KILN_SUM_LANES) * (job.steps + 4);
    choose_tiles(&job, kiln_threads_for(thread, cycles));
    const ptrdiff_t tiles = w->batch * job.tiles_down * job.tiles_across;
    const ptrdiff_t tasks = tiles * kiln_groups_of(layer->columns, CHANNELS_IN_A_TASK);
    if (KILN_MAX_THREADS == 1) return do_depthwise_tiles(thread, &job, 0, tasks);
    kiln_split(thread, do_depthwise_tiles, &job, tasks, cycles / tasks);
}
