/* A block of rows is gathered into scratch, and then multiplied by one strip of columns after another.
 *
 * Where the processor multiplies bytes, a step takes four terms of each sum. Elsewhere, and for weights with a zero
 * point, rows and strips are widened to 16 bits and a step takes two. x86 could add products of bytes in 16 bits
 * instead, but that saturates.
 */
#include "integer_lanes.h"

enum {
    INTEGER_PANEL = 16,
    STRIP_VECTORS = 2,
    STRIP_COLUMNS = STRIP_VECTORS * KILN_SUM_LANES,
    COPIED_AT_ONCE = KILN_SUM_LANES == 1 ? 1 : 16,
#if KILN_SUM_LANES == 1
    TALLEST_TILE = 2,
#elif KILN_AVX512 || KILN_NEON
    TALLEST_TILE = 12,
#else
    TALLEST_TILE = 6,
#endif
#if KILN_MULTIPLIES_BYTES && KILN_NEON
    BYTE_SIGN = 0x80, /* What turns an unsigned level into the byte that the instruction takes. */
#else
    BYTE_SIGN = 0,
#endif
};

typedef struct {
    const kiln_integer_layer *layer;
    bool is_wide;
    ptrdiff_t quads, row_bytes; /* Of a row in scratch. */
    ptrdiff_t row_parts, column_parts;
    const uint8_t *x_end;
} integer_job;

KILN_TILE_INLINE bool takes_halves(const integer_job *job) {
#if KILN_MULTIPLIES_BYTES
    return job->is_wide;
#else
    return (void)job, true;
#endif
}

/* Gathering rows. Each copy may write up to COPIED_AT_ONCE - 1 levels too many, so they go in order along a row. */

typedef uint8_t some_bytes __attribute__((vector_size(COPIED_AT_ONCE)));
typedef uint16_t some_halves __attribute__((vector_size(2 * COPIED_AT_ONCE)));

KILN_TILE_INLINE void put_levels(const bool wide, char *to, some_bytes levels) {
    if (wide) {
        some_halves halves;
#if KILN_WIDE_X86
        __asm__("vpmovzxbw %1, %0" : "=x"(halves) : "x"(levels));
#else
        halves = __builtin_convertvector(levels, some_halves);
#endif
        memcpy(to, &halves, sizeof halves);
    } else {
        levels ^= (uint8_t)BYTE_SIGN;
        memcpy(to, &levels, sizeof levels);
    }
}

/* `times` runs of `count` levels, each into a row of its own. */
KILN_TILE_INLINE void copy_runs_as(const bool wide, const integer_job *job, char *to, const uint8_t *from,
                                   ptrdiff_t count, ptrdiff_t times, ptrdiff_t step) {
    const uint8_t flip = job->layer->x_flip, *end = job->x_end;
    const ptrdiff_t row_bytes = job->row_bytes;
    const bool reaches_end = end - from < (times - 1) * step + count + COPIED_AT_ONCE - 1;
    some_bytes levels = {0};
    if (!reaches_end && count <= COPIED_AT_ONCE) { /* As in a first layer. */
        for (ptrdiff_t run = 0; run < times; run++) {
            memcpy(&levels, from + run * step, sizeof levels);
            put_levels(wide, to + run * row_bytes, levels ^ flip);
        }
        return;
    }
    for (ptrdiff_t run = 0; run < times; run++) {
        const uint8_t *source = from + run * step;
        const ptrdiff_t whole = kiln_least(count, end - source - (COPIED_AT_ONCE - 1));
        ptrdiff_t at = 0;
        for (; at < whole; at += COPIED_AT_ONCE) {
            memcpy(&levels, source + at, sizeof levels);
            put_levels(wide, to + run * row_bytes + (at << wide), levels ^ flip);
        }
        if (COPIED_AT_ONCE > 1 && at < count) {
            some_bytes last = {0};
            memcpy(&last, source + at, count - at);
            put_levels(wide, to + run * row_bytes + (at << wide), last ^ flip);
        }
    }
}

static void copy_runs(const integer_job *job, char *to, const uint8_t *from, ptrdiff_t count, ptrdiff_t times,
                      ptrdiff_t step) {
    if (takes_halves(job))
        copy_runs_as(true, job, to, from, count, times, step);
    else
        copy_runs_as(false, job, to, from, count, times, step);
}

static void pad_runs(const integer_job *job, char *to, ptrdiff_t count, ptrdiff_t times) {
    const bool wide = takes_halves(job);
    for (ptrdiff_t run = 0; run < times; run++)
        for (ptrdiff_t at = 0; at < count; at += COPIED_AT_ONCE)
            put_levels(wide, to + run * job->row_bytes + (at << wide), job->layer->x_zero + (some_bytes){0});
}

/* What `taps` taps from `tap` on see of one input line, for the outputs in `pixels`. `to` is the row of the first. */
static void copy_taps(const integer_job *job, char *to, const uint8_t *line, ptrdiff_t channels, kiln_range pixels,
                      ptrdiff_t tap, ptrdiff_t taps) {
    const kiln_window *w = job->layer->window;
    if (pixels.begin >= pixels.end) return;
    const uint8_t *from = line + kiln_tap_position(&w->width, pixels.begin, tap) * w->channels;
    copy_runs(job, to, from, taps * channels, pixels.end - pixels.begin, w->width.stride * w->channels);
}

/* One line of the window, for some outputs of one line. Where its taps are all inside and adjacent, they are one run.
 */
static void gather_window_line(const integer_job *job, char *to, const uint8_t *line, ptrdiff_t channels,
                               kiln_range pixels, kiln_range inside) {
    const kiln_axis *axis = &job->layer->window->width;
    const bool is_one_run = axis->dilation == 1 && job->layer->groups == 1;
    const ptrdiff_t tap_bytes = channels << takes_halves(job);
    inside.begin = kiln_least(kiln_most(inside.begin, pixels.begin), pixels.end);
    inside.end = kiln_most(kiln_least(inside.end, pixels.end), inside.begin);
    for (ptrdiff_t tap = 0; tap < (is_one_run ? 1 : axis->taps); tap++)
        copy_taps(job, to + (inside.begin - pixels.begin) * job->row_bytes + tap * tap_bytes, line, channels, inside,
                  tap, is_one_run ? axis->taps : 1);
    for (ptrdiff_t x = pixels.begin; x < pixels.end; x++) {
        if (x == inside.begin && (x = inside.end) == pixels.end) break;
        for (ptrdiff_t tap = 0; tap < axis->taps; tap++) {
            char *place = to + (x - pixels.begin) * job->row_bytes + tap * tap_bytes;
            if (kiln_is_inside(axis, x, tap))
                copy_taps(job, place, line, channels, (kiln_range){x, x + 1}, tap, 1);
            else
                pad_runs(job, place, channels, 1);
        }
    }
}

static void gather_patches(const integer_job *job, ptrdiff_t group, kiln_range rows, char *to) {
    const kiln_window *w = job->layer->window;
    const ptrdiff_t channels = w->channels / job->layer->groups, run = w->width.taps * channels;
    const kiln_range inside = kiln_outputs_inside(&w->width, 0, w->width.taps - 1);
    kiln_pixel out = kiln_output_pixel(w, rows.begin);
    for (ptrdiff_t left = rows.end - rows.begin; left > 0; out = kiln_next_line(w, out)) {
        const ptrdiff_t count = kiln_least(left, w->width.out - out.x);
        char *place = to;
        for (ptrdiff_t z = 0; z < w->depth.taps; z++) {
            for (ptrdiff_t y = 0; y < w->height.taps; y++, place += run << takes_halves(job)) {
                if (kiln_is_inside(&w->depth, out.z, z) && kiln_is_inside(&w->height, out.y, y)) {
                    const uint8_t *line = job->layer->x + kiln_input_row(w, out, z, y) * w->channels + group * channels;
                    gather_window_line(job, place, line, channels, (kiln_range){out.x, out.x + count}, inside);
                } else {
                    pad_runs(job, place, run, count);
                }
            }
        }
        to += count * job->row_bytes;
        left -= count;
    }
}

static void gather_integer_rows(const integer_job *job, ptrdiff_t group, kiln_range rows, char *to) {
    const kiln_integer_layer *layer = job->layer;
    const ptrdiff_t count = rows.end - rows.begin, depth = layer->depth;
    if (layer->window)
        gather_patches(job, group, rows, to);
    else if (job->row_bytes == depth << takes_halves(job))
        copy_runs(job, to, layer->x + rows.begin * depth, count * depth, 1, 0);
    else
        copy_runs(job, to, layer->x + rows.begin * depth, depth, count, depth);
}

/* Multiplying. */

typedef struct {
    const char *weights[STRIP_VECTORS];
    ptrdiff_t step[STRIP_VECTORS]; /* In bytes, from the weights of one step to those of the next. */
    vsums starts[STRIP_VECTORS];
    vreals scales[STRIP_VECTORS];
    ptrdiff_t first_column, columns;
} integer_strip;

/* Columns are counted within the group. */
static void find_strip(const integer_job *job, ptrdiff_t group, ptrdiff_t column, integer_strip *strip, vsums *room) {
    const kiln_integer_layer *layer = job->layer;
    const ptrdiff_t quads = job->quads;
    strip->first_column = group * layer->columns + column;
    strip->columns = kiln_least(STRIP_COLUMNS, layer->columns - column);
    for (int j = 0; j * KILN_SUM_LANES < strip->columns; j++) {
        const ptrdiff_t own = column + j * KILN_SUM_LANES, panel = own - own % INTEGER_PANEL;
        const ptrdiff_t step = 4 * kiln_least(INTEGER_PANEL, layer->columns - panel);
        const char *weights =
            kiln_integer_weights(layer) + 4 * ((group * layer->columns + panel) * quads + own - panel);
        strip->starts[j] = kiln_load_lanes(layer->parameters + 4 * (group * layer->columns + own));
        strip->scales[j] = (vreals)kiln_load_lanes(kiln_integer_scales(layer) + 4 * (group * layer->columns + own));
        strip->weights[j] = takes_halves(job) ? (const char *)(room + j) : weights;
        strip->step[j] = step;
        if (takes_halves(job)) {
            const vhalves zero = layer->weights_zero + (vhalves){0};
            for (ptrdiff_t k = 0; k < quads; k++, weights += step) {
                const vsums four = kiln_load_lanes(weights);
                room[2 * k * STRIP_VECTORS + j] = (vsums)(kiln_widen_pair(four, 0) - zero);
                room[(2 * k + 1) * STRIP_VECTORS + j] = (vsums)(kiln_widen_pair(four, 1) - zero);
            }
        }
#if KILN_MULTIPLIES_BYTES
        else if (BYTE_SIGN != 0) { /* Each signed byte is 128 below its level. */
            vsums lost = {0};
            for (ptrdiff_t k = 0; k < quads; k++, weights += step)
                lost = kiln_add_byte_products(lost, 0x80808080 + (vsums){0}, kiln_load_lanes(weights));
            strip->starts[j] -= lost;
        }
#endif
    }
}

typedef vsums tile_row[STRIP_VECTORS];

KILN_TILE_INLINE void take_integer_step(const bool wide, const int height, const int width, tile_row sums[],
                                        const char *a, ptrdiff_t row_bytes, const char *const b[]) {
    tile_row weights;
    KILN_TILE_UNROLL
    for (int j = 0; j < width; j++) {
        weights[j] = wide ? ((const vsums *)b[0])[j] : kiln_load_lanes(b[j]);
#if KILN_WIDE_X86
        __asm__("" : "+v"(weights[j])); /* Or else it is loaded again for each row. */
#endif
    }
    KILN_TILE_UNROLL
    for (int i = 0; i < height; i++) {
        uint32_t terms;
        memcpy(&terms, __builtin_assume_aligned(a + i * row_bytes, 4), sizeof terms);
        const vsums inputs = terms + (vsums){0};
        KILN_TILE_UNROLL
        for (int j = 0; j < width; j++)
#if KILN_MULTIPLIES_BYTES
            sums[i][j] = wide ? kiln_add_pair_products(sums[i][j], inputs, weights[j])
                              : kiln_add_byte_products(sums[i][j], inputs, weights[j]);
#else
            sums[i][j] = kiln_add_pair_products(sums[i][j], inputs, weights[j]);
#endif
    }
}

/* As many whole tiles as fit in `rows` rows. Gives the number of rows that they cover. */
KILN_TILE_INLINE ptrdiff_t multiply_integer_tiles(const bool wide, const int height, const int width,
                                                  const integer_job *job, const integer_strip *strip, const char *a,
                                                  ptrdiff_t rows, tile_row results[]) {
    const ptrdiff_t row_bytes = job->row_bytes, bytes = job->quads * (wide ? 8 : 4);
    ptrdiff_t row = 0;
    for (; row + height <= rows; row += height, a += height * row_bytes) {
        tile_row sums[TALLEST_TILE];
        const char *b[STRIP_VECTORS] = {strip->weights[0], strip->weights[width - 1]};
        KILN_TILE_UNROLL
        for (int i = 0; i < height * width; i++)
            sums[i / width][i % width] = strip->starts[i % width];
        for (const char *terms = a, *end = a + bytes; terms < end; terms += wide ? 8 : 4) {
            take_integer_step(wide, height, width, sums, terms, row_bytes, b);
            if (wide)
                take_integer_step(wide, height, width, sums, terms + 4, row_bytes,
                                  &(const char *){b[0] + sizeof(tile_row)});
            b[0] += wide ? 2 * sizeof(tile_row) : (size_t)strip->step[0];
            b[1] += wide ? 0 : strip->step[width - 1];
        }
        KILN_TILE_UNROLL
        for (int i = 0; i < height * width; i++)
            results[row + i / width][i % width] = sums[i / width][i % width];
    }
    return row;
}

KILN_TILE_INLINE void multiply_rows_as(const bool wide, const int width, const integer_job *job,
                                       const integer_strip *strip, const char *a, ptrdiff_t rows, tile_row results[]) {
    enum { SHORTER = TALLEST_TILE > 3 ? 3 : 1 };
    ptrdiff_t done = multiply_integer_tiles(wide, TALLEST_TILE, width, job, strip, a, rows, results);
    if (SHORTER > 1)
        done += multiply_integer_tiles(wide, SHORTER, width, job, strip, a + done * job->row_bytes, rows - done,
                                       results + done);
    multiply_integer_tiles(wide, 1, width, job, strip, a + done * job->row_bytes, rows - done, results + done);
}

static __attribute__((noinline)) void multiply_integer_rows(const integer_job *job, const integer_strip *strip,
                                                            const char *a, ptrdiff_t rows, tile_row results[]) {
    const bool is_whole = strip->columns > KILN_SUM_LANES;
    if (takes_halves(job) && is_whole)
        multiply_rows_as(true, 2, job, strip, a, rows, results);
    else if (takes_halves(job))
        multiply_rows_as(true, 1, job, strip, a, rows, results);
    else if (is_whole)
        multiply_rows_as(false, 2, job, strip, a, rows, results);
    else
        multiply_rows_as(false, 1, job, strip, a, rows, results);
}

static void store_integer_rows(const kiln_integer_layer *layer, const integer_strip *strip, kiln_range rows,
                               tile_row sums[]) {
    const ptrdiff_t y_row = layer->groups * layer->columns, height = rows.end - rows.begin;
    const kiln_rounder rounder = kiln_rounder_for(layer->rounding);
    for (int j = 0; j * KILN_SUM_LANES < strip->columns; j++) {
        const ptrdiff_t first = rows.begin * y_row + strip->first_column + j * KILN_SUM_LANES;
        const ptrdiff_t count = strip->columns - j * KILN_SUM_LANES;
        const vreals scales = strip->scales[j];
        uint8_t *levels = (uint8_t *)layer->y + first;
        if (KILN_USES(gives_floats) && layer->gives_floats) {
            for (ptrdiff_t i = 0; i < height; i++)
                kiln_store_reals((float *)layer->y + first + i * y_row, kiln_scaled(sums[i][j], scales), count);
        } else if (count >= KILN_SUM_LANES) {
            for (ptrdiff_t i = 0; i < height; i++, levels += y_row)
                kiln_store_levels(levels, kiln_scaled(sums[i][j], scales), rounder, KILN_SUM_LANES);
        } else {
            for (ptrdiff_t i = 0; i < height; i++, levels += y_row)
                kiln_store_levels(levels, kiln_scaled(sums[i][j], scales), rounder, count);
        }
    }
}

/* Sums are rounded apart from their tiles, so that neither loop is short of registers. */
static void multiply_strip(const integer_job *job, const integer_strip *strip, const char *a, kiln_range rows) {
    enum { ROWS_AT_ONCE = 24 };
    tile_row sums[ROWS_AT_ONCE];
    for (ptrdiff_t row = rows.begin; row < rows.end; row += ROWS_AT_ONCE) {
        const ptrdiff_t count = kiln_least(ROWS_AT_ONCE, rows.end - row);
        multiply_integer_rows(job, strip, a + (row - rows.begin) * job->row_bytes, count, sums);
        store_integer_rows(job->layer, strip, (kiln_range){row, row + count}, sums);
    }
}

KILN_INLINE ptrdiff_t widened_strip_bytes(const integer_job *job) {
    return takes_halves(job) ? 2 * job->quads * STRIP_VECTORS * sizeof(vsums) : 0;
}

/* One of `parts` shares of [0, count), which begins at a multiple of `unit`. */
static kiln_range share_in_units(ptrdiff_t count, ptrdiff_t unit, ptrdiff_t parts, ptrdiff_t part) {
    const ptrdiff_t units = kiln_groups_of(count, unit), each = units / parts, longer = units % parts;
    const ptrdiff_t begin = part * each + kiln_least(part, longer);
    return (kiln_range){begin * unit, kiln_least(count, (begin + each + (part < longer)) * unit)};
}

static void do_integer_blocks(const kiln_thread *thread, const void *untyped, ptrdiff_t begin, ptrdiff_t end) {
    const integer_job *job = untyped;
    const kiln_integer_layer *layer = job->layer;
    char *a = (char *)thread->scratch + widened_strip_bytes(job);
    for (ptrdiff_t index = begin; index < end; index++) {
        const ptrdiff_t band = index / job->row_parts, group = band % layer->groups;
        const kiln_range rows = share_in_units(layer->rows, TALLEST_TILE, job->row_parts, index % job->row_parts);
        const kiln_range columns =
            share_in_units(layer->columns, STRIP_COLUMNS, job->column_parts, band / layer->groups);
        gather_integer_rows(job, group, rows, a);
        for (ptrdiff_t column = columns.begin; column < columns.end; column += STRIP_COLUMNS) {
            integer_strip strip;
            find_strip(job, group, column, &strip, (vsums *)thread->scratch);
            multiply_strip(job, &strip, a, rows);
        }
        if (layer->map.function) {
            const ptrdiff_t y_row = layer->groups * layer->columns, first = group * layer->columns;
            kiln_apply(&layer->map, rows, (kiln_range){first + columns.begin, first + columns.end},
                       (float *)layer->y + rows.begin * y_row + first + columns.begin, y_row);
        }
    }
}

KILN_API void kiln_integer_dense(const kiln_thread *thread, const kiln_integer_layer *layer) {
    enum { NEAR_BYTES = 16 << 10, FEWEST_BLOCK_ROWS = 96, FEWEST_ROWS_TO_SHARE = 36 };
    integer_job job = {.layer = layer, .is_wide = layer->weights_zero != 0, .x_end = kiln_end_of_x(layer)};
    job.quads = kiln_groups_of(layer->depth, 4);
    /* Rows a multiple of 512 bytes apart would share the sets of the cache. */
    const bool has_gaps = layer->window || job.quads % 64 == 0;
    job.row_bytes = (4 * job.quads + (has_gaps ? kiln_round_up(COPIED_AT_ONCE, 4) : 0)) << takes_halves(&job);

    const ptrdiff_t room = layer->scratch_bytes - widened_strip_bytes(&job) - 2 * COPIED_AT_ONCE;
    const ptrdiff_t block_rows =
        kiln_least(room / job.row_bytes, kiln_most(NEAR_BYTES / job.row_bytes, FEWEST_BLOCK_ROWS));
    const ptrdiff_t tiles = kiln_groups_of(layer->rows, TALLEST_TILE);
    const ptrdiff_t strips = kiln_groups_of(layer->columns, STRIP_COLUMNS);
    job.row_parts = kiln_groups_of(tiles, block_rows / TALLEST_TILE);
    job.column_parts = 1;
    if (KILN_MAX_THREADS == 1) return do_integer_blocks(thread, &job, 0, job.row_parts * layer->groups);

    /* Threads share out rows if each gets enough of them, and otherwise columns, so that weights are read once. */
    const double cycles = (layer->rows + 2.0) * (2 * job.quads + 4) * strips * layer->groups;
    const int threads = kiln_threads_for(thread, cycles);
    if (layer->rows >= threads * FEWEST_ROWS_TO_SHARE || strips < threads)
        job.row_parts = kiln_least(kiln_round_up(job.row_parts, threads), tiles);
    else
        job.column_parts = threads;
    const ptrdiff_t tasks = job.row_parts * job.column_parts * layer->groups;
    kiln_split(thread, do_integer_blocks, &job, tasks, cycles / tasks);
}
