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
    const float *q, *k, *v, *new_k, *new_v, *steps[KILN_MOST_SCORE_STEPS];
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
            scores[i] = layer->scale * kiln_dot(q, keys.k + i * keys.k_row, layer->key_size);
        }
        for (int s = 0; s < layer->step_count; s++) {
            const kiln_score_step *step = &layer->steps[s];
            const float *by = head->steps[s] ? head->steps[s] + query * step->by.row + keys.first : NULL;
            for (ptrdiff_t i = 0; i < count; i += KILN_LANES) {
                const vfloat score = vload_first(scores + i, count - i, 0);
                const vfloat other = by ? vload_first(by + i, count - i, 0) : vsplat(step->number);
                vstore(scores + i, step->multiplies ? score * other : score + other);
            }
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

/* Multiplies a block of scores by `scale`, takes a step, and leaves in `peak` the larger of it and the new scores. */
KILN_INLINE void take_score_step(const bool multiplies, const kiln_score_step *step, const float *by, float scale,
                                 ptrdiff_t queries, float *scores, ptrdiff_t keys, vfloat peak[KILN_PANEL_VECTORS]) {
    const bool per_query = by && step->by.row;
    _Alignas(KILN_CACHE_LINE) float columns[KEY_BLOCK * KILN_PANEL];
    if (per_query) kiln_pack_transposed(columns, by, step->by.row, queries, keys);
    const float number = step->number;
    vfloat highest[KILN_PANEL_VECTORS];
    KILN_UNROLL
    for (int j = 0; j < KILN_PANEL_VECTORS; j++)
        highest[j] = peak[j];
    for (ptrdiff_t key = 0; key < keys; key++) {
        KILN_UNROLL
        for (int j = 0; j < KILN_PANEL_VECTORS; j++) {
            const ptrdiff_t at = key * KILN_PANEL + j * KILN_LANES;
            const vfloat other = per_query ? vload(columns + at) : vsplat(by ? by[key] : number);
            const vfloat scaled = vin_register(vload(scores + at) * scale);
            const vfloat score = multiplies ? scaled * other : scaled + other;
            vstore(scores + at, score);
            highest[j] = vat_least(highest[j], score);
        }
    }
    KILN_UNROLL
    for (int j = 0; j < KILN_PANEL_VECTORS; j++)
        peak[j] = highest[j];
}

/* Scales a block of scores and takes every step. `peak` becomes the largest score so far. */
static void adjust_scores(const kiln_attention_layer *layer, const one_head *head, const query_panel *panel,
                          const key_block *keys, float *scores, vfloat peak[KILN_PANEL_VECTORS]) {
    for (int s = 0; s < kiln_most(layer->step_count, 1); s++) { /* A step that is not there adds zero. */
        const kiln_score_step *step = &layer->steps[s];
        const float *by = head->steps[s] ? head->steps[s] + panel->first * step->by.row + keys->first : NULL;
        const float scale = s == 0 ? layer->scale : 1;
        memcpy(peak, panel->peak, sizeof panel->peak);
        if (step->multiplies)
            take_score_step(true, step, by, scale, panel->count, scores, keys->count, peak);
        else
            take_score_step(false, step, by, scale, panel->count, scores, keys->count, peak);
    }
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
        .a = kiln_plain_rows(keys->k, keys->k_row),
        .b = panel->q,
        .c = {scores, KILN_PANEL},
    });
    vfloat peak[KILN_PANEL_VECTORS];
    adjust_scores(layer, head, panel, keys, scores, peak);
    weigh_scores(panel, layer->value_size, scores, keys->count, peak);
    kiln_multiply_panel(&(kiln_panel_product){
        .rows = layer->value_size,
        .depth = keys->count,
        .columns = KILN_PANEL,
        .a = kiln_plain_rows(values, KEY_BLOCK),
        .b = scores,
        .addend = {panel->sums, KILN_PANEL},
        .c = {panel->sums, KILN_PANEL},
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
        one_head head = {
            .q = head_of(layer, &layer->q, index),
            .k = head_of(layer, &layer->k, index),
            .v = head_of(layer, &layer->v, index),
            .new_k = head_of(layer, &layer->new_k, index),
            .new_v = head_of(layer, &layer->new_v, index),
            .y = (float *)head_of(layer, &layer->y, index),
        };
        for (int s = 0; s < layer->step_count; s++)
            head.steps[s] = head_of(layer, &layer->steps[s].by, index);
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
