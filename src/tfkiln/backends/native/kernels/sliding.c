/* The output is cut into rectangles in which the same taps are inside the image, so no tile tests for padding and none
 * multiplies it. A tile is any few pixels of one rectangle, by a vector or two of channels.
 */
#include "sliding.h"

#include "dense.h"

typedef enum { DEPTHWISE, AVERAGE, MAXIMUM } sliding_kind;

enum { TILE_PIXELS = KILN_TILE_ROWS > 3 ? 6 : 3, REPEATS = 16, QUEUED_BATCHES = 32, CHANNEL_BLOCK = 64 };
enum { WIDEST_VECTORS = KILN_LANES == 16 ? 4 : 8 };

/* Pixels that are computed together, and the taps that they share. */
typedef struct {
    int planes, lines, taps; /* Inside the image. */
    float start;             /* Of a pool. */
    const float *weights;    /* Of the first tap inside. */
    int count;
    const float *in[TILE_PIXELS]; /* Under the first tap inside. */
    float *out[TILE_PIXELS];
} pixel_batch;

/* Batches wait here, so that a few channels at a time can go through all of them and stay in the nearest cache. */
typedef struct {
    const kiln_layer *layer;
    ptrdiff_t channels, plane_step, line_step, tap_step;
    int count;
    pixel_batch batches[QUEUED_BATCHES];
} batch_queue;

/* `height` pixels by `width` vectors from `channel` on. A lone vector may have only its first `lanes`. */
KILN_INLINE void slide_tile(const sliding_kind kind, const int height, const int width, ptrdiff_t lanes,
                            const batch_queue *queue, const pixel_batch *batch, ptrdiff_t channel) {
    const kiln_layer *layer = queue->layer;
    const float *in[TILE_PIXELS];
    KILN_UNROLL
    for (int i = 0; i < height; i++) {
        in[i] = batch->in[i];
        if (width > 1) __builtin_prefetch(batch->out[i] + channel + KILN_PANEL, 1);
    }
    const ptrdiff_t weight_step = layer->weights.block, weight_line = layer->window->width.taps * weight_step;
    vfloat totals[TILE_PIXELS][WIDEST_VECTORS];
    KILN_UNROLL
    for (int j = 0; j < width; j++) {
        const vfloat start =
            kind == DEPTHWISE ? vload(layer->weights.bias + channel + j * KILN_LANES) : vsplat(batch->start);
        KILN_UNROLL
        for (int i = 0; i < height; i++)
            totals[i][j] = start;
    }
    for (ptrdiff_t plane = 0; plane < batch->planes; plane++) {
        ptrdiff_t line = channel + plane * queue->plane_step;
        ptrdiff_t first_weight = channel + plane * layer->window->height.taps * weight_line;
        for (ptrdiff_t y = batch->lines; y > 0; y--, line += queue->line_step, first_weight += weight_line) {
            const float *weights = kind == DEPTHWISE ? batch->weights + first_weight : NULL;
            ptrdiff_t at = line, left = batch->taps;
            do {
                KILN_PIN(at);
                KILN_UNROLL
                for (int j = 0; j < width; j++) {
                    const vfloat weight = kind == DEPTHWISE ? vin_register(vload(weights + j * KILN_LANES)) : vsplat(0);
                    KILN_UNROLL
                    for (int i = 0; i < height; i++) {
                        const vfloat x = vload_first(in[i] + at + j * KILN_LANES, lanes, 0);
                        totals[i][j] = kind == DEPTHWISE ? vaccumulate(totals[i][j], weight, x)
                                       : kind == AVERAGE ? totals[i][j] + x
                                                         : vmax(totals[i][j], x);
                    }
                }
                at += queue->tap_step;
                if (kind == DEPTHWISE) weights += weight_step;
            } while (--left);
        }
    }
    if (kind == AVERAGE) {
        const float count = batch->planes * batch->lines * batch->taps;
        KILN_UNROLL
        for (int i = 0; i < height * width; i++)
            totals[i / width][i % width] /= count;
    }
    if (layer->clamp.applies) {
        const float low = layer->clamp.low, high = layer->clamp.high;
        KILN_UNROLL
        for (int i = 0; i < height * width; i++)
            totals[i / width][i % width] = vclamp(totals[i / width][i % width], low, high);
    }
    KILN_UNROLL
    for (int i = 0; i < height; i++) {
        float *out = batch->out[i] + channel;
        KILN_UNROLL
        for (int j = 0; j < width; j++)
            vstore_first(out + j * KILN_LANES, totals[i][j], lanes);
    }
}

/* The last vector of channels overlaps the one before if it must. */
KILN_INLINE void slide_channels(const sliding_kind kind, const int height, const batch_queue *queue,
                                const pixel_batch *batch, kiln_range channels) {
    ptrdiff_t channel = channels.begin;
    /* With few pixels, more channels keep enough sums in flight. */
    const int wide = WIDEST_VECTORS / (height == 1 ? 1 : 2);
    for (; kind == DEPTHWISE && height < TILE_PIXELS && channel + wide * KILN_LANES <= channels.end;
         channel += wide * KILN_LANES)
        slide_tile(kind, height, wide, KILN_LANES, queue, batch, channel);
    for (; channels.end >= KILN_TILE_COLUMNS && channels.end - channel > KILN_TILE_COLUMNS - KILN_LANES;
         channel += KILN_TILE_COLUMNS)
        slide_tile(kind, height, KILN_TILE_VECTORS, KILN_LANES, queue, batch,
                   kiln_least(channel, channels.end - KILN_TILE_COLUMNS));
    for (; channel < channels.end; channel += KILN_LANES)
        slide_tile(kind, height, 1, KILN_LANES, queue, batch, kiln_least(channel, channels.end - KILN_LANES));
}

/* Computes the batches, and empties the queue. */
KILN_INLINE void flush_queue(const sliding_kind kind, batch_queue *queue) {
    const ptrdiff_t all = queue->channels;
    for (kiln_range channels = {0, 0}; channels.end < all;) {
        channels.begin = channels.end;
        channels.end = all - channels.begin < CHANNEL_BLOCK * 3 / 2 ? all : channels.begin + CHANNEL_BLOCK;
        for (pixel_batch *batch = queue->batches; batch < queue->batches + queue->count; batch++) {
            if (all < KILN_LANES) {
                while (batch->count--) {
                    slide_tile(kind, 1, 1, all & (KILN_LANES - 1), queue, batch, 0);
                    batch->in[0] = batch->in[batch->count];
                    batch->out[0] = batch->out[batch->count];
                }
            } else if (batch->count > 3) {
                slide_channels(kind, TILE_PIXELS, queue, batch, channels);
            } else if (batch->count > 1) {
                slide_channels(kind, 3, queue, batch, channels);
            } else {
                slide_channels(kind, 1, queue, batch, channels);
            }
        }
    }
    queue->count = 0;
}

typedef void queue_flusher(batch_queue *queue);

static void flush_depthwise(batch_queue *queue) {
    if (KILN_USES(kiln_depthwise)) flush_queue(DEPTHWISE, queue);
}

static void flush_average(batch_queue *queue) {
    if (KILN_USES(kiln_average_pool)) flush_queue(AVERAGE, queue);
}

static void flush_maximum(batch_queue *queue) {
    if (KILN_USES(kiln_max_pool) || KILN_USES(kiln_max_pool_over_zeros)) flush_queue(MAXIMUM, queue);
}

typedef struct {
    const kiln_layer *layer;
    queue_flusher *flush;
    float start, start_in_padding;
    ptrdiff_t grain;        /* Pixels that stay on one thread. */
    ptrdiff_t first_column; /* Of a layer that is some of the channels of another. */
    int threads;
} sliding_job;

/* The outputs from `first` on that have the same taps inside the image. */
static kiln_range alike_outputs(const kiln_axis *axis, ptrdiff_t first, ptrdiff_t end, kiln_range *taps) {
    *taps = kiln_taps_inside(axis, first);
    if (taps->end - taps->begin < axis->taps) return (kiln_range){first, first + 1};
    return (kiln_range){first, kiln_least(end, kiln_outputs_inside(axis, 0, axis->taps - 1).end)};
}

/* Queues a rectangle's pixels in batches that are `like` the one given. It goes down strips of a tile's width, so that
 * the lines which neighbouring tiles share stay in the nearest cache. */
static void queue_rectangle(const sliding_job *job, batch_queue *queue, const pixel_batch *like, ptrdiff_t down,
                            ptrdiff_t across) {
    const kiln_layer *layer = job->layer;
    const kiln_window *w = layer->window;
    /* With few channels, a run of pixels is taken for one pixel with many. */
    const bool is_dense = w->width.stride == 1 && layer->x.row == w->channels && layer->y.row == w->channels;
    const ptrdiff_t run = w->channels < KILN_PANEL && is_dense && across >= REPEATS ? REPEATS : 1;
    const ptrdiff_t in_pixel = w->width.stride * layer->x.row, in_line = w->height.stride * w->width.in * layer->x.row;
    const ptrdiff_t out_pixel = layer->y.row, out_line = w->width.out * out_pixel;
    if (queue->count && queue->channels != run * w->channels) job->flush(queue);
    queue->channels = run * w->channels;
    pixel_batch *batch = NULL;
    for (ptrdiff_t left = 0; left < across; left += run * TILE_PIXELS) {
        const ptrdiff_t right = kiln_least(across, left + run * TILE_PIXELS);
        for (ptrdiff_t y = 0; y < down; y++) {
            for (ptrdiff_t next = left; next < right; next += run) {
                if (!batch || batch->count == TILE_PIXELS) {
                    if (queue->count == QUEUED_BATCHES) job->flush(queue);
                    batch = memcpy(&queue->batches[queue->count++], like, offsetof(pixel_batch, in));
                }
                const ptrdiff_t x = kiln_least(next, across - run);
                batch->in[batch->count] = like->in[0] + (y * in_line + x * in_pixel);
                batch->out[batch->count++] = like->out[0] + (y * out_line + x * out_pixel);
            }
        }
    }
    for (int i = batch->count; i < TILE_PIXELS; i++) { /* A tile with more pixels than its batch repeats one. */
        batch->in[i] = batch->in[0];
        batch->out[i] = batch->out[0];
    }
}

/* A block of one plane, whose first pixel is `corner`. */
static void slide_over_block(const sliding_job *job, kiln_pixel corner, ptrdiff_t down, ptrdiff_t across) {
    const kiln_layer *layer = job->layer;
    const kiln_window *w = layer->window;
    const kiln_range zs = kiln_taps_inside(&w->depth, corner.z);
    batch_queue queue;
    queue.layer = layer;
    queue.count = 0;
    queue.tap_step = w->width.dilation * layer->x.row;
    queue.line_step = w->height.dilation * w->width.in * layer->x.row;
    queue.plane_step = w->depth.dilation * w->height.in * w->width.in * layer->x.row;
    pixel_batch batch = {0};
    kiln_range ys, xs;
    for (kiln_range lines = {0, corner.y}; lines.end < corner.y + down;) {
        lines = alike_outputs(&w->height, lines.end, corner.y + down, &ys);
        for (kiln_range columns = {0, corner.x}; columns.end < corner.x + across;) {
            columns = alike_outputs(&w->width, columns.end, corner.x + across, &xs);
            const kiln_pixel first = {corner.image, corner.z, lines.begin, columns.begin};
            batch.lines = ys.end - ys.begin, batch.taps = xs.end - xs.begin;
            batch.planes = batch.lines && batch.taps ? zs.end - zs.begin : 0;
            batch.start =
                batch.planes * batch.lines * batch.taps < kiln_tap_count(w) ? job->start_in_padding : job->start;
            const ptrdiff_t tap = (zs.begin * w->height.taps + ys.begin) * w->width.taps + xs.begin;
            if (layer->weights.panels && batch.planes)
                batch.weights = (const float *)layer->weights.panels + tap * layer->weights.block;
            const ptrdiff_t pixel =
                kiln_input_row(w, first, zs.begin, ys.begin) + kiln_tap_position(&w->width, first.x, xs.begin);
            /* Where the window is wholly in the padding, nothing is read. */
            batch.in[0] = batch.planes ? kiln_element(layer->x, pixel, 0) : layer->y.values;
            batch.out[0] = kiln_element(layer->y, kiln_output_index(w, first), 0);
            queue_rectangle(job, &queue, &batch, lines.end - lines.begin, columns.end - columns.begin);
        }
    }
    job->flush(&queue);
}

static void do_sliding_grains(const kiln_thread *thread, const void *untyped, ptrdiff_t begin, ptrdiff_t end) {
    (void)thread;
    enum { CACHED_FLOATS = 16 << 10, FEWEST_LINES = 8 };
    const sliding_job *job = untyped;
    const kiln_layer *layer = job->layer;
    const kiln_window *w = layer->window;
    const ptrdiff_t last = kiln_least(layer->rows.begin + end * job->grain, layer->rows.end);
    const ptrdiff_t most_pixels = kiln_most(CACHED_FLOATS / w->channels, 4 * TILE_PIXELS);
    for (ptrdiff_t row = layer->rows.begin + begin * job->grain; row < last;) {
        const kiln_pixel corner = kiln_output_pixel(w, row);
        ptrdiff_t across = kiln_least(last - row, w->width.out - corner.x), down = 1;
        if (w->height.out == 1) across = kiln_least(across, most_pixels);
        if (across == w->width.out) {
            down = kiln_least((last - row) / across, w->height.out - corner.y);
            if (down > 2 * FEWEST_LINES) down = kiln_least(down, kiln_most(FEWEST_LINES, most_pixels / across));
        }
        slide_over_block(job, corner, down, across);
        const kiln_range done = {row, row + down * across};
        const kiln_range columns = {job->first_column, job->first_column + w->channels};
        kiln_apply(&layer->map, done, columns, kiln_element(layer->y, row, 0), layer->y.row);
        row = done.end;
    }
}

static void do_sliding_channels(const kiln_thread *thread, const void *untyped, ptrdiff_t index) {
    sliding_job job = *(const sliding_job *)untyped;
    kiln_layer part = *job.layer;
    kiln_window window = *part.window;
    const kiln_range channels = kiln_share_of((kiln_range){0, window.channels}, job.threads, index, KILN_PANEL);
    window.channels = channels.end - channels.begin;
    part.window = &window;
    part.x.values += channels.begin;
    part.y.values += channels.begin;
    if (part.weights.panels) {
        part.weights.panels = (const float *)part.weights.panels + channels.begin;
        part.weights.bias += channels.begin;
    }
    job.layer = &part;
    job.first_column = channels.begin;
    do_sliding_grains(thread, &job, 0, kiln_groups_of(part.rows.end - part.rows.begin, job.grain));
}

static void slide(const kiln_thread *thread, const kiln_layer *layer, queue_flusher *flush, float start,
                  float in_padding) {
    const kiln_window *w = layer->window;
    const ptrdiff_t rows = layer->rows.end - layer->rows.begin;
    if (rows == 0 || w->channels == 0) return;
    const ptrdiff_t grain = w->height.out > 1 ? w->width.out : 4 * REPEATS;
    const double cycles_each =
        (kiln_tap_count(w) + (layer->map.function ? 16.0 : 4.0)) * grain * w->channels / KILN_PANEL;
    const int threads = kiln_threads_for(thread, cycles_each * rows / grain);
    const sliding_job job = {layer, flush, start, in_padding, grain, 0, threads};
    /* A product shares out the columns of so few rows, and each thread then goes on with those that it made. */
    const bool by_channels = rows < threads * KILN_SHARED_ROWS && w->channels >= threads * 4 * KILN_PANEL;
    if (threads == 1)
        do_sliding_grains(thread, &job, 0, kiln_groups_of(rows, grain));
    else if (by_channels)
        kiln_run(thread, do_sliding_channels, &job, threads);
    else
        kiln_split(thread, do_sliding_grains, &job, kiln_groups_of(rows, grain), cycles_each);
}

KILN_API void kiln_depthwise(const kiln_thread *thread, const kiln_layer *layer) {
    slide(thread, layer, flush_depthwise, 0, 0);
}

KILN_API void kiln_average_pool(const kiln_thread *thread, const kiln_layer *layer) {
    slide(thread, layer, flush_average, 0, 0);
}

KILN_API void kiln_max_pool(const kiln_thread *thread, const kiln_layer *layer) {
    slide(thread, layer, flush_maximum, -__builtin_inff(), -__builtin_inff());
}

KILN_API void kiln_max_pool_over_zeros(const kiln_thread *thread, const kiln_layer *layer) {
    slide(thread, layer, flush_maximum, -__builtin_inff(), 0);
}
