#include "rows.h"

#include "vector_math.h"

/* Long sums are added up in pieces of this many terms, which keeps their rounding error small. */
enum { TERMS_PER_PIECE = 256 };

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
