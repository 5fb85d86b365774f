#include "dense.h"

#include "patches.h"

typedef struct {
    const kiln_layer *layer;
    kiln_grid grid; /* Of each group. */
} dense_job;

static void multiply_rows(const kiln_layer *layer, ptrdiff_t group, kiln_range rows, kiln_block_product *product,
                          float *scratch) {
    product->room = scratch;
    if (!layer->window) {
        const float *x = kiln_element(layer->x, rows.begin, group * layer->x_group);
        product->a = (kiln_left){.values = x, .row = layer->x.row, .step = layer->x_step};
    } else if (product->rows <= KILN_STREAMED_ROWS) {
        kiln_copy_patches(layer, group, rows, scratch);
        product->a = kiln_plain_rows(scratch, layer->weights.depth);
        product->room += kiln_round_up(product->rows * layer->weights.depth, KILN_PANEL);
    } else {
        product->a = kiln_find_patches(layer, group, rows, &product->room);
    }
    layer->multiply(product);
}

static void multiply_share(const dense_job *job, ptrdiff_t group, kiln_range rows, kiln_range panels, float *scratch) {
    const kiln_layer *layer = job->layer;
    kiln_weights weights = layer->weights;
    const ptrdiff_t panel_count = kiln_panel_count(&weights);
    weights.panels = (const char *)weights.panels + group * layer->weights_group_bytes;
    if (weights.bias && !layer->is_stack) weights.bias += group * panel_count * KILN_PANEL;
    const ptrdiff_t row = rows.begin + (layer->is_stack ? group * layer->rows.end : 0);
    const ptrdiff_t column = panels.begin * KILN_PANEL + (layer->is_stack ? 0 : group * weights.columns);
    kiln_block_product product = {
        .weights = &weights,
        .panels = panels,
        .rows = rows.end - rows.begin,
        .addend = {layer->addend.values ? kiln_element(layer->addend, row, column) : NULL, layer->addend.row},
        .c = {kiln_element(layer->y, row, column), layer->y.row},
        .clamp = layer->clamp,
        .map = layer->map.function ? &layer->map : NULL,
        .first_row = row,
        .first_column = column,
        .upcoming = panels.end < panel_count ? NULL : weights.panels,
    };
    multiply_rows(layer, group, rows, &product, scratch);
}

static void do_dense_block(const kiln_thread *thread, const void *untyped, ptrdiff_t index) {
    const dense_job *job = untyped;
    const kiln_layer *layer = job->layer;
    const kiln_grid grid = job->grid;
    const ptrdiff_t band = index / grid.column_parts, count = layer->rows.end - layer->rows.begin;
    /* Groups of channels share cache lines, so the same rows of each are neighbours among the tasks. */
    const ptrdiff_t group = layer->is_stack ? band / grid.row_parts : band % layer->groups;
    const ptrdiff_t part = layer->is_stack ? band % grid.row_parts : band / layer->groups;
    const kiln_range rows = kiln_share_of(layer->rows, grid.row_parts, part, KILN_TILE_ROWS);
    const kiln_range panels = kiln_share_of((kiln_range){0, kiln_panel_count(&layer->weights)}, grid.column_parts,
                                            index % grid.column_parts, kiln_streams_for(count));
    if (rows.begin < rows.end && panels.begin < panels.end) multiply_share(job, group, rows, panels, thread->scratch);
}

static void do_dense_blocks(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end) {
    for (ptrdiff_t index = begin; index < end; index++)
        do_dense_block(thread, job, index);
}

/* Threads share out rows if each gets enough of them: the layers before and after are likely to do the same, and
 * results are slow to move between cores. With fewer, they share out columns, so that the weights are read once. */
static kiln_grid plan_grid(const kiln_layer *layer, int threads) {
    const ptrdiff_t rows = layer->rows.end - layer->rows.begin, panels = kiln_panel_count(&layer->weights);
    const ptrdiff_t tiles = kiln_groups_of(rows, KILN_TILE_ROWS);
    const ptrdiff_t blocks = kiln_groups_of(tiles, layer->block_rows / KILN_TILE_ROWS);
    if (threads == 1) return (kiln_grid){blocks, 1};
    if (rows < threads * kiln_least_share(panels * layer->weights.panel_bytes) && threads <= panels)
        return (kiln_grid){blocks, threads};
    const ptrdiff_t row_parts = kiln_least(kiln_round_up(blocks, threads), tiles);
    return (kiln_grid){row_parts, kiln_least(panels, kiln_groups_of(threads, row_parts))};
}

KILN_API void kiln_dense(const kiln_thread *thread, const kiln_layer *layer) {
    const ptrdiff_t rows = layer->rows.end - layer->rows.begin, panels = kiln_panel_count(&layer->weights);
    if (rows == 0 || panels == 0 || layer->groups == 0) return;
    /* A row of a panel takes about a cycle to multiply, and two to fetch. */
    const double cycles =
        (rows + 1.0) * (layer->weights.depth + (layer->map.function ? 16 : 2)) * panels * layer->groups;
    const int threads = kiln_threads_for(thread, cycles);
    if (threads == 1 && layer->groups == 1 && rows <= layer->block_rows) {
        multiply_share(&(dense_job){.layer = layer}, 0, layer->rows, (kiln_range){0, panels}, thread->scratch);
        return;
    }
    const bool has_many_groups = layer->groups >= 4 * threads;
    kiln_grid grid = plan_grid(layer, has_many_groups ? 1 : threads);
    const ptrdiff_t tasks = grid.row_parts * grid.column_parts * layer->groups;
    if (threads == 1 || has_many_groups) {
        kiln_split(thread, do_dense_blocks, &(dense_job){layer, grid}, tasks, cycles / tasks);
        return;
    }
    /* Where no task has rows to prepare, long ones are cut finer, so that a slow thread holds up less. */
    const ptrdiff_t least_panels = rows > KILN_STREAMED_ROWS ? 4 : 8 * KILN_MOST_STREAMS;
    const bool prepares = layer->window || layer->multiply != kiln_multiply_block;
    const ptrdiff_t finer = prepares ? 1 : kiln_least(cycles / (4e4 * tasks), 12 * threads / tasks);
    grid.column_parts *= kiln_most(1, kiln_least(finer, panels / (least_panels * grid.column_parts)));
    kiln_run(thread, do_dense_block, &(dense_job){layer, grid}, grid.row_parts * grid.column_parts * layer->groups);
}
