#include "winograd.h"

enum { LARGEST_PATCH = 6 };

/* The one-dimensional transforms, for the points 0, 1, -1 and infinity, and with the larger tile 2 and -2 as well. */

KILN_INLINE void transform_input(const int tile, const vfloat d[], vfloat v[]) {
    if (tile == 2) {
        v[0] = d[0] - d[2];
        v[1] = d[1] + d[2];
        v[2] = d[2] - d[1];
        v[3] = d[3] - d[1];
        return;
    }
    const vfloat even_1 = d[4] - 4.0f * d[2], odd_1 = d[3] - 4.0f * d[1];
    const vfloat even_2 = d[4] - d[2], odd_2 = d[3] - d[1];
    v[0] = 4.0f * (d[0] - d[2]) + even_2;
    v[1] = even_1 + odd_1;
    v[2] = even_1 - odd_1;
    v[3] = even_2 + 2.0f * odd_2;
    v[4] = even_2 - 2.0f * odd_2;
    v[5] = (d[5] - d[3]) - 4.0f * odd_2;
}

KILN_INLINE void transform_output(const int tile, const vfloat m[], vfloat y[]) {
    const vfloat even_1 = m[1] + m[2], odd_1 = m[1] - m[2];
    if (tile == 2) {
        y[0] = m[0] + even_1;
        y[1] = odd_1 + m[3];
        return;
    }
    const vfloat even_2 = m[3] + m[4], odd_2 = m[3] - m[4];
    y[0] = m[0] + even_1 + even_2;
    y[1] = odd_1 + 2.0f * odd_2;
    y[2] = even_1 + 4.0f * even_2;
    y[3] = odd_1 + 8.0f * odd_2 + m[5];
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

/* Transforms all the channels of one patch. Its places are written `stride` apart. */
KILN_INLINE void scatter_patch(const int tile, const bool rounds, const kiln_winograd_layer *layer, kiln_pixel corner,
                               float *to, ptrdiff_t stride) {
    static const float padding[KILN_LANES];
    const kiln_window *w = layer->window;
    const kiln_rounding rounding = layer->rounding;
    const int size = tile + 2;
    const float *pixels[LARGEST_PATCH][LARGEST_PATCH];
    for (int i = 0; i < size; i++) {
        for (int j = 0; j < size; j++) {
            const ptrdiff_t y = kiln_tap_position(&w->height, corner.y, i),
                            x = kiln_tap_position(&w->width, corner.x, j);
            const bool inside = y >= 0 && y < w->height.in && x >= 0 && x < w->width.in;
            pixels[i][j] = inside ? layer->x + (kiln_input_row(w, corner, 0, i) + x) * w->channels : NULL;
        }
    }
    for (ptrdiff_t next = 0, channels = w->channels; next < channels; next += KILN_LANES) {
        const ptrdiff_t channel = kiln_least(next, channels - KILN_LANES); /* The last vector may overlap. */
        vfloat rows[LARGEST_PATCH][LARGEST_PATCH], line[LARGEST_PATCH], transformed[LARGEST_PATCH];
        for (int i = 0; i < size; i++) {
            KILN_UNROLL
            for (int j = 0; j < size; j++) {
                line[j] = vload(pixels[i][j] ? pixels[i][j] + channel : padding);
                if (rounds) line[j] = round_to_steps(rounding, line[j]);
            }
            transform_input(tile, line, rows[i]);
        }
        for (int j = 0; j < size; j++) {
            KILN_UNROLL
            for (int i = 0; i < size; i++)
                line[i] = rows[i][j];
            transform_input(tile, line, transformed);
            KILN_UNROLL
            for (int i = 0; i < size; i++) {
                float *place = to + (i * size + j) * stride;
                rounds ? store_int16(place + channel / 2, transformed[i]) : vstore(place + channel, transformed[i]);
            }
        }
    }
}

/* Transforms one panel of one tile's products, whose places are `stride` apart, to pixels. */
KILN_INLINE void gather_tile(const int tile, const float *from, ptrdiff_t stride, float *pixels) {
    const int size = tile + 2;
    for (int channel = 0; channel < KILN_PANEL; channel += KILN_LANES) {
        vfloat rows[LARGEST_PATCH][LARGEST_PATCH], line[LARGEST_PATCH], transformed[LARGEST_PATCH];
        for (int i = 0; i < size; i++) {
            KILN_UNROLL
            for (int j = 0; j < size; j++)
                line[j] = vload(from + (i * size + j) * stride + channel);
            transform_output(tile, line, rows[i]);
        }
        for (int j = 0; j < tile; j++) {
            KILN_UNROLL
            for (int i = 0; i < size; i++)
                line[i] = rows[i][j];
            transform_output(tile, line, transformed);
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

static void finish_tiles(const kiln_winograd_layer *layer, kiln_range tiles, kiln_range panels, tile_store products) {
    _Alignas(KILN_CACHE_LINE) float pixels[4 * 4 * KILN_PANEL];
    const float *from = products.values;
    for (ptrdiff_t index = tiles.begin; index < tiles.end; index++) {
        const kiln_pixel corner = tile_corner(layer, index);
        for (ptrdiff_t panel = panels.begin; panel < panels.end; panel++, from += KILN_PANEL) {
            if (layer->tile == 2)
                gather_tile(2, from, products.place_stride, pixels);
            else
                gather_tile(4, from, products.place_stride, pixels);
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
    for (ptrdiff_t tile = tiles.begin; tile < tiles.end; tile++) {
        float *to = patches.values + (tile - tiles.begin) * patches.channels;
        const kiln_pixel corner = tile_corner(layer, tile);
        const ptrdiff_t stride = patches.place_stride;
        if (rounds)
            layer->tile == 2 ? scatter_patch(2, true, layer, corner, to, stride)
                             : scatter_patch(4, true, layer, corner, to, stride);
        else
            layer->tile == 2 ? scatter_patch(2, false, layer, corner, to, stride)
                             : scatter_patch(4, false, layer, corner, to, stride);
    }
    float *room = patches.values + (layer->tile + 2) * (layer->tile + 2) * patches.place_stride;
    for (ptrdiff_t first = panels.begin; first < panels.end; first += layer->block_panels) {
        const kiln_range some = {first, kiln_least(first + layer->block_panels, panels.end)};
        const tile_store products = store_tiles_at(room, tiles, (some.end - some.begin) * KILN_PANEL);
        multiply_places(layer, job->multiply, tiles, some, patches, products);
        finish_tiles(layer, tiles, some, products);
    }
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
