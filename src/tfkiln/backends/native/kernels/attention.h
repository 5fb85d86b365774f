/* Scaled dot-product attention that never holds more than a block of its scores. */
#ifndef KILN_ATTENTION_H
#define KILN_ATTENTION_H

#include "panel.h"
#include "threads.h"

/* Row i of a head is at values + b * batch + h * head + i * row, and is consecutive. So heads are read where a
 * projection left them, and written where the next one wants them. */
typedef struct {
    const float *values;
    ptrdiff_t batch, head, row;
} kiln_heads;

/* y = softmax(scale q k' * gain + mask) v
 *
 * The last `new_keys` keys and values are in tensors of their own, so a decoder's cache is read where it is.
 *
 * Scratch: 256 * (key_size + value_size) + 128 * (value_size + 16) floats. */
typedef struct {
    ptrdiff_t batch, heads, queries, keys, new_keys, key_size, value_size;
    float scale;
    kiln_heads q, k, v, new_k, new_v;
    kiln_heads gain, mask; /* A row for each query. Their distances may be 0, and their values NULL. */
    kiln_heads y;
} kiln_attention_layer;

KILN_API void kiln_attention(const kiln_thread *thread, const kiln_attention_layer *layer);

#endif
