#include "patches.h"

enum { FEWEST_CHANNELS_IN_A_PIECE = 32 };

/* Copies the taps of one line of a patch that are not in the padding. `line` is at the left edge of the image. */
KILN_INLINE void copy_patch_line(const kiln_layer *layer, ptrdiff_t channels, const float *line, ptrdiff_t out,
                                 float *to) {
    const kiln_axis *width = &layer->window->width;
    const kiln_range taps = kiln_taps_inside(width, out);
    const ptrdiff_t together = width->dilation == 1 && layer->x.row == channels ? taps.end - taps.begin : 1;
    for (ptrdiff_t tap = taps.begin; tap < taps.end; tap += together)
        kiln_copy(to + tap * channels, line + kiln_tap_position(width, out, tap) * layer->x.row, together * channels);
}

/* Where a line of the window is in the image, or NULL if it is in the padding. */
KILN_INLINE const float *find_line(const kiln_layer *layer, ptrdiff_t group, kiln_pixel out, ptrdiff_t z, ptrdiff_t y) {
    const kiln_window *w = layer->window;
    if (!kiln_is_inside(&w->depth, out.z, z) || !kiln_is_inside(&w->height, out.y, y)) return NULL;
    return kiln_element(layer->x, kiln_input_row(w, out, z, y), group * layer->x_group);
}

KILN_API void kiln_copy_patches(const kiln_layer *layer, ptrdiff_t group, kiln_range rows, float *to) {
    const kiln_window *w = layer->window;
    const ptrdiff_t channels = w->channels / layer->groups, line_size = w->width.taps * channels;
    const kiln_range whole = kiln_outputs_inside(&w->width, 0, w->width.taps - 1);
    kiln_pixel out = kiln_output_pixel(w, rows.begin);
    for (ptrdiff_t row = rows.begin; row < rows.end; row++) {
        for (ptrdiff_t z = 0; z < w->depth.taps; z++) {
            for (ptrdiff_t y = 0; y < w->height.taps; y++, to += line_size) {
                const float *line = find_line(layer, group, out, z, y);
                if (!line || out.x < whole.begin || out.x >= whole.end) memset(to, 0, line_size * sizeof(float));
                if (line) copy_patch_line(layer, channels, line, out.x, to);
            }
        }
        if (++out.x == w->width.out) out = kiln_next_line(w, out);
    }
}

typedef struct {
    const kiln_layer *layer;
    ptrdiff_t channels, piece;
    bool by_lines;
    const float *zeros;
    float *copies; /* Where the next goes. */
} piece_finder;

KILN_INLINE const float *edge_piece(piece_finder *finder, const float *line, ptrdiff_t out) {
    if (!line || !finder->by_lines) return finder->zeros;
    float *copy = finder->copies;
    for (ptrdiff_t at = 0; at < finder->piece; at += KILN_LANES) {
        vstore(copy + at, vsplat(0));
        KILN_PIN(copy); /* Or the compiler would call memset, which takes longer than all the rest. */
    }
    copy_patch_line(finder->layer, finder->channels, line, out, copy);
    finder->copies += finder->piece;
    return copy;
}

KILN_API kiln_left kiln_find_patches(const kiln_layer *layer, ptrdiff_t group, kiln_range rows, float **room) {
    const kiln_window *w = layer->window;
    const kiln_axis width = w->width;
    const ptrdiff_t channels = w->channels / layer->groups, count = rows.end - rows.begin;
    const bool by_lines = width.dilation == 1 && layer->x.row == channels && channels < FEWEST_CHANNELS_IN_A_PIECE;
    const ptrdiff_t taps_in_piece = by_lines ? width.taps : 1, piece = taps_in_piece * channels;
    const ptrdiff_t pieces_in_line = by_lines ? 1 : width.taps, step = width.stride * layer->x.row;

    kiln_piece *const table = (kiln_piece *)*room;
    float *const zeros = *room + kiln_round_up(2 * w->depth.taps * w->height.taps * pieces_in_line * count, KILN_PANEL);
    memset(zeros, 0, piece * sizeof(float));
    piece_finder finder = {layer, channels, piece, by_lines, zeros, zeros + piece};
    const kiln_pixel first = kiln_output_pixel(w, rows.begin);
    for (ptrdiff_t tap = 0; tap < pieces_in_line; tap++) {
        const kiln_range inside = kiln_outputs_inside(&width, tap, tap + taps_in_piece - 1);
        kiln_pixel out = first;
        for (ptrdiff_t done = 0; done < count; done += width.out - out.x, out = kiln_next_line(w, out)) {
            const ptrdiff_t end = kiln_least(width.out, out.x + count - done);
            kiln_piece *entries = table + tap * count + done;
            for (ptrdiff_t z = 0; z < w->depth.taps; z++) {
                for (ptrdiff_t y = 0; y < w->height.taps; y++, entries += pieces_in_line * count) {
                    const float *line = find_line(layer, group, out, z, y);
                    kiln_piece *entry = entries;
                    ptrdiff_t x = out.x;
                    for (; x < kiln_least(inside.begin, end); x++)
                        *entry++ = edge_piece(&finder, line, x);
                    ptrdiff_t at = kiln_tap_position(&width, x, tap) * layer->x.row;
                    for (const ptrdiff_t last = line ? kiln_least(inside.end, end) : 0; x < last; x++, at += step)
                        *entry++ = line + at;
                    for (; x < end; x++)
                        *entry++ = edge_piece(&finder, line, x);
                }
            }
        }
    }
    *room += kiln_round_up(finder.copies - *room, KILN_PANEL);
    return (kiln_left){.step = 1, .table = table, .table_row = count, .piece = piece};
}
