/* Windows that treat each channel apart: pools and depthwise convolutions. They take no addend and need no scratch. */
#ifndef KILN_SLIDING_H
#define KILN_SLIDING_H

#include "layer.h"

/* The weights are not in panels: they are a row of `weights.block` floats for each tap, and the bias is one more. With
 * fewer than 16 channels, a row holds the channels 16 times over. */
KILN_API void kiln_depthwise(const kiln_thread *thread, const kiln_layer *layer);

/* Padding takes no part in these two, and counts as zeros in the third. */
KILN_API void kiln_average_pool(const kiln_thread *thread, const kiln_layer *layer);
KILN_API void kiln_max_pool(const kiln_thread *thread, const kiln_layer *layer);
KILN_API void kiln_max_pool_over_zeros(const kiln_thread *thread, const kiln_layer *layer);

#endif
