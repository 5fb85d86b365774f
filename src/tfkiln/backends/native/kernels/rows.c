#include "rows.h"

#include "vector_math.h"

/* Long sums are added up in pieces of this many terms, which keeps their rounding error small. */
enum { TERMS_PER_PIECE = 256 };
enum { SHORT_ROW = 24 };

KILN_API float kiln_peak(const float *x, ptrdiff_t count) {
    const float lowest = -__builtin_inff();
    vfloat peak = vsplat(lowest);
    for (ptrdiff_t i = 0; i < count; i += KILN_LANES)
        peak = vat_least(peak, vload_first(x + i, count - i, lowest));
    return vmax_lanes(peak);
}

KILN_API float kiln_exp_and_sum(float *y, const float *x, ptrdiff_t count, float peak) {
    vfloat total = vsplat(0);
    for (ptrdiff_t i = 0; i < count;) {
        vfloat piece = vsplat(0);
        for (const ptrdiff_t end = kiln_least(count, i + TERMS_PER_PIECE * KILN_LANES); i < end; i += KILN_LANES) {
            const vfloat power = vexp_quick(vload_first(x + i, count - i, -__builtin_inff()) - peak);
            vstore_first(y + i, power, count - i);
            piece += power;
        }
        total += piece;
    }
    return vsum_lanes(total);
}

/* A vector's worth of short rows, one in each lane, which spares the sums across lanes. */
static void soften_short_rows(const float *x, float *y, ptrdiff_t count) {
    vfloat columns[SHORT_ROW], peak = vsplat(-__builtin_inff()), total = vsplat(0);
    for (ptrdiff_t i = 0; i < count; i++) {
        vfloat column = {0};
        KILN_UNROLL
        for (int lane = 0; lane < KILN_LANES; lane++)
            column[lane] = x[lane * count + i];
        peak = vat_least(peak, columns[i] = column);
    }
    for (ptrdiff_t i = 0; i < count; i++)
        total += columns[i] = vexp_quick(columns[i] - peak);
    for (ptrdiff_t i = 0; i < count; i++) {
        const vfloat column = columns[i] * (1.0f / total);
        KILN_UNROLL
        for (int lane = 0; lane < KILN_LANES; lane++)
            y[lane * count + i] = column[lane];
    }
}

static void do_softmax_rows(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end) {
    (void)thread;
    const kiln_softmax_layer *layer = job;
    const ptrdiff_t count = layer->columns;
    for (; count <= SHORT_ROW && begin + KILN_LANES <= end; begin += KILN_LANES)
        soften_short_rows(layer->x + begin * count, layer->y + begin * count, count);
    for (ptrdiff_t row = begin; row < end; row++) {
        const float *x = layer->x + row * count;
        float *y = layer->y + row * count;
        const float scale = 1 / kiln_exp_and_sum(y, x, count, kiln_peak(x, count));
        for (ptrdiff_t i = 0; i < count; i += KILN_LANES)
            vstore_first(y + i, vload_first(y + i, count - i, 0) * scale, count - i);
    }
}

KILN_API void kiln_softmax(const kiln_thread *thread, const kiln_softmax_layer *layer) {
    kiln_split(thread, do_softmax_rows, layer, layer->rows, 50.0 + layer->columns);
}

/* The mean of x - centre, or of its square. */
KILN_INLINE float moment_about(const float *x, ptrdiff_t count, float centre, const bool squared) {
    enum { CHAINS = 4 };
    vfloat sums[CHAINS] = {{0}};
    ptrdiff_t i = 0;
    for (; i + CHAINS * KILN_LANES <= count; i += CHAINS * KILN_LANES) {
        KILN_UNROLL
        for (int chain = 0; chain < CHAINS; chain++) {
            const vfloat deviation = vload(x + i + chain * KILN_LANES) - centre;
            sums[chain] += squared ? deviation * deviation : deviation;
        }
    }
    for (; i < count; i += KILN_LANES) {
        const vfloat deviation = vload_first(x + i, count - i, centre) - centre;
        sums[0] += squared ? deviation * deviation : deviation;
    }
    return vsum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / (float)count;
}

static void do_layer_norm_rows(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end) {
    (void)thread;
    const kiln_layer_norm_layer layer = *(const kiln_layer_norm_layer *)job;
    const ptrdiff_t count = layer.columns;
    for (ptrdiff_t row = begin; row < end; row++) {
        const float *x = layer.x + row * count;
        const float mean = moment_about(x, count, 0, false);
        const float factor = 1 / __builtin_sqrtf(moment_about(x, count, mean, true) + layer.epsilon);
        for (ptrdiff_t i = 0; i < count; i += KILN_LANES) {
            vfloat y = (vload_first(x + i, count - i, 0) - mean) * factor;
            if (layer.scale) y *= vload_first(layer.scale + i, count - i, 0);
            if (layer.offset) y += vload_first(layer.offset + i, count - i, 0);
            vstore_first(layer.y + row * count + i, y, count - i);
        }
    }
}

KILN_API void kiln_layer_norm(const kiln_thread *thread, const kiln_layer_norm_layer *layer) {
    kiln_split(thread, do_layer_norm_rows, layer, layer->rows, 80 + 0.6 * layer->columns);
}

/* kiln_add_scaled_rows for `width` vectors, of which the last has `last_lanes` lanes. */
KILN_INLINE void add_scaled_strip(const int width, ptrdiff_t last_lanes, float *y, const float *x, ptrdiff_t x_row,
                                  ptrdiff_t rows, const float *factors, ptrdiff_t factor_step) {
    vfloat sums[8] = {{0}};
    for (ptrdiff_t row = 0; row < rows; row++) {
        const vfloat factor = vsplat(factors[row * factor_step]);
        KILN_UNROLL
        for (int j = 0; j < width; j++)
            sums[j] = vfma(factor, vload_first(x + row * x_row + j * KILN_LANES, last_lanes, 0), sums[j]);
    }
    KILN_UNROLL
    for (int j = 0; j < width; j++)
        vstore_first(y + j * KILN_LANES, vload_first(y + j * KILN_LANES, last_lanes, 0) + sums[j], last_lanes);
}

KILN_API void kiln_add_scaled_rows(float *y, ptrdiff_t columns, const float *x, ptrdiff_t x_row, ptrdiff_t rows,
                                   const float *factors, ptrdiff_t factor_step) {
    /* Rows wider than one strip are walked more than once, so fewer are taken at a time. */
    const ptrdiff_t most = columns > 8 * KILN_LANES ? TERMS_PER_PIECE / 8 : TERMS_PER_PIECE;
    for (ptrdiff_t row = 0; row < rows; row += most) {
        const float *from = x + row * x_row, *factor = factors + row * factor_step;
        const ptrdiff_t count = kiln_least(most, rows - row);
        ptrdiff_t i = 0;
        for (; i + 8 * KILN_LANES <= columns; i += 8 * KILN_LANES)
            add_scaled_strip(8, KILN_LANES, y + i, from + i, x_row, count, factor, factor_step);
        for (; i + 2 * KILN_LANES <= columns; i += 2 * KILN_LANES)
            add_scaled_strip(2, KILN_LANES, y + i, from + i, x_row, count, factor, factor_step);
        for (; i < columns; i += KILN_LANES)
            add_scaled_strip(1, columns - i, y + i, from + i, x_row, count, factor, factor_step);
    }
}

enum { MEAN_COLUMNS = 16 }; /* Threads share out a matrix by whole cache lines. */

static void do_mean_columns(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end) {
    (void)thread;
    const kiln_mean_layer *layer = job;
    const ptrdiff_t strips = kiln_groups_of(layer->columns, MEAN_COLUMNS);
    for (ptrdiff_t matrix = begin / strips; matrix * strips < end; matrix++) {
        const ptrdiff_t first = kiln_most(begin - matrix * strips, 0) * MEAN_COLUMNS;
        const ptrdiff_t count = kiln_least((end - matrix * strips) * MEAN_COLUMNS, layer->columns) - first;
        const float *x = layer->x + matrix * layer->rows * layer->columns + first;
        float *y = layer->y + matrix * layer->columns + first;
        memset(y, 0, count * sizeof(float));
        kiln_add_scaled_rows(y, count, x, layer->columns, layer->rows, &(float){1}, 0);
        for (ptrdiff_t i = 0; i < count; i += KILN_LANES)
            vstore_first(y + i, vload_first(y + i, count - i, 0) / (float)layer->rows, count - i);
    }
}

KILN_API void kiln_mean_of_rows(const kiln_thread *thread, const kiln_mean_layer *layer) {
    const ptrdiff_t strips = kiln_groups_of(layer->columns, MEAN_COLUMNS);
    kiln_split(thread, do_mean_columns, layer, layer->batch * strips, 3.0 * layer->rows);
}
