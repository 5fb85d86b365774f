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

/* Adds something to the scores, multiplies them by it, or keeps them where it is not zero and puts `number` elsewhere.
 */
typedef struct {
    enum { KILN_ADD_TO_SCORES, KILN_MULTIPLY_SCORES, KILN_KEEP_SCORES } kind;
    kiln_heads by; /* A row for each query. Its distances may be 0, and its values NULL for `number`. */
    float number;
} kiln_score_step;

enum { KILN_MOST_SCORE_STEPS = 6 };

/* y = softmax(steps(scale q k')) v
 *
 * The steps are taken in the model's order, since a mask of -1e9 rounds away whatever was added before it.
 * Keys that a lone mask hides from a whole panel of queries are skipped, where that provably changes no bit.
 *
 * The last `new_keys` keys and values are in tensors of their own, so a decoder's cache is read where it is.
 *
 * Scratch: 256 * (key_size + value_size) + 128 * (value_size + 16) floats. */
typedef struct {
    ptrdiff_t batch, heads, queries, keys, new_keys, key_size, value_size;
    float scale;
    kiln_heads q, k, v, new_k, new_v;
    int step_count;
    kiln_score_step steps[KILN_MOST_SCORE_STEPS];
    kiln_heads y;
} kiln_attention_layer;

KILN_API void kiln_attention(const kiln_thread *thread, const kiln_attention_layer *layer);

#endif
