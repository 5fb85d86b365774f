/* Winograd's transforms of a patch and of a tile, on a vector of channels.
 *
 * A patch of four has the points 0, 1, -1 and infinity, and one of six has 0, a, -a, b, -b and infinity. Floats
 * lose 2.4 times less with 5/8 and 3/2 than with 1 and 2.
 */
#ifndef KILN_WINOGRAD_TRANSFORMS_H
#define KILN_WINOGRAD_TRANSFORMS_H

#include "vector.h"

/* A constant wherever these functions are inlined. */
typedef struct {
    int axes, tile, size;
} kiln_transform;

enum { KILN_LARGEST_PATCH = 6, KILN_LARGEST_TILE = 5 };

KILN_INLINE float kiln_inner_point(kiln_transform t) { return t.size == 4 ? 1 : 0.625f; }
static const float kiln_outer_point = 1.5f;

KILN_INLINE void kiln_transform_input(const kiln_transform t, const vfloat d[], vfloat v[]) {
    if (t.size == 4) {
        v[0] = d[0] - d[2];
        v[1] = d[1] + d[2];
        v[2] = d[2] - d[1];
        v[3] = d[3] - d[1];
        return;
    }
    const float a = kiln_inner_point(t), b = kiln_outer_point;
    const vfloat even_a = d[4] - b * b * d[2], odd_a = d[3] - b * b * d[1];
    const vfloat even_b = d[4] - a * a * d[2], odd_b = d[3] - a * a * d[1];
    v[0] = even_b - b * b * (d[2] - a * a * d[0]);
    v[1] = even_a + a * odd_a;
    v[2] = even_a - a * odd_a;
    v[3] = even_b + b * odd_b;
    v[4] = even_b - b * odd_b;
    v[5] = (d[5] - a * a * d[3]) - b * b * odd_b;
}

/* Output i is the sum of each place times its point to the power i. */
KILN_INLINE void kiln_transform_output(const kiln_transform t, const vfloat m[], vfloat y[]) {
    float a = 1, b = 1;
    KILN_UNROLL
    for (int i = 0; i < t.tile; i++, a *= kiln_inner_point(t), b *= kiln_outer_point) {
        vfloat sum = a * (i % 2 ? m[1] - m[2] : m[1] + m[2]);
        if (i == 0) sum += m[0];
        if (i == t.tile - 1) sum += m[t.size - 1];
        y[i] = t.size == 4 ? sum : sum + b * (i % 2 ? m[3] - m[4] : m[3] + m[4]);
    }
}

#endif
