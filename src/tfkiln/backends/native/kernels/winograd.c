#include "winograd.h"

enum { LARGEST_PATCH = 6, MOST_TILES = 48 };

/* The one-dimensional transforms. The smaller tile has the points 0, 1, -1 and infinity, and the larger 0, a, -a, b, -b
 * and infinity. Floats lose 2.4 times less with 5/8 and 3/2 than with 1 and 2, which integers need. */
KILN_INLINE float inner_point(bool rounds) { return rounds ? 1 : 0.625f; }
KILN_INLINE float outer_point(bool rounds) { return rounds ? 2 : 1.5f; }

KILN_INLINE void transform_input(const int tile, const bool rounds, const vfloat d[], vfloat v[]) {
    if (tile == 2) {
        v[0] = d[0] - d[2];
        v[1] = d[1] + d[2];
        v[2] = d[2] - d[1];
        v[3] = d[3] - d[1];
        return;
    }
    const float a = inner_point(rounds), b = outer_point(rounds);
    const vfloat even_a = d[4] - b * b * d[2], odd_a = d[3] - b * b * d[1];
    const vfloat even_b = d[4] - a * a * d[2], odd_b = d[3] - a * a * d[1];
    v[0] = even_b - b * b * (d[2] - a * a * d[0]);
    v[1] = even_a + a * odd_a;
    v[2] = even_a - a * odd_a;
    v[3] = even_b + b * odd_b;
    v[4] = even_b - b * odd_b;
    v[5] = (d[5] - a * a * d[3]) - b * b * odd_b;
}

KILN_INLINE void transform_output(const int tile, const bool rounds, const vfloat m[], vfloat y[]) {
    const vfloat even_a = m[1] + m[2], odd_a = m[1] - m[2];
    if (tile == 2) {
        y[0] = m[0] + even_a;
        y[1] = odd_a + m[3];
        return;
    }
    const float a = inner_point(rounds), b = outer_point(rounds);
    const vfloat even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = a * odd_a + b * odd_b;
    y[2] = a * a * even_a + b * b * even_b;
    y[3] = m[5] + a * a * a * odd_a + b * b * b * odd_b;
}

/* The top left output pixel of a tile. */
static kiln_pixel tile_corner(const kiln_winograd_layer *layer, ptrdiff_t index) {
    const ptrdiff_t across = kiln_groups_of(layer->window->width.out, layer->tile);
    const ptrdiff_t down = kiln_groups_of(layer->window->height.out, layer->tile);
    return (kiln_pixel){index / across / down, 0, index / across % down * layer->tile, index % across * layer->tile};
}

/* Floats of this size have no fraction, and their low bits count in ones. */
static const float whole_number_shift = 0x1.8p23f;

/* In steps from the zero point. */
KILN_INLINE vfloat round_to_steps(kiln_rounding rounding, vfloat x) {
    const float low = -128.0f - rounding.zero_point;
    return vclamp(x * rounding.inverse_scale, low, low + 255) + whole_number_shift - whole_number_shift;
}

KILN_INLINE void store_int16(void *to, vfloat whole_numbers) {
    typedef int16_t shorts __attribute__((vector_size(2 * KILN_LANES)));
    const shorts narrow = __builtin_convertvector((vint)(whole_numbers + whole_number_shift), shorts);
    memcpy(to, &narrow, sizeof narrow);
}

/* Where the pixels of a patch are. Those in the padding are NULL. */
typedef const float *patch[LARGEST_PATCH][LARGEST_PATCH];

KILN_INLINE void find_patch(const kiln_winograd_layer *layer, kiln_pixel corner, patch pixels) {
    const kiln_window *w = layer->window;
    for (int i = 0; i < layer->tile + 2; i++) {
        for (int j = 0; j < layer->tile + 2; j++) {
            const ptrdiff_t y = kiln_tap_position(&w->height, corner.y, i),
                            x = kiln_tap_position(&w->width, corner.x, j);
            const bool inside = y >= 0 && y < w->height.in && x >= 0 && x < w->width.in;
            pixels[i][j] = inside ? layer->x + (kiln_input_row(w, corner, 0, i) + x) * w->channels : NULL;
        }
    }
}

static const float padding[KILN_LANES];

KILN_INLINE vfloat load_channels(const float *pixel, ptrdiff_t channel) {
    return vload(pixel ? pixel + channel : padding);
}

/* Whether no part of a patch is so much larger than another that its rounding error would show there. The patch is cut
 * into squares of 2 x 2 pixels, since each output's window holds a whole one, and their energies are compared. */
static bool is_even(const kiln_winograd_layer *layer, kiln_pixel corner, patch pixels) {
    const kiln_window *w = layer->window;
    float least = __builtin_inff(), total = 0;
    for (int i = 0; i <= layer->tile; i += 2) {
        for (int j = 0; j <= layer->tile; j += 2) {
            vfloat energies = vsplat(0);
            for (ptrdiff_t next = 0; next < w->channels; next += KILN_LANES) {
                const ptrdiff_t channel = kiln_least(next, w->channels - KILN_LANES);
                const vfloat p = load_channels(pixels[i][j], channel), q = load_channels(pixels[i][j + 1], channel);
                const vfloat r = load_channels(pixels[i + 1][j], channel);
                const vfloat s = load_channels(pixels[i + 1][j + 1], channel);
                energies += (p * p + q * q + r * r + s * s) * vload(layer->channel_weights + channel);
            }
            const float energy = vsum_lanes(energies);
            const bool is_needed = corner.y + i - 1 < w->height.out && corner.x + j - 1 < w->width.out;
            if (is_needed && energy < least) least = energy;
            total += energy;
        }
    }
    return least > 1e-30f && total < 1e36f && total < 0x1p12f * least;
}

/* Transforms all the channels of one patch. Its places are written `stride` apart. */
KILN_INLINE void scatter_patch(const int tile, const bool rounds, const kiln_winograd_layer *layer, patch pixels,
                               float *to, ptrdiff_t stride) {
    const kiln_window *w = layer->window;
    const kiln_rounding rounding = layer->rounding;
    const int size = tile + 2;
    for (ptrdiff_t next = 0, channels = w->channels; next < channels; next += KILN_LANES) {
        const ptrdiff_t channel = kiln_least(next, channels - KILN_LANES); /* The last vector may overlap. */
        vfloat rows[LARGEST_PATCH][LARGEST_PATCH], line[LARGEST_PATCH], transformed[LARGEST_PATCH];
        for (int i = 0; i < size; i++) {
            KILN_UNROLL
            for (int j = 0; j < size; j++) {
                line[j] = load_channels(pixels[i][j], channel);
                if (rounds) line[j] = round_to_steps(rounding, line[j]);
            }
            transform_input(tile, rounds, line, rows[i]);
        }
        for (int j = 0; j < size; j++) {
            KILN_UNROLL
            for (int i = 0; i < size; i++)
                line[i] = rows[i][j];
            transform_input(tile, rounds, line, transformed);
            KILN_UNROLL
            for (int i = 0; i < size; i++) {
                float *place = to + (i * size + j) * stride;
                rounds ? store_int16(place + channel / 2, transformed[i]) : vstore(place + channel, transformed[i]);
            }
        }
    }
}

/* Transforms one panel of one tile's products, whose places are `stride` apart, to pixels. */
KILN_INLINE void gather_tile(const int tile, const bool rounds, const float *from, ptrdiff_t stride, float *pixels) {
    const int size = tile + 2;
    for (int channel = 0; channel < KILN_PANEL; channel += KILN_LANES) {
        vfloat rows[LARGEST_PATCH][LARGEST_PATCH], line[LARGEST_PATCH], transformed[LARGEST_PATCH];
        for (int i = 0; i < size; i++) {
            KILN_UNROLL
            for (int j = 0; j < size; j++)
                line[j] = vload(from + (i * size + j) * stride + channel);
            transform_output(tile, rounds, line, rows[i]);
        }
        for (int j = 0; j < tile; j++) {
            KILN_UNROLL
            for (int i = 0; i < size; i++)
                line[i] = rows[i][j];
            transform_output(tile, rounds, line, transformed);
            KILN_UNROLL
            for (int i = 0; i < tile; i++)
                vstore(pixels + (i * tile + j) * KILN_PANEL + channel, transformed[i]);
        }
    }
}

/* Adds the bias and the addend to `count` columns of a tile, activates them, and puts them in their place in y. */
KILN_INLINE void finish_tile(const kiln_winograd_layer *layer, kiln_pixel corner, ptrdiff_t column, ptrdiff_t count,
                             float *pixels) {
    const kiln_window *w = layer->window;
    const ptrdiff_t columns = layer->weights.columns;
    const ptrdiff_t down = kiln_least(layer->tile, w->height.out - corner.y);
    const ptrdiff_t across = kiln_least(layer->tile, w->width.out - corner.x);
    const float *bias = layer->weights.bias, *addend = layer->addend;
    for (ptrdiff_t i = 0; i < down; i++, pixels += layer->tile * KILN_PANEL) {
        const ptrdiff_t place =
            ((corner.image * w->height.out + corner.y + i) * w->width.out + corner.x) * columns + column;
        /* A panel that y has no room for is finished where it is. */
        float *to = count == KILN_PANEL ? layer->y + place : pixels;
        const ptrdiff_t stride = count == KILN_PANEL ? columns : KILN_PANEL;
        for (ptrdiff_t j = 0; j < across; j++) {
            KILN_UNROLL
            for (int lane = 0; lane < KILN_PANEL; lane += KILN_LANES) {
                vfloat sum = vload(pixels + j * KILN_PANEL + lane);
                if (bias) sum += vload(bias + column + lane);
                if (addend && lane < count) sum += vload_first(addend + place + j * columns + lane, count - lane, 0);
                vstore(to + j * stride + lane, sum);
            }
        }
        kiln_activate_panel(&layer->weights.activation, to, across, stride);
        for (ptrdiff_t j = 0; count < KILN_PANEL && j < across; j++)
            kiln_copy(layer->y + place + j * columns, pixels + j * KILN_PANEL, count);
    }
}

/* Transformed tiles are kept as [place][tile][channel]. An odd line between places spreads them over the cache's sets.
 */
typedef struct {
    float *values;
    ptrdiff_t channels, place_stride;
} tile_store;

static tile_store store_tiles_at(float *values, kiln_range tiles, ptrdiff_t channels) {
    const ptrdiff_t lines = kiln_groups_of((tiles.end - tiles.begin) * channels, KILN_PANEL) | 1;
    return (tile_store){values, channels, lines * KILN_PANEL};
}

static void multiply_places(const kiln_winograd_layer *layer, kiln_block_multiplier *multiply, kiln_range tiles,
                            kiln_range panels, tile_store patches, tile_store products) {
    kiln_weights matrix = layer->weights;
    matrix.columns = kiln_round_up(matrix.columns, KILN_PANEL); /* The store has room for whole panels. */
    matrix.bias = NULL;
    matrix.activation.function = KILN_IDENTITY;
    const int places = (layer->tile + 2) * (layer->tile + 2);
    for (int place = 0; place < places; place++) {
        const void *next = kiln_panel_at(&matrix, kiln_panel_count(&matrix));
        multiply(&(kiln_block_product){
            .weights = &matrix,
            .panels = panels,
            .rows = tiles.end - tiles.begin,
            .a = patches.values + place * patches.place_stride,
            .a_row = patches.channels,
            .c = products.values + place * products.place_stride,
            .c_row = products.channels,
            .upcoming = place + 1 < places ? (const char *)next + panels.begin * matrix.panel_bytes : NULL,
        });
        matrix.panels = next;
    }
}

/* The tile as a product of its pixels' patches, which are gathered in `room`. */
static void convolve_directly(const kiln_winograd_layer *layer, kiln_pixel corner, kiln_range panels, float *room) {
    const kiln_window *w = layer->window;
    const ptrdiff_t depth = 9 * w->channels, rows = layer->tile * layer->tile;
    const kiln_dense_layer dense = {
        .x = layer->x,
        .window = w,
        .groups = 1,
        .weights = {layer->direct, depth, kiln_round_up(layer->weights.columns, KILN_PANEL), .block = depth,
                    .panel_bytes = depth * sizeof(float[KILN_PANEL])},
    };
    const ptrdiff_t across = kiln_least(layer->tile, w->width.out - corner.x);
    if (across < layer->tile || corner.y + layer->tile > w->height.out) memset(room, 0, rows * depth * sizeof(float));
    for (ptrdiff_t i = 0; i < kiln_least(layer->tile, w->height.out - corner.y); i++) {
        const ptrdiff_t first = (corner.image * w->height.out + corner.y + i) * w->width.out + corner.x;
        kiln_dense_rows(&dense, 0, (kiln_range){first, first + across}, room + i * layer->tile * depth);
    }
    _Alignas(KILN_CACHE_LINE) float pixels[4 * 4 * KILN_PANEL];
    for (ptrdiff_t panel = panels.begin; panel < panels.end; panel++) {
        kiln_multiply_block(&(kiln_block_product){
            &dense.weights, {panel, panel + 1}, rows, room, depth, .c = pixels, .c_row = KILN_PANEL});
        finish_tile(layer, corner, panel * KILN_PANEL, kiln_columns_in(layer->weights.columns, panel), pixels);
    }
}

static void finish_tiles(const kiln_winograd_layer *layer, const kiln_pixel corners[], ptrdiff_t tiles,
                         kiln_range panels, tile_store products) {
    _Alignas(KILN_CACHE_LINE) float pixels[4 * 4 * KILN_PANEL];
    const float *from = products.values;
    for (ptrdiff_t index = 0; index < tiles; index++) {
        const kiln_pixel corner = corners[index];
        for (ptrdiff_t panel = panels.begin; panel < panels.end; panel++, from += KILN_PANEL) {
            if (layer->tile == 2)
                gather_tile(2, false, from, products.place_stride, pixels);
            else if (layer->direct)
                gather_tile(4, false, from, products.place_stride, pixels);
            else
                gather_tile(4, true, from, products.place_stride, pixels);
            const ptrdiff_t count = kiln_columns_in(layer->weights.columns, panel);
            if (count == KILN_PANEL)
                finish_tile(layer, corner, panel * KILN_PANEL, KILN_PANEL, pixels);
            else
                finish_tile(layer, corner, panel * KILN_PANEL, count, pixels);
        }
    }
}

typedef struct {
    const kiln_winograd_layer *layer;
    kiln_block_multiplier *multiply;
    ptrdiff_t tiles;
    kiln_grid grid;
} winograd_job;

static void do_winograd_block(const kiln_thread *thread, const void *untyped, ptrdiff_t index) {
    const winograd_job *job = untyped;
    const kiln_winograd_layer *layer = job->layer;
    const kiln_range tiles = kiln_share(job->tiles, job->grid.row_parts, index % job->grid.row_parts);
    const kiln_range panels =
        kiln_share(kiln_panel_count(&layer->weights), job->grid.column_parts, index / job->grid.row_parts);

    const bool rounds = layer->rounding.inverse_scale != 0;
    const tile_store patches = store_tiles_at(thread->scratch, tiles, layer->window->channels / (rounds ? 2 : 1));
    kiln_pixel even[MOST_TILES], uneven[MOST_TILES];
    ptrdiff_t evens = 0, unevens = 0;
    for (ptrdiff_t tile = tiles.begin; tile < tiles.end; tile++) {
        const kiln_pixel corner = tile_corner(layer, tile);
        patch pixels;
        find_patch(layer, corner, pixels);
        if (!rounds && !is_even(layer, corner, pixels)) {
            uneven[unevens++] = corner;
            continue;
        }
        float *to = patches.values + evens * patches.channels;
        even[evens++] = corner;
        const ptrdiff_t stride = patches.place_stride;
        if (rounds)
            layer->tile == 2 ? scatter_patch(2, true, layer, pixels, to, stride)
                             : scatter_patch(4, true, layer, pixels, to, stride);
        else
            layer->tile == 2 ? scatter_patch(2, false, layer, pixels, to, stride)
                             : scatter_patch(4, false, layer, pixels, to, stride);
    }
    float *room = patches.values + (layer->tile + 2) * (layer->tile + 2) * patches.place_stride;
    for (ptrdiff_t first = panels.begin; evens && first < panels.end; first += layer->block_panels) {
        const kiln_range some = {first, kiln_least(first + layer->block_panels, panels.end)};
        const tile_store products = store_tiles_at(room, tiles, (some.end - some.begin) * KILN_PANEL);
        multiply_places(layer, job->multiply, (kiln_range){0, evens}, some, patches, products);
        finish_tiles(layer, even, evens, some, products);
    }
    for (ptrdiff_t i = 0; i < unevens; i++)
        convolve_directly(layer, uneven[i], panels, thread->scratch);
}

KILN_API void kiln_winograd_with(const kiln_thread *thread, const kiln_winograd_layer *layer,
                                 kiln_block_multiplier *multiply) {
    const kiln_window *w = layer->window;
    const ptrdiff_t tiles =
        w->batch * kiln_groups_of(w->height.out, layer->tile) * kiln_groups_of(w->width.out, layer->tile);
    if (tiles == 0) return;
    const ptrdiff_t panels = kiln_panel_count(&layer->weights);
    const int threads = kiln_threads_for(thread, 16.0 * tiles * w->channels * panels);
    /* Threads that share tiles each transform them, so tiles are shared out as soon as there are blocks enough. */
    const ptrdiff_t blocks = kiln_groups_of(tiles, layer->block_tiles);
    const kiln_grid grid = blocks >= threads ? (kiln_grid){kiln_least(tiles, kiln_round_up(blocks, threads)), 1}
                                             : (kiln_grid){blocks, kiln_least(panels, kiln_groups_of(threads, blocks))};
    kiln_run(thread, do_winograd_block, &(winograd_job){layer, multiply, tiles, grid},
             grid.row_parts * grid.column_parts);
}
