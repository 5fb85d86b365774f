/* Products with a matrix that is not packed: one that is computed for a single use, or that has very few columns. */
#ifndef KILN_STRIDED_H
#define KILN_STRIDED_H

#include "weights.h"

/* The weights are floats at `panels`, with the distances `row_step` and `column_step`. If A has pieces, `row_step` must
 * be 1 and the columns at most KILN_FEW_COLUMNS. It needs no room. */
KILN_API void kiln_multiply_strided(const kiln_block_product *product);

enum { KILN_FEW_COLUMNS = 6 };

#endif
