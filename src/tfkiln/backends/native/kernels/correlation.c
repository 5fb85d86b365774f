/* A row of the product's left operand is one channel under one tap. Its pieces are the lines of the image. */
#include "correlation.h"

enum { CORRELATED_ROWS = 120, CORRELATED_PIXELS = 256, CORRELATED_LINES = 32 };

/* How far each row's channel and tap are from the first pixel of a patch. */
static void find_row_offsets(const kiln_window *w, kiln_range rows, ptrdiff_t offsets[]) {
    for (ptrdiff_t row = rows.begin; row < rows.end; row++) {
        const ptrdiff_t tap = row / w->channels, line = tap / w->width.taps;
        const ptrdiff_t pixel = kiln_input_row(w, (kiln_pixel){0}, line / w->height.taps, line % w->height.taps);
        *offsets++ = (pixel + tap % w->width.taps * w->width.dilation) * w->channels + row % w->channels;
    }
}

/* Adds to `product->c` the products over the same few pixels of each of some lines. */
static void correlate_lines(const kiln_correlation_layer *layer, kiln_panel_product product, const ptrdiff_t offsets[],
                            kiln_range lines, kiln_range pixels, float *scratch) {
    const kiln_window *w = layer->window;
    kiln_piece *table = (kiln_piece *)(scratch + CORRELATED_PIXELS * KILN_WIDEST_TILE);
    const ptrdiff_t piece = pixels.end - pixels.begin, step = w->width.stride * w->channels;
    product.a = (kiln_left){.step = step, .table = table, .table_row = product.rows, .piece = piece};
    product.depth = (lines.end - lines.begin) * piece;
    product.b = scratch;
    product.b_panel = CORRELATED_PIXELS * KILN_PANEL;
    for (ptrdiff_t line = lines.begin; line < lines.end; line++) {
        const ptrdiff_t first = kiln_input_row(w, kiln_output_pixel(w, line * w->width.out), 0, 0);
        for (ptrdiff_t row = 0; row < product.rows; row++)
            *table++ = layer->x + (first * w->channels + pixels.begin * step + offsets[row]);
    }
    /* There are several lines only if they are whole, so the pixels are consecutive in the gradient. */
    const float *gradient = layer->gradient + (lines.begin * w->width.out + pixels.begin) * layer->columns;
    for (ptrdiff_t column = 0; column < layer->columns; column += KILN_TILE_COLUMNS) {
        product.columns = kiln_least(KILN_TILE_COLUMNS, layer->columns - column);
        for (ptrdiff_t at = 0; at < product.columns; at += KILN_PANEL)
            for (ptrdiff_t k = 0; k < product.depth; k++)
                kiln_fill_panel_row(scratch + at * CORRELATED_PIXELS + k * KILN_PANEL,
                                    gradient + k * layer->columns + column + at,
                                    kiln_least(KILN_PANEL, product.columns - at), 1);
        product.addend = product.c;
        kiln_multiply_panel(&product);
        product.c.values += product.columns;
    }
}

static void do_correlation_blocks(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end) {
    const kiln_correlation_layer *layer = job;
    const kiln_window *w = layer->window;
    const ptrdiff_t all_rows = kiln_tap_count(w) * w->channels, blocks = kiln_groups_of(all_rows, CORRELATED_ROWS);
    const ptrdiff_t across = w->width.out, all_lines = across ? w->batch * w->depth.out * w->height.out : 0;
    const ptrdiff_t together = kiln_most(1, kiln_least(CORRELATED_LINES, CORRELATED_PIXELS / kiln_most(across, 1)));
    for (ptrdiff_t index = begin; index < end; index++) {
        const kiln_range rows = kiln_share(all_rows, blocks, index % blocks);
        const kiln_range lines = kiln_share(all_lines, layer->parts, index / blocks);
        float *y = layer->y + (index / blocks * all_rows + rows.begin) * layer->columns;
        const kiln_panel_product product = {.rows = rows.end - rows.begin, .c = {y, layer->columns}};
        ptrdiff_t offsets[CORRELATED_ROWS];
        find_row_offsets(w, rows, offsets);
        memset(y, 0, product.rows * layer->columns * sizeof(float));
        for (ptrdiff_t line = lines.begin; line < lines.end; line += together)
            for (ptrdiff_t x = 0; x < across; x += CORRELATED_PIXELS)
                correlate_lines(layer, product, offsets, (kiln_range){line, kiln_least(line + together, lines.end)},
                                (kiln_range){x, kiln_least(x + CORRELATED_PIXELS, across)}, thread->scratch);
    }
}

KILN_API void kiln_correlate(const kiln_thread *thread, const kiln_correlation_layer *layer) {
    const ptrdiff_t rows = kiln_tap_count(layer->window) * layer->window->channels;
    const ptrdiff_t tasks = layer->parts * kiln_groups_of(rows, CORRELATED_ROWS);
    const double cycles = (double)kiln_output_pixels(layer->window) * rows * kiln_groups_of(layer->columns, KILN_PANEL);
    if (tasks) kiln_split(thread, do_correlation_blocks, layer, tasks, cycles / tasks);
}
