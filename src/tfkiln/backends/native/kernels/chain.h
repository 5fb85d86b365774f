/* Layers that are computed together, a few lines of the image at a time.
 *
 * Only the last layer's result exists whole. The others live in each thread's scratch, where they are made and used
 * while they are in its cache, and threads meet once for the whole chain. Each takes a band of lines. Where a window
 * reaches over the edge of a band, both threads make the lines that it needs.
 */
#ifndef KILN_CHAIN_H
#define KILN_CHAIN_H

#include "layer.h"

enum { KILN_MOST_STAGES = 24 };

/* An input of a layer that is a result of an earlier stage, from `column` on. */
enum { KILN_LINK_X = -2, KILN_LINK_ADDEND = -1 };
typedef struct {
    int input; /* One of the two above, or the number of an operand of the layer's map. */
    int stage;
    ptrdiff_t column;
} kiln_link;

/* A stage's result is `height` lines of `line` rows for each image. */
typedef struct {
    kiln_kernel *kernel;
    const kiln_layer *layer; /* The chain sets its rows, its linked inputs, and unless it is the last, its y. */
    ptrdiff_t height, line;
    ptrdiff_t row; /* The floats that it takes for each row. */
    /* Line i reads `span` lines of x from i * stride - before on. */
    ptrdiff_t stride, before, span;
    /* n lines of the last stage need at most n * scale + reach of this one. */
    ptrdiff_t scale, reach;
    int buffer;   /* Stages that keep no lines from one step to the next may share one. */
    float cycles; /* For each row. */
    int link_count;
    const kiln_link *links;
} kiln_stage;

/* Scratch: `kernel_floats` for the stages' kernels, and `buffer_floats`, which is enough for one line of the result. */
typedef struct {
    ptrdiff_t images;
    ptrdiff_t kernel_floats, buffer_floats;
    int stage_count;
    const kiln_stage *stages;
} kiln_chain_plan;

KILN_API void kiln_chain(const kiln_thread *thread, const kiln_chain_plan *chain);

/* A stage that only applies its layer's map, to `weights.columns` columns. It is the prologue of the stage after it. */
KILN_API void kiln_elementwise(const kiln_thread *thread, const kiln_layer *layer);

#endif
