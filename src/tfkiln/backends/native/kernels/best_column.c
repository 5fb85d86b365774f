#include "best_column.h"

#include "rows.h"

static float exact_score(const kiln_best_column_layer *layer, const float *x, ptrdiff_t column) {
    const kiln_weights *w = &layer->rounded;
    return kiln_dot(x, layer->exact + column * w->depth, w->depth) + (w->bias ? w->bias[column] : 0);
}

static float ordered_score(const kiln_best_column_layer *layer, const float *x, ptrdiff_t column) {
    const float score = exact_score(layer, x, column);
    return score == score ? score : -__builtin_inff();
}

/* The term added makes up for squares that underflow. */
static float length_of(const float *x, ptrdiff_t depth) { return __builtin_sqrtf(kiln_dot(x, x, depth) + 1e-30f); }

/* How far a true result may lie from its estimate. The last term is for the rounding of the bias's addition. */
KILN_INLINE vfloat margin(vfloat estimate, vfloat doubt, float length) {
    return length * doubt + 1e-6f * vabs(estimate);
}

static void estimate_rows(const kiln_thread *thread, const kiln_best_column_layer *layer, kiln_matrix x, ptrdiff_t rows,
                          float *y) {
    const kiln_layer estimation = {
        .rows = {0, rows},
        .x = x,
        .y = {y, layer->rounded.columns},
        .weights = layer->rounded,
        .multiply = kiln_multiply_block,
        .block_rows = 60,
        .groups = 1,
        .x_step = 1,
    };
    kiln_dense(thread, &estimation);
}

KILN_INLINE bool any_lane(vint mask) {
#if KILN_AVX
    return __builtin_ia32_movmskps256((vfloat)mask);
#else
    return vsum_lanes((vfloat)(mask & (vint)vsplat(1))) != 0;
#endif
}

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
    const float length = length_of(x, layer->rounded.depth);
    ptrdiff_t best = likeliest_column(estimates, columns);
    float best_score = ordered_score(layer, x, best);
    for (ptrdiff_t first = 0; first < columns; first += KILN_LANES) {
        const ptrdiff_t count = kiln_least(KILN_LANES, columns - first);
        const vfloat estimate = vload_first(estimates + first, count, 0);
        /* An infinity or a NaN here rules nothing out. */
        const vfloat at_most = estimate + margin(estimate, vload_first(layer->doubt + first, count, 0), length);
        if (!any_lane(~(at_most < best_score))) continue;
        for (ptrdiff_t column = first; column < first + count; column++) {
            if (at_most[column - first] < best_score) continue;
            const float score = ordered_score(layer, x, column);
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
        estimate_rows(thread, layer, (kiln_matrix){x, depth}, rows, estimates);
        for (ptrdiff_t i = 0; i < rows; i++)
            layer->y[first + i] = settle_best_column(layer, x + i * depth, estimates + i * columns);
    }
}

/* Reorders `numbers` as far as it takes to find the one with so many above it. None is NaN. */
static float nth_largest(float *numbers, ptrdiff_t count, ptrdiff_t above) {
    for (ptrdiff_t low = 0, high = count - 1; low < high;) {
        const float pivot = numbers[above];
        ptrdiff_t i = low, j = high;
        while (i <= j) {
            while (numbers[i] > pivot)
                i++;
            while (numbers[j] < pivot)
                j--;
            if (i > j) break;
            const float swapped = numbers[i];
            numbers[i++] = numbers[j];
            numbers[j--] = swapped;
        }
        if (j < above) low = i;
        if (above < i) high = j;
    }
    return numbers[above];
}

/* A score that `count` columns are sure to reach. The row is cut into groups, and each puts its best column forward. */
static float assured_score(const kiln_best_scores_layer *layer, const float *scores, float length, float *bests) {
    const ptrdiff_t vectors = layer->product.rounded.columns / KILN_LANES;
    const ptrdiff_t runs = kiln_groups_of(4 * layer->count, KILN_LANES);
    const float *doubt = layer->product.doubt;
    for (ptrdiff_t run = 0; run < runs; run++) {
        const kiln_range some = kiln_share(vectors, runs, run);
        vfloat best = vsplat(-__builtin_inff());
        for (ptrdiff_t at = some.begin * KILN_LANES; at < some.end * KILN_LANES; at += KILN_LANES) {
            const vfloat at_least = vload(scores + at) - margin(vload(scores + at), vload(doubt + at), length);
            best = vselect(at_least > best, at_least, best);
        }
        vstore(bests + run * KILN_LANES, best);
    }
    return nth_largest(bests, runs * KILN_LANES, layer->count - 1);
}

static void settle_best_scores(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end) {
    const kiln_best_scores_layer *layer = job;
    const kiln_best_column_layer *product = &layer->product;
    const ptrdiff_t columns = product->rounded.columns;
    for (ptrdiff_t row = begin; row < end; row++) {
        const float *x = product->x + row * product->x_row, length = length_of(x, product->rounded.depth);
        float *scores = layer->y + row * columns;
        const float assured = assured_score(layer, scores, length, thread->scratch);
        for (ptrdiff_t first = 0; first < columns; first += KILN_LANES) {
            const ptrdiff_t count = kiln_least(KILN_LANES, columns - first);
            const vfloat estimate = vload_first(scores + first, count, 0);
            const vfloat at_most = estimate + margin(estimate, vload_first(product->doubt + first, count, 0), length);
            if (!any_lane(~(at_most < assured))) continue;
            for (ptrdiff_t lane = 0; lane < count; lane++)
                if (!(at_most[lane] < assured)) scores[first + lane] = exact_score(product, x, first + lane);
        }
    }
}

KILN_API void kiln_best_scores(const kiln_thread *thread, const kiln_best_scores_layer *layer) {
    const kiln_best_column_layer *product = &layer->product;
    estimate_rows(thread, product, (kiln_matrix){(float *)product->x, product->x_row}, product->rows, layer->y);
    kiln_split(thread, settle_best_scores, layer, product->rows, product->rounded.columns / 2.0);
}
