/* Products that skip the zeros of A, which are about half of what a ReLU gives. */
#ifndef KILN_SPARSE_H
#define KILN_SPARSE_H

#include "weights.h"

/* The weights are finite floats in panels, so that skipping changes no bit of a sum. The depth, or each piece of A, is
 * a multiple of 16. A block with too few zeros goes to kiln_multiply_block.
 *
 * Room: 2 * rows floats for every 64 of the depth, or of a piece, rounded up. */
KILN_API void kiln_multiply_sparse(const kiln_block_product *product);

#endif
