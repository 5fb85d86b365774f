/* What the kernels for products and attention do along the rows of a matrix. */
#ifndef KILN_ROWS_H
#define KILN_ROWS_H

#include "vector.h"

KILN_INLINE float kiln_dot(const float *a, const float *b, ptrdiff_t count) {
    vfloat even = vsplat(0), odd = vsplat(0);
    ptrdiff_t i = 0;
    for (; i + 2 * KILN_LANES <= count; i += 2 * KILN_LANES) {
        even = vfma(vload(a + i), vload(b + i), even);
        odd = vfma(vload(a + i + KILN_LANES), vload(b + i + KILN_LANES), odd);
    }
    for (; i < count; i += KILN_LANES)
        even = vfma(vload_first(a + i, count - i, 0), vload_first(b + i, count - i, 0), even);
    return vsum_lanes(even + odd);
}

/* Adds to y the sum of `rows` rows of x, each times its factor. A `factor_step` of 0 gives them all the same. */
KILN_API void kiln_add_scaled_rows(float *y, ptrdiff_t columns, const float *x, ptrdiff_t x_row, ptrdiff_t rows,
                                   const float *factors, ptrdiff_t factor_step);

/* The largest of some floats. NaNs may be passed over: kiln_exp_and_sum brings them out. */
KILN_API float kiln_peak(const float *x, ptrdiff_t count);

/* Sets y = e^(x - peak), and returns its sum. y may be x. */
KILN_API float kiln_exp_and_sum(float *y, const float *x, ptrdiff_t count, float peak);

#endif
