#include "winograd.h"

#include "patches.h"
#include "winograd_transforms.h"

enum { MOST_TILES = 48, MOST_COLUMNS = 4 * KILN_PANEL };
enum { MOST_PLACES = KILN_LARGEST_PATCH * KILN_LARGEST_PATCH, MOST_OUTPUTS = KILN_LARGEST_TILE * KILN_LARGEST_TILE };

/* Calls an inline function with the transform as a constant, for the forms that the model uses. */
#define WITH_TRANSFORM(form, function, ...)                                                                            \
    if (KILN_USES(KILN_F2_5) && form == KILN_F2_5) function((kiln_transform){1, 2, 6}, __VA_ARGS__);                   \
    if (KILN_USES(KILN_F3_4) && form == KILN_F3_4) function((kiln_transform){1, 3, 6}, __VA_ARGS__);                   \
    if (KILN_USES(KILN_F4_3) && form == KILN_F4_3) function((kiln_transform){1, 4, 6}, __VA_ARGS__);                   \
    if (KILN_USES(KILN_F5_2) && form == KILN_F5_2) function((kiln_transform){1, 5, 6}, __VA_ARGS__);                   \
    if (KILN_USES(KILN_F2X2_3X3) && form == KILN_F2X2_3X3) function((kiln_transform){2, 2, 4}, __VA_ARGS__);           \
    if (KILN_USES(KILN_F3X3_2X2) && form == KILN_F3X3_2X2) function((kiln_transform){2, 3, 4}, __VA_ARGS__);           \
    if (KILN_USES(KILN_F2X2_5X5) && form == KILN_F2X2_5X5) function((kiln_transform){2, 2, 6}, __VA_ARGS__);           \
    if (KILN_USES(KILN_F3X3_4X4) && form == KILN_F3X3_4X4) function((kiln_transform){2, 3, 6}, __VA_ARGS__);           \
    if (KILN_USES(KILN_F4X4_3X3) && form == KILN_F4X4_3X3) function((kiln_transform){2, 4, 6}, __VA_ARGS__);           \
    if (KILN_USES(KILN_F5X5_2X2) && form == KILN_F5X5_2X2) function((kiln_transform){2, 5, 6}, __VA_ARGS__);

/* Geometry */

static int patch_size(kiln_winograd_axis cut) { return cut.tile + cut.taps - 1; }
static int places_of(const kiln_winograd_layer *layer) { return patch_size(layer->height) * patch_size(layer->width); }
static ptrdiff_t output_pitch(const kiln_axis *axis, kiln_winograd_axis cut) {
    return cut.tile > 1 ? axis->dilation : 1;
}

static ptrdiff_t tiles_along(const kiln_axis *axis, kiln_winograd_axis cut) {
    const ptrdiff_t pitch = output_pitch(axis, cut), whole = axis->out / (cut.tile * pitch);
    return whole * pitch + kiln_least(pitch, axis->out - whole * cut.tile * pitch);
}

static ptrdiff_t first_output(const kiln_axis *axis, kiln_winograd_axis cut, ptrdiff_t tile) {
    const ptrdiff_t pitch = output_pitch(axis, cut);
    return pitch == 1 ? tile * cut.tile : tile / pitch * cut.tile * pitch + tile % pitch;
}

static ptrdiff_t first_tap(const kiln_axis *axis, kiln_winograd_axis cut, int sheet) {
    if (sheet == 0 || cut.tile == 1) return sheet;
    return sheet / axis->stride * cut.taps * axis->stride + sheet % axis->stride;
}

/* A tile's first output, and how many of its outputs exist. */
typedef struct {
    kiln_pixel corner;
    int down, across;
} output_tile;

/* `numbers` counts tiles, where a pixel counts pixels. */
static output_tile tile_at(const kiln_winograd_layer *layer, kiln_pixel numbers) {
    const kiln_window *w = layer->direct.window;
    const ptrdiff_t y = first_output(&w->height, layer->height, numbers.y),
                    x = first_output(&w->width, layer->width, numbers.x);
    output_tile tile = {{numbers.image, numbers.z, y, x}, layer->height.tile, layer->width.tile};
    while (y + (tile.down - 1) * output_pitch(&w->height, layer->height) >= w->height.out)
        tile.down--;
    while (x + (tile.across - 1) * output_pitch(&w->width, layer->width) >= w->width.out)
        tile.across--;
    return tile;
}

static ptrdiff_t output_row(const kiln_winograd_layer *layer, const output_tile *tile, int i, int j) {
    const kiln_window *w = layer->direct.window;
    return kiln_output_index(w, tile->corner) + i * w->height.dilation * w->width.out + j * w->width.dilation;
}

/* Where each pixel of one sheet's patch is. Those in the padding are `zeros`. */
static void find_patch(const kiln_winograd_layer *layer, kiln_pixel corner, kiln_pixel sheet, const float *zeros,
                       const float *pixels[]) {
    const kiln_window *w = layer->direct.window;
    const ptrdiff_t y_tap = first_tap(&w->height, layer->height, sheet.y),
                    x_tap = first_tap(&w->width, layer->width, sheet.x);
    const ptrdiff_t left = kiln_tap_position(&w->width, corner.x, x_tap), pitch = w->width.stride * w->width.dilation;
    const kiln_matrix x = layer->direct.x;
    for (int i = 0, across = patch_size(layer->width); i < patch_size(layer->height); i++) {
        const ptrdiff_t tap = y_tap + i * w->height.stride, line = kiln_input_row(w, corner, sheet.z, tap);
        const bool inside = kiln_is_inside(&w->depth, corner.z, sheet.z) && kiln_is_inside(&w->height, corner.y, tap);
        const size_t width = inside ? w->width.in : 0;
        for (ptrdiff_t j = 0, at = left; j < across; j++, at += pitch)
            *pixels++ = (size_t)at < width ? kiln_element(x, line + at, 0) : zeros;
    }
}

/* From pixels to places */

/* Transforms all the channels of one patch, whose places are written `stride` apart. Adds each pixel's weighted squares
 * to its `energies`. */
KILN_INLINE void scatter_patch(const kiln_transform t, const kiln_winograd_layer *layer, const float *const pixels[],
                               float *to, ptrdiff_t stride, vfloat energies[]) {
    const size_t next_patch =
        layer->width.tile * layer->direct.window->width.stride * layer->direct.x.row * sizeof(float);
    for (ptrdiff_t next = 0, channels = layer->direct.window->channels; next < channels; next += KILN_LANES) {
        const ptrdiff_t channel = kiln_least(next, channels - KILN_LANES); /* The last vector may overlap. */
        const vfloat weight = vload(layer->channel_weights + channel);
        vfloat rows[KILN_LARGEST_PATCH][KILN_LARGEST_PATCH], line[KILN_LARGEST_PATCH], column[KILN_LARGEST_PATCH];
        for (int i = 0; i < (t.axes == 2 ? t.size : 1); i++) {
            KILN_UNROLL
            for (int j = 0; j < t.size; j++) {
                line[j] = vload(pixels[i * t.size + j] + channel);
                if (j >= t.size - t.tile)
                    __builtin_prefetch((void *)((uintptr_t)(pixels[i * t.size + j] + channel) + next_patch));
                energies[i * t.size + j] += line[j] * weight * line[j];
            }
            kiln_transform_input(t, line, rows[i]);
        }
        if (t.axes == 1) {
            KILN_UNROLL
            for (int j = 0; j < t.size; j++)
                vstore(to + j * stride + channel, rows[0][j]);
        }
        for (int j = 0; t.axes == 2 && j < t.size; j++) {
            KILN_UNROLL
            for (int i = 0; i < t.size; i++)
                line[i] = rows[i][j];
            kiln_transform_input(t, line, column);
            KILN_UNROLL
            for (int i = 0; i < t.size; i++)
                vstore(to + (i * t.size + j) * stride + channel, column[i]);
        }
    }
}

/* Whether no part of a patch is so much larger than what one output sees that its rounding error would show there. A
 * window's last tap is left out, since in some sheets it is beyond the filter. Taking each lane's least errs on the
 * safe side. */
KILN_INLINE bool is_even(const kiln_transform t, const output_tile *tile, const vfloat energies[]) {
    const int taps = t.size - t.tile + 1, seen = taps > 2 ? taps - 1 : taps;
    const int lines = t.axes == 2 ? t.size : 1, down = t.axes == 2 ? tile->down : 1;
    const int across = t.axes == 2 ? tile->across : tile->down * tile->across;
    const int windows = t.axes == 2 ? t.tile : 1, seen_lines = t.axes == 2 ? seen : 1;
    vfloat total = vsplat(0), least = vsplat(__builtin_inff());
    KILN_UNROLL
    for (int i = 0; i < lines * t.size; i++)
        total += energies[i];
    for (int j = 0; j < across; j++) {
        vfloat runs[KILN_LARGEST_PATCH];
        KILN_UNROLL
        for (int i = 0; i < lines * seen; i++) {
            const vfloat energy = energies[i / seen * t.size + j + i % seen];
            runs[i / seen] = i % seen ? runs[i / seen] + energy : energy;
        }
        KILN_UNROLL
        for (int i = 0; i < windows; i++) {
            vfloat window = runs[i];
            KILN_UNROLL
            for (int k = 1; k < seen_lines; k++)
                window += runs[i + k];
            if (i < down) least = vat_most(least, window);
        }
    }
    const float whole = vsum_lanes(total), part = vsum_lanes(least);
    return part > 1e-30f && whole < 1e36f && whole < 0x1p13f * part;
}

/* Transforms every sheet of a tile's patch, and says whether the result may be used. */
KILN_INLINE void scatter_tile(const kiln_transform t, const kiln_winograd_layer *layer, const output_tile *tile,
                              const float *zeros, float *to, ptrdiff_t stride, bool *is_usable) {
    const kiln_window *w = layer->direct.window;
    const int places = t.axes == 2 ? t.size * t.size : t.size;
    vfloat energies[MOST_PLACES];
    KILN_UNROLL
    for (int i = 0; i < places; i++)
        energies[i] = vsplat(0);
    for (kiln_pixel sheet = {0}; sheet.z < w->depth.taps; sheet.z++) {
        for (sheet.y = 0; sheet.y < layer->height.sheets; sheet.y++) {
            for (sheet.x = 0; sheet.x < layer->width.sheets; sheet.x++, to += w->channels) {
                const float *pixels[MOST_PLACES];
                find_patch(layer, tile->corner, sheet, zeros, pixels);
                scatter_patch(t, layer, pixels, to, stride, energies);
            }
        }
    }
    *is_usable = is_even(t, tile, energies);
}

/* From places to pixels */

typedef float tile_outputs[MOST_OUTPUTS][MOST_COLUMNS];

/* Transforms some columns of one tile's products, whose places are `stride` apart. */
KILN_INLINE void gather_tile(const kiln_transform t, const float *from, ptrdiff_t stride, ptrdiff_t columns,
                             tile_outputs outputs) {
    for (ptrdiff_t at = 0; at < columns; at += KILN_LANES) {
        vfloat rows[KILN_LARGEST_PATCH][KILN_LARGEST_TILE], line[KILN_LARGEST_PATCH], column[KILN_LARGEST_TILE];
        for (int i = 0; i < (t.axes == 2 ? t.size : 1); i++) {
            KILN_UNROLL
            for (int j = 0; j < t.size; j++)
                line[j] = vload(from + (i * t.size + j) * stride + at);
            kiln_transform_output(t, line, rows[i]);
        }
        if (t.axes == 1) {
            KILN_UNROLL
            for (int j = 0; j < t.tile; j++)
                vstore(outputs[j] + at, rows[0][j]);
        }
        for (int j = 0; t.axes == 2 && j < t.tile; j++) {
            KILN_UNROLL
            for (int i = 0; i < t.size; i++)
                line[i] = rows[i][j];
            kiln_transform_output(t, line, column);
            KILN_UNROLL
            for (int i = 0; i < t.tile; i++)
                vstore(outputs[i * t.tile + j] + at, column[i]);
        }
    }
}

/* Takes some columns of a tile through the layer's epilogue to their place in y. */
static void finish_tile(const kiln_winograd_layer *layer, const output_tile *tile, kiln_range columns,
                        tile_outputs outputs) {
    static const float no_bias[MOST_COLUMNS];
    const kiln_layer *direct = &layer->direct;
    const float *bias = direct->weights.bias ? direct->weights.bias + columns.begin : no_bias;
    const vfloat low = vsplat(direct->clamp.applies ? direct->clamp.low : -__builtin_inff());
    const vfloat high = vsplat(direct->clamp.applies ? direct->clamp.high : __builtin_inff());
    const ptrdiff_t count = columns.end - columns.begin, pitch = direct->window->width.dilation;
    for (int i = 0; i < tile->down; i++) {
        const ptrdiff_t first = output_row(layer, tile, i, 0);
        for (int j = 0; j < tile->across; j++) {
            const ptrdiff_t row = first + j * pitch;
            const float *from = outputs[i * layer->width.tile + j];
            const float *addend = direct->addend.values ? kiln_element(direct->addend, row, columns.begin) : NULL;
            float *y = kiln_element(direct->y, row, columns.begin);
            for (ptrdiff_t at = 0; at < count; at += KILN_LANES) {
                if (at % KILN_PANEL == 0) { /* For the next tile. */
                    __builtin_prefetch(y + at + tile->across * direct->y.row, 1);
                    if (addend) __builtin_prefetch(addend + at + tile->across * direct->addend.row);
                }
                vfloat sum = vload(from + at) + vload(bias + at);
                if (addend) sum += vload_first(addend + at, count - at, 0);
                vstore_first(y + at, vat_most(vat_least(sum, low), high), count - at);
            }
            if (pitch > 1) kiln_apply(&direct->map, (kiln_range){row, row + 1}, columns, y, direct->y.row);
        }
        if (pitch == 1) {
            float *y = kiln_element(direct->y, first, columns.begin);
            kiln_apply(&direct->map, (kiln_range){first, first + tile->across}, columns, y, direct->y.row);
        }
    }
}

static kiln_range columns_of(const kiln_winograd_layer *layer, kiln_range panels) {
    return (kiln_range){panels.begin * KILN_PANEL, kiln_least(panels.end * KILN_PANEL, layer->transformed.columns)};
}

/* The tile as a product of its pixels' patches, which are gathered in `room`. */
static void convolve_directly(const kiln_winograd_layer *layer, const output_tile *tile, kiln_range panels,
                              float *room) {
    kiln_weights weights = layer->direct.weights;
    weights.columns = kiln_round_up(weights.columns, KILN_PANEL);
    weights.bias = NULL;
    const int across = layer->width.tile, rows = (tile->down - 1) * across + tile->across;
    for (int i = 0; i < rows; i++) {
        const ptrdiff_t row = output_row(layer, tile, i / across, kiln_least(i % across, tile->across - 1));
        kiln_copy_patches(&layer->direct, 0, (kiln_range){row, row + 1}, room + i * weights.depth);
    }
    _Alignas(KILN_CACHE_LINE) tile_outputs outputs;
    for (ptrdiff_t first = panels.begin; first < panels.end; first += layer->block_panels) {
        const kiln_range some = {first, kiln_least(first + layer->block_panels, panels.end)};
        kiln_multiply_block(&(kiln_block_product){
            .weights = &weights,
            .panels = some,
            .rows = rows,
            .a = kiln_plain_rows(room, weights.depth),
            .c = {outputs[0], MOST_COLUMNS},
        });
        finish_tile(layer, tile, columns_of(layer, some), outputs);
    }
}

/* Blocks of tiles */

/* Transformed tiles are kept as [place][tile][channel]. An odd line between places spreads them over the cache's sets.
 */
typedef struct {
    float *values;
    ptrdiff_t channels, place_stride;
} tile_store;

static tile_store store_tiles_at(float *values, ptrdiff_t tiles, ptrdiff_t channels) {
    return (tile_store){values, channels, (kiln_groups_of(tiles * channels, KILN_PANEL) | 1) * KILN_PANEL};
}

static void multiply_places(const kiln_winograd_layer *layer, ptrdiff_t tiles, kiln_range panels, tile_store patches,
                            tile_store products) {
    kiln_weights matrix = layer->transformed;
    matrix.columns = kiln_round_up(matrix.columns, KILN_TILE_COLUMNS / 2);
    for (int place = 0, places = places_of(layer); place < places; place++) {
        const void *next = kiln_panel_at(&matrix, kiln_panel_count(&matrix));
        kiln_multiply_block(&(kiln_block_product){
            .weights = &matrix,
            .panels = panels,
            .rows = tiles,
            .a = kiln_plain_rows(patches.values + place * patches.place_stride, patches.channels),
            .c = {products.values + place * products.place_stride, products.channels},
            .upcoming = place + 1 < places ? (const char *)next + panels.begin * matrix.panel_bytes : NULL,
        });
        matrix.panels = next;
    }
}

typedef struct {
    const kiln_winograd_layer *layer;
    kiln_window tiling; /* Its outputs are tiles. */
    kiln_grid grid;
} winograd_job;

static void do_winograd_block(const kiln_thread *thread, const void *untyped, ptrdiff_t index) {
    const winograd_job *job = untyped;
    const kiln_winograd_layer *layer = job->layer;
    const kiln_range tiles =
        kiln_share(kiln_output_pixels(&job->tiling), job->grid.row_parts, index % job->grid.row_parts);
    const kiln_range panels =
        kiln_share(kiln_panel_count(&layer->transformed), job->grid.column_parts, index / job->grid.row_parts);

    const ptrdiff_t channels = layer->direct.window->channels;
    const float *zeros = memset(thread->scratch, 0, channels * sizeof(float));
    float *room = thread->scratch + kiln_round_up(channels, KILN_PANEL);
    const ptrdiff_t depth = layer->transformed.depth;
    const tile_store patches = store_tiles_at(room, tiles.end - tiles.begin, depth);
    output_tile even[MOST_TILES], uneven[MOST_TILES];
    ptrdiff_t evens = 0, unevens = 0;
    kiln_pixel numbers = kiln_output_pixel(&job->tiling, tiles.begin);
    for (ptrdiff_t i = tiles.begin; i < tiles.end; i++) {
        const output_tile tile = tile_at(layer, numbers);
        bool is_usable = false;
        WITH_TRANSFORM(layer->form, scatter_tile, layer, &tile, zeros, room + evens * depth, patches.place_stride,
                       &is_usable)
        if (is_usable)
            even[evens++] = tile;
        else
            uneven[unevens++] = tile;
        if (++numbers.x == job->tiling.width.out) numbers = kiln_next_line(&job->tiling, numbers);
    }
    for (ptrdiff_t first = panels.begin; evens && first < panels.end; first += layer->block_panels) {
        const kiln_range some = {first, kiln_least(first + layer->block_panels, panels.end)};
        const kiln_range columns = columns_of(layer, some);
        const tile_store products =
            store_tiles_at(room + places_of(layer) * patches.place_stride, evens, (some.end - some.begin) * KILN_PANEL);
        multiply_places(layer, evens, some, patches, products);
        for (ptrdiff_t i = 0; i < evens; i++) {
            _Alignas(KILN_CACHE_LINE) tile_outputs outputs;
            const float *from = products.values + i * products.channels;
            WITH_TRANSFORM(layer->form, gather_tile, from, products.place_stride, columns.end - columns.begin, outputs)
            finish_tile(layer, &even[i], columns, outputs);
        }
    }
    for (ptrdiff_t i = 0; i < unevens; i++)
        convolve_directly(layer, &uneven[i], panels, room);
}

/* With fewer rows than a tile of a product has, the time is that of reading the weights. */
static double product_cycles(ptrdiff_t rows, const kiln_weights *weights) {
    return (double)kiln_most(rows, 6) * weights->depth * kiln_panel_count(weights);
}

KILN_API void kiln_winograd(const kiln_thread *thread, const kiln_winograd_layer *layer) {
    const kiln_window *w = layer->direct.window;
    winograd_job job = {.layer = layer, .tiling = *w};
    job.tiling.height.out = tiles_along(&w->height, layer->height);
    job.tiling.width.out = tiles_along(&w->width, layer->width);
    const ptrdiff_t tiles = kiln_output_pixels(&job.tiling), panels = kiln_panel_count(&layer->transformed);
    if (tiles == 0) return;
    const double cycles = 1.2 * places_of(layer) * product_cycles(tiles, &layer->transformed);
    if (layer->direct.weights.panels && cycles > product_cycles(kiln_output_pixels(w), &layer->direct.weights)) {
        kiln_dense(thread, &layer->direct);
        return;
    }
    const int threads = kiln_threads_for(thread, cycles / 2);
    /* Threads that share tiles each transform them, so tiles are shared out as soon as there are blocks enough. */
    const ptrdiff_t blocks = kiln_groups_of(tiles, layer->block_tiles);
    const bool by_tiles = blocks >= threads || (tiles >= 12 * threads && panels <= 4);
    job.grid = by_tiles ? (kiln_grid){kiln_least(tiles, kiln_round_up(blocks, threads)), 1}
                        : (kiln_grid){blocks, kiln_least(panels, kiln_groups_of(threads, blocks))};
    kiln_run(thread, do_winograd_block, &job, job.grid.row_parts * job.grid.column_parts);
}

#undef WITH_TRANSFORM
