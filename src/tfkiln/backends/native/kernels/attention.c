/* Keys go by in blocks. Each query keeps the largest score so far, and its sums relative to that, which are scaled down
 * whenever it rises (Milakov and Gimelshein's online softmax).
 *
 * With many queries everything is transposed, so that queries lie across the lanes: the first product then leaves its
 * scores packed for the second, and the softmax needs no sum across lanes.
 */
#include "attention.h"

#include "rows.h"
#include "vector_math.h"

enum { QUERY_PANELS = 16, KEY_BLOCK = 128, FEW_QUERIES = 3 };

/* A first peak that is finite lets whole blocks be masked with -infinity. */
#define LOWEST_PEAK (-__FLT_MAX__)

typedef struct {
    const float *q, *k, *v, *new_k, *new_v, *gain, *mask;
    float *y;
} one_head;

static const float *head_of(const kiln_attention_layer *layer, const kiln_heads *heads, ptrdiff_t index) {
    return heads->values ? heads->values + index / layer->heads * heads->batch + index % layer->heads * heads->head
                         : NULL;
}

typedef struct {
    ptrdiff_t first, count;
    const float *k, *v;
    ptrdiff_t k_row, v_row;
} key_block;

/* A block holds either old keys or new ones. Past the last, it is empty. */
static key_block keys_from(const kiln_attention_layer *layer, const one_head *head, ptrdiff_t first) {
    const ptrdiff_t old = layer->keys - layer->new_keys;
    if (first == layer->keys) return (key_block){0};
    const bool is_old = first < old;
    const ptrdiff_t count = kiln_least(KEY_BLOCK, (is_old ? old : layer->keys) - first),
                    at = is_old ? first : first - old;
    const ptrdiff_t k_row = is_old ? layer->k.row : layer->new_k.row, v_row = is_old ? layer->v.row : layer->new_v.row;
    const float *k = is_old ? head->k : head->new_k, *v = is_old ? head->v : head->new_v;
    return (key_block){first, count, k + at * k_row, v + at * v_row, k_row, v_row};
}

static void attend_one_query(const kiln_attention_layer *layer, const one_head *head, ptrdiff_t query) {
    const float *q = head->q + query * layer->q.row;
    const float *gain = head->gain ? head->gain + query * layer->gain.row : NULL;
    const float *mask = head->mask ? head->mask + query * layer->mask.row : NULL;
    float *y = head->y + query * layer->y.row;
    float scores[KEY_BLOCK], peak = LOWEST_PEAK, total = 0;
    memset(y, 0, layer->value_size * sizeof(float));
    for (key_block keys = {0}; (keys = keys_from(layer, head, keys.first + keys.count)).count;) {
        const ptrdiff_t count = keys.count;
        for (ptrdiff_t i = 0; i < count; i++) {
            /* A decoder's keys and values come from far away, in pieces too short for the hardware to follow. */
            for (ptrdiff_t j = 0; j < layer->key_size; j += KILN_PANEL)
                __builtin_prefetch(keys.k + (i + 12) * keys.k_row + j);
            for (ptrdiff_t j = 0; j < layer->value_size; j += KILN_PANEL)
                __builtin_prefetch(keys.v + i * keys.v_row + j, 0, 2);
            const float score = layer->scale * kiln_dot(q, keys.k + i * keys.k_row, layer->key_size);
            scores[i] = score * (gain ? gain[keys.first + i] : 1) + (mask ? mask[keys.first + i] : 0);
        }
        const float block_peak = kiln_peak(scores, count);
        if (block_peak > peak) {
            const float decay = vexp_quick(vsplat(peak - block_peak))[0];
            for (ptrdiff_t j = 0; j < layer->value_size; j++)
                y[j] *= decay;
            total *= decay;
            peak = block_peak;
        }
        total += kiln_exp_and_sum(scores, scores, count, peak);
        kiln_add_scaled_rows(y, layer->value_size, keys.v, keys.v_row, count, scores, 1);
    }
    for (ptrdiff_t j = 0; layer->keys && j < layer->value_size; j++)
        y[j] /= total;
}

/* Up to 16 queries, across the lanes. */
typedef struct {
    ptrdiff_t first, count;
    float *q;    /* [key_size][16] */
    float *sums; /* [value_size][16] */
    vfloat peak[KILN_PANEL_VECTORS], total[KILN_PANEL_VECTORS];
} query_panel;

static void start_queries(const kiln_attention_layer *layer, const one_head *head, query_panel *panel) {
    kiln_pack_transposed(panel->q, head->q + panel->first * layer->q.row, layer->q.row, panel->count, layer->key_size);
    memset(panel->sums, 0, layer->value_size * sizeof(float[KILN_PANEL]));
    for (int j = 0; j < KILN_PANEL_VECTORS; j++) {
        panel->peak[j] = vsplat(LOWEST_PEAK);
        panel->total[j] = vsplat(0);
    }
}

static void amplify_scores(const float *gain, ptrdiff_t gain_row, ptrdiff_t queries, float *scores, ptrdiff_t keys) {
    _Alignas(KILN_CACHE_LINE) float columns[KEY_BLOCK * KILN_PANEL];
    kiln_pack_transposed(columns, gain, gain_row, queries, keys);
    for (ptrdiff_t at = 0; at < keys * KILN_PANEL; at += KILN_LANES)
        vstore(scores + at, vload(scores + at) * vload(columns + at));
}

/* Scales and masks a block of scores, and raises `peak` to the largest. */
static void mask_scores(const kiln_attention_layer *layer, const float *mask, ptrdiff_t queries, float *scores,
                        ptrdiff_t keys, vfloat peak[KILN_PANEL_VECTORS]) {
    const bool per_query = mask && layer->mask.row;
    _Alignas(KILN_CACHE_LINE) float columns[KEY_BLOCK * KILN_PANEL];
    if (per_query) kiln_pack_transposed(columns, mask, layer->mask.row, queries, keys);
    const vfloat scale = vsplat(layer->scale);
    vfloat highest[KILN_PANEL_VECTORS];
    KILN_UNROLL
    for (int j = 0; j < KILN_PANEL_VECTORS; j++)
        highest[j] = peak[j];
    for (ptrdiff_t key = 0; key < keys; key++) {
        KILN_UNROLL
        for (int j = 0; j < KILN_PANEL_VECTORS; j++) {
            const ptrdiff_t at = key * KILN_PANEL + j * KILN_LANES;
            const vfloat added = per_query ? vload(columns + at) : vsplat(mask ? mask[key] : 0);
            const vfloat score = vfma(vload(scores + at), scale, added);
            vstore(scores + at, score);
            highest[j] = vat_least(highest[j], score);
        }
    }
    KILN_UNROLL
    for (int j = 0; j < KILN_PANEL_VECTORS; j++)
        peak[j] = highest[j];
}

static void scale_sums(const query_panel *panel, ptrdiff_t value_size, int vector, vfloat factor) {
    float *sum = panel->sums + vector * KILN_LANES;
    for (; value_size > 0; value_size--, sum += KILN_PANEL)
        vstore(sum, vload(sum) * factor);
}

/* Turns a block of scores into weights relative to the new peak, and brings what was summed before into line. */
static void weigh_scores(query_panel *panel, ptrdiff_t value_size, float *scores, ptrdiff_t keys,
                         const vfloat peak[KILN_PANEL_VECTORS]) {
    for (int j = 0, lane = 0; j < KILN_PANEL_VECTORS; j++, lane += KILN_LANES) {
        const vfloat highest = peak[j], decay = vexp_quick(panel->peak[j] - highest);
        vfloat total = vsplat(0);
        for (float *score = scores + lane; score < scores + keys * KILN_PANEL; score += KILN_PANEL) {
            const vfloat weight = vexp_quick(vload(score) - highest);
            vstore(score, weight);
            total += weight;
        }
        scale_sums(panel, value_size, j, decay);
        panel->total[j] = vfma(panel->total[j], decay, total);
        panel->peak[j] = highest;
    }
}

static void finish_queries(const kiln_attention_layer *layer, const one_head *head, const query_panel *panel) {
    for (int j = 0; layer->keys && j < KILN_PANEL_VECTORS; j++)
        scale_sums(panel, layer->value_size, j, 1.0f / panel->total[j]);
    kiln_transpose(head->y + panel->first * layer->y.row, layer->y.row, panel->sums, KILN_PANEL, layer->value_size,
                   panel->count);
}

/* `values` are the block's, transposed to [value_size][KEY_BLOCK]. `scores` is room for [KEY_BLOCK][16]. */
static void attend_to_block(const kiln_attention_layer *layer, const one_head *head, query_panel *panel,
                            const key_block *keys, const float *values, float *scores) {
    kiln_multiply_panel(&(kiln_panel_product){
        .rows = keys->count,
        .depth = layer->key_size,
        .columns = KILN_PANEL,
        .a = keys->k,
        .a_row = keys->k_row,
        .a_step = 1,
        .b = panel->q,
        .c = scores,
        .c_row = KILN_PANEL,
    });
    if (head->gain) {
        const float *gain = head->gain + panel->first * layer->gain.row + keys->first;
        amplify_scores(gain, layer->gain.row, panel->count, scores, keys->count);
    }
    vfloat peak[KILN_PANEL_VECTORS];
    memcpy(peak, panel->peak, sizeof peak);
    const float *mask = head->mask ? head->mask + panel->first * layer->mask.row + keys->first : NULL;
    mask_scores(layer, mask, panel->count, scores, keys->count, peak);
    weigh_scores(panel, layer->value_size, scores, keys->count, peak);
    kiln_multiply_panel(&(kiln_panel_product){
        .rows = layer->value_size,
        .depth = keys->count,
        .columns = KILN_PANEL,
        .a = values,
        .a_row = KEY_BLOCK,
        .a_step = 1,
        .b = scores,
        .addend = panel->sums,
        .c = panel->sums,
        .c_row = KILN_PANEL,
    });
}

static void attend_many_queries(const kiln_attention_layer *layer, const one_head *head, kiln_range range,
                                float *scratch) {
    query_panel panels[QUERY_PANELS];
    const ptrdiff_t count = range.end - range.begin;
    for (ptrdiff_t i = 0; i < count; i++) {
        panels[i].first = (range.begin + i) * KILN_PANEL;
        panels[i].count = kiln_least(KILN_PANEL, layer->queries - panels[i].first);
        panels[i].q = scratch;
        panels[i].sums = scratch + layer->key_size * KILN_PANEL;
        scratch = panels[i].sums + layer->value_size * KILN_PANEL;
        start_queries(layer, head, &panels[i]);
    }
    float *scores = scratch, *values = scratch + KEY_BLOCK * KILN_PANEL;
    for (key_block keys = {0}; (keys = keys_from(layer, head, keys.first + keys.count)).count;) {
        kiln_transpose(values, KEY_BLOCK, keys.v, keys.v_row, keys.count, layer->value_size);
        for (ptrdiff_t i = 0; i < count; i++)
            attend_to_block(layer, head, &panels[i], &keys, values, scores);
    }
    for (ptrdiff_t i = 0; i < count; i++)
        finish_queries(layer, head, &panels[i]);
}

static ptrdiff_t parts_per_head(const kiln_attention_layer *layer) {
    return kiln_groups_of(layer->queries, QUERY_PANELS * KILN_PANEL);
}

static void do_attention_parts(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end) {
    const kiln_attention_layer *layer = job;
    const ptrdiff_t parts = parts_per_head(layer), panels = kiln_groups_of(layer->queries, KILN_PANEL);
    for (ptrdiff_t part = begin; part < end; part++) {
        const ptrdiff_t index = part / parts;
        const one_head head = {
            .q = head_of(layer, &layer->q, index),
            .k = head_of(layer, &layer->k, index),
            .v = head_of(layer, &layer->v, index),
            .new_k = head_of(layer, &layer->new_k, index),
            .new_v = head_of(layer, &layer->new_v, index),
            .gain = head_of(layer, &layer->gain, index),
            .mask = head_of(layer, &layer->mask, index),
            .y = (float *)head_of(layer, &layer->y, index),
        };
        if (layer->queries > FEW_QUERIES)
            attend_many_queries(layer, &head, kiln_share(panels, parts, part % parts), thread->scratch);
        else
            for (ptrdiff_t query = 0; query < layer->queries; query++)
                attend_one_query(layer, &head, query);
    }
}

KILN_API void kiln_attention(const kiln_thread *thread, const kiln_attention_layer *layer) {
    if (layer->queries == 0 || layer->value_size == 0) return;
    const ptrdiff_t parts = parts_per_head(layer);
    const double cycles =
        (layer->queries + 3.0) * layer->keys * (layer->key_size + layer->value_size + 16) / KILN_PANEL;
    kiln_split(thread, do_attention_parts, layer, layer->batch * layer->heads * parts, cycles / parts);
}

#undef LOWEST_PEAK
