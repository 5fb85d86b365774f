#include "best_column.h"

#include "rows.h"

static float exact_score(const kiln_best_column_layer *layer, const float *x, ptrdiff_t column) {
    const kiln_weights *w = &layer->rounded;
    const float score = kiln_dot(x, layer->exact + column * w->depth, w->depth) + (w->bias ? w->bias[column] : 0);
    return score == score ? score : -__builtin_inff();
}

KILN_INLINE bool any_lane(vint mask) { return vsum_lanes((vfloat)(mask & (vint)vsplat(1))) != 0; }

/* The place of the largest estimate. Any place would do for the answer, but this one rules the most out. */
static ptrdiff_t likeliest_column(const float *estimates, ptrdiff_t columns) {
    const float peak = kiln_peak(estimates, columns);
    ptrdiff_t column = 0;
    while (column + KILN_LANES < columns && !any_lane(vload(estimates + column) >= peak))
        column += KILN_LANES;
    while (column + 1 < columns && estimates[column] < peak)
        column++;
    return column;
}

static int32_t settle_best_column(const kiln_best_column_layer *layer, const float *x, const float *estimates) {
    const ptrdiff_t columns = layer->rounded.columns;
    /* The term added makes up for squares that underflow. */
    const float length = __builtin_sqrtf(kiln_dot(x, x, layer->rounded.depth) + 1e-30f);
    ptrdiff_t best = likeliest_column(estimates, columns);
    float best_score = exact_score(layer, x, best);
    for (ptrdiff_t first = 0; first < columns; first += KILN_LANES) {
        const ptrdiff_t count = kiln_least(KILN_LANES, columns - first);
        const vfloat estimate = vload_first(estimates + first, count, 0);
        /* The last term is for the rounding of the bias's addition. An infinity or a NaN here rules nothing out. */
        const vfloat at_most = estimate + length * vload_first(layer->doubt + first, count, 0) + 1e-6f * vabs(estimate);
        if (!any_lane(~(at_most < best_score))) continue;
        for (ptrdiff_t column = first; column < first + count; column++) {
            if (at_most[column - first] < best_score) continue;
            const float score = exact_score(layer, x, column);
            if (score > best_score || (score == best_score && column < best)) {
                best = column;
                best_score = score;
            }
        }
    }
    return (int32_t)best;
}

KILN_API void kiln_best_column(const kiln_thread *thread, const kiln_best_column_layer *layer) {
    const ptrdiff_t depth = layer->rounded.depth, columns = layer->rounded.columns;
    float *x = thread->scratch + KILN_WIDEST_TILE * depth, *estimates = x + layer->block_rows * depth;
    for (ptrdiff_t first = 0; first < layer->rows; first += layer->block_rows) {
        const ptrdiff_t rows = kiln_least(layer->block_rows, layer->rows - first);
        for (ptrdiff_t i = 0; i < rows; i++)
            kiln_copy(x + i * depth, layer->x + (first + i) * layer->x_row, depth);
        const kiln_layer estimation = {
            .rows = {0, rows},
            .x = {x, depth},
            .y = {estimates, columns},
            .weights = layer->rounded,
            .multiply = kiln_multiply_block,
            .block_rows = kiln_round_up(rows, KILN_TILE_ROWS),
            .groups = 1,
            .x_step = 1,
        };
        kiln_dense(thread, &estimation);
        for (ptrdiff_t i = 0; i < rows; i++)
            layer->y[first + i] = settle_best_column(layer, x + i * depth, estimates + i * columns);
    }
}
