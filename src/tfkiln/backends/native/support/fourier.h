/* Fast Fourier transforms of the rows of a matrix. */
#ifndef KILN_FOURIER_H
#define KILN_FOURIER_H

#include "threads.h"

/* Inverse transforms divide by the length. One of reals is done as a complex transform of half the length. */
typedef enum { KILN_FORWARD, KILN_INVERSE, KILN_FROM_REALS, KILN_TO_REALS } kiln_fourier_kind;

enum { KILN_LARGEST_RADIX = 61 };

/* `length` has no prime factor above KILN_LARGEST_RADIX, and is even if one side is real. `roots` has
 * exp(-2 pi i k / length) for each k below it. Each thread's scratch is two halves of `half_scratch` bytes, and each
 * half holds a row of complex numbers for every lane of a vector. */
typedef struct {
    kiln_fourier_kind kind;
    ptrdiff_t rows, length, half_scratch;
    const void *roots, *x;
    void *y;
} kiln_fourier_layer;

KILN_API void kiln_fourier_float32(const kiln_thread *thread, const kiln_fourier_layer *layer);
KILN_API void kiln_fourier_float64(const kiln_thread *thread, const kiln_fourier_layer *layer);

#endif
