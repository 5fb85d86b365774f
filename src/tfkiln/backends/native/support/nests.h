/* What runs generated loop nests. */
#ifndef KILN_NESTS_H
#define KILN_NESTS_H

#include "context.h"

/* A generated nest. `box` has the range to cover of each of its parallel loops. */
typedef void kiln_nest(const kiln_argument *arguments, const kiln_range *box);

/* A parallel loop, which may be cut at multiples of `grain`. */
typedef struct {
    int64_t extent, grain;
} kiln_parallel_loop;

enum { KILN_MOST_PARALLEL_LOOPS = 6 };

/* Covers the `count` loops with boxes, on as many threads as pay for work of about `cycles`. No loop is empty. */
KILN_API void kiln_run_nest(const kiln_thread *thread, kiln_nest *nest, const kiln_argument *arguments, int count,
                            const kiln_parallel_loop *loops, double cycles);

/* Copies a matrix whose elements are `width` bytes wide. Strides count elements. */
typedef struct {
    ptrdiff_t row, column;
} kiln_strides;

KILN_API void kiln_copy_matrix(void *to, kiln_strides to_strides, const void *from, kiln_strides from_strides,
                               ptrdiff_t rows, ptrdiff_t columns, int width);

#endif
