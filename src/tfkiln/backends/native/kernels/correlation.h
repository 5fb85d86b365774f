/* The gradient of a convolution with respect to its kernel: the transposed patches times the gradient. */
#ifndef KILN_CORRELATION_H
#define KILN_CORRELATION_H

#include "layer.h"

/* y is [parts][taps * channels][columns]. Each part sums over its own share of the output lines, and the caller adds
 * the parts up, so that threads change no result. The window has no padding.
 *
 * Scratch: 16,384 floats. */
typedef struct {
    const kiln_window *window;
    const float *x, *gradient;
    ptrdiff_t columns, parts;
    float *y;
} kiln_correlation_layer;

KILN_API void kiln_correlate(const kiln_thread *thread, const kiln_correlation_layer *layer);

#endif
