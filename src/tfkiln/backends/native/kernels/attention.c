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

KILN_INLINE vfloat stepped(int kind, vfloat score, vfloat by, float number) {
    return kind == KILN_KEEP_SCORES       ? vselect(by != 0.0f, score, vsplat(number))
           : kind == KILN_MULTIPLY_SCORES ? score * by
                                          : score + by;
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
                vstore(scores + i, stepped(step->kind, score, other, step->number));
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
KILN_INLINE void take_score_step(const int kind, const kiln_score_step *step, const float *by, float scale,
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
            const vfloat score = stepped(kind, scaled, other, number);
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
        if (KILN_USES(KILN_KEEP_SCORES) && step->kind == KILN_KEEP_SCORES)
            take_score_step(KILN_KEEP_SCORES, step, by, scale, panel->count, scores, keys->count, peak);
        else if (KILN_USES(KILN_MULTIPLY_SCORES) && step->kind == KILN_MULTIPLY_SCORES)
            take_score_step(KILN_MULTIPLY_SCORES, step, by, scale, panel->count, scores, keys->count, peak);
        else
            take_score_step(KILN_ADD_TO_SCORES, step, by, scale, panel->count, scores, keys->count, peak);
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

/* At least the length of the longest of some rows. NaN if one of them holds a NaN. */
static float longest_row(const float *rows, ptrdiff_t stride, ptrdiff_t count, ptrdiff_t size) {
    vfloat most = vsplat(0);
    for (; count > 0; count--, rows += stride) {
        vfloat squares = vsplat(0);
        for (ptrdiff_t i = 0; i < size; i += KILN_LANES) {
            const vfloat x = vload_first(rows + i, size - i, 0);
            squares = vfma(x, x, squares);
        }
        most = vmax(most, squares);
    }
    return __builtin_sqrtf(vsum_lanes(most) + 1e-30f);
}

KILN_INLINE vfloat added_by(const kiln_score_step *step, vfloat by) {
    return step->kind == KILN_KEEP_SCORES ? vselect(by != 0.0f, vsplat(0), vsplat(step->number)) : by;
}

/* How many of a block's first keys can have any weight for a panel's queries. No score is larger in size than `bound`
 * before the mask, so one that the mask puts far enough below a query's peak has a weight of exactly zero. */
static ptrdiff_t visible_keys(const kiln_attention_layer *layer, const one_head *head, const query_panel *panel,
                              const key_block *keys, float bound) {
    const kiln_score_step *step = &layer->steps[0];
    const float *mask = head->steps[0] + panel->first * step->by.row + keys->first;
    float lowest_peak = __builtin_inff();
    for (ptrdiff_t i = 0; i < panel->count; i++) {
        const float first = added_by(step, vsplat(mask[i * step->by.row]))[0] - bound;
        const float so_far = panel->peak[i / KILN_LANES][i % KILN_LANES], peak = first > so_far ? first : so_far;
        if (peak < lowest_peak) lowest_peak = peak;
    }
    const float hidden = lowest_peak - 1e-5f * __builtin_fabsf(lowest_peak) - bound - 110;
    ptrdiff_t count = keys->count;
    for (; count > 0; count = (count - 1) / KILN_LANES * KILN_LANES) {
        const ptrdiff_t at = (count - 1) / KILN_LANES * KILN_LANES;
        vint visible = {0};
        for (ptrdiff_t i = 0; i < panel->count; i++)
            visible |= ~(added_by(step, vload_first(mask + i * step->by.row + at, count - at, 0)) < hidden);
        if (vsum_lanes((vfloat)(visible & vfirst_lanes(count - at) & (vint)vsplat(1))) != 0) break;
    }
    return count;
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
    const bool has_lone_mask = layer->step_count == 1 && layer->steps[0].kind != KILN_MULTIPLY_SCORES && head->steps[0];
    const bool may_skip = has_lone_mask && layer->keys > 2 * KILN_PANEL && count > 1;
    const ptrdiff_t queries = panels[count - 1].first + panels[count - 1].count - panels[0].first;
    const float *q = head->q + panels[0].first * layer->q.row;
    const float longest_query = may_skip ? longest_row(q, layer->q.row, queries, layer->key_size) : 0;
    for (key_block keys = {0}; (keys = keys_from(layer, head, keys.first + keys.count)).count;) {
        kiln_transpose(values, KEY_BLOCK, keys.v, keys.v_row, keys.count, layer->value_size);
        /* The bound is worked out only if the mask hides something. It is NaN if a value is not finite, since even a
         * weight of zero passes that on. */
        const bool skips = may_skip && visible_keys(layer, head, &panels[0], &keys, 0) < keys.count;
        const float bound = !skips ? 0
                                   : 1.01f * __builtin_fabsf(layer->scale) * longest_query *
                                             longest_row(keys.k, keys.k_row, keys.count, layer->key_size) +
                                         0 * longest_row(keys.v, keys.v_row, keys.count, layer->value_size);
        for (ptrdiff_t i = 0; i < count; i++) {
            key_block seen = keys;
            if (skips) seen.count = visible_keys(layer, head, &panels[i], &keys, bound);
            if (seen.count) attend_to_block(layer, head, &panels[i], &seen, values, scores);
        }
    }
    for (ptrdiff_t i = 0; i < count; i++)
        finish_queries(layer, head, &panels[i]);
}

typedef struct {
    const kiln_attention_layer *layer;
    ptrdiff_t parts; /* Of each head's queries. */
} attention_job;

static void do_attention_parts(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end) {
    const kiln_attention_layer *layer = ((const attention_job *)job)->layer;
    const ptrdiff_t parts = ((const attention_job *)job)->parts, panels = kiln_groups_of(layer->queries, KILN_PANEL);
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
    const double cycles =
        (layer->queries + 3.0) * layer->keys * (layer->key_size + layer->value_size + 16) / KILN_PANEL;
    const ptrdiff_t heads = layer->batch * layer->heads, panels = kiln_groups_of(layer->queries, KILN_PANEL);
    const int threads = kiln_threads_for(thread, cycles * heads);
    /* A few heads are cut until the threads can have equal shares. */
    ptrdiff_t parts = kiln_groups_of(panels, QUERY_PANELS);
    while (heads * parts % threads && heads * parts < 8 * threads && 2 * parts < panels)
        parts++;
    kiln_split(thread, do_attention_parts, &(attention_job){layer, parts}, heads * parts, cycles / parts);
}

#undef LOWEST_PEAK
