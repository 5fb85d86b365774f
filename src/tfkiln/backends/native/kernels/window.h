/* The geometry of convolutions and pools. Images are [batch][depth][height][width][channels]. */
#ifndef KILN_WINDOW_H
#define KILN_WINDOW_H

#include "common.h"

typedef struct {
    ptrdiff_t in, out; /* Sizes of the input and the output. */
    ptrdiff_t taps, stride, dilation;
    ptrdiff_t before; /* Padding. */
} kiln_axis;

/* An axis that an image lacks has one of everything, and no padding. */
typedef struct {
    ptrdiff_t batch, channels;
    kiln_axis depth, height, width;
} kiln_window;

typedef struct {
    ptrdiff_t image, z, y, x;
} kiln_pixel;

/* The input position under a tap. It may be in the padding. */
KILN_INLINE ptrdiff_t kiln_tap_position(const kiln_axis *axis, ptrdiff_t out, ptrdiff_t tap) {
    return out * axis->stride + tap * axis->dilation - axis->before;
}

KILN_INLINE bool kiln_is_inside(const kiln_axis *axis, ptrdiff_t out, ptrdiff_t tap) {
    return (size_t)kiln_tap_position(axis, out, tap) < (size_t)axis->in;
}

/* The outputs for which two taps, and so all between them, are not in the padding. The range may run backwards. */
KILN_INLINE kiln_range kiln_outputs_inside(const kiln_axis *axis, ptrdiff_t first_tap, ptrdiff_t last_tap) {
    const ptrdiff_t before = kiln_most(0, axis->before - first_tap * axis->dilation);
    const ptrdiff_t room = kiln_most(0, axis->in + axis->before - last_tap * axis->dilation);
    return (kiln_range){kiln_groups_of(before, axis->stride), kiln_groups_of(room, axis->stride)};
}

/* The taps that are not in the padding. */
KILN_INLINE kiln_range kiln_taps_inside(const kiln_axis *axis, ptrdiff_t out) {
    kiln_range taps = {0, axis->taps};
    while (taps.begin < taps.end && kiln_tap_position(axis, out, taps.begin) < 0)
        taps.begin++;
    while (taps.begin < taps.end && kiln_tap_position(axis, out, taps.end - 1) >= axis->in)
        taps.end--;
    return taps;
}

KILN_INLINE ptrdiff_t kiln_output_pixels(const kiln_window *w) {
    return w->batch * w->depth.out * w->height.out * w->width.out;
}

KILN_INLINE ptrdiff_t kiln_tap_count(const kiln_window *w) { return w->depth.taps * w->height.taps * w->width.taps; }

KILN_INLINE kiln_pixel kiln_output_pixel(const kiln_window *w, ptrdiff_t index) {
    const ptrdiff_t row = index / w->width.out, plane = row / w->height.out;
    return (kiln_pixel){plane / w->depth.out, plane % w->depth.out, row % w->height.out, index % w->width.out};
}

KILN_INLINE ptrdiff_t kiln_output_index(const kiln_window *w, kiln_pixel out) {
    return ((out.image * w->depth.out + out.z) * w->height.out + out.y) * w->width.out + out.x;
}

/* The first output pixel of the line after that of `out`. */
KILN_INLINE kiln_pixel kiln_next_line(const kiln_window *w, kiln_pixel out) {
    if (out.y + 1 < w->height.out) return (kiln_pixel){out.image, out.z, out.y + 1, 0};
    return out.z + 1 < w->depth.out ? (kiln_pixel){out.image, out.z + 1, 0, 0} : (kiln_pixel){out.image + 1, 0, 0, 0};
}

/* The index of the first input pixel in the row that a pair of taps is on. */
KILN_INLINE ptrdiff_t kiln_input_row(const kiln_window *w, kiln_pixel out, ptrdiff_t z_tap, ptrdiff_t y_tap) {
    const ptrdiff_t plane = out.image * w->depth.in + kiln_tap_position(&w->depth, out.z, z_tap);
    return (plane * w->height.in + kiln_tap_position(&w->height, out.y, y_tap)) * w->width.in;
}

#endif
