/* Calls two models from several threads at once, and compares with TensorFlow's answers in answers.h. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "answers.h"
#include "counter/counter.h"
#include "tagger/tagger.h"

#define EXPECT(condition)                                                                                              \
    if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)

static bool are_close(const float *got, const float *expected, size_t bytes) {
    for (size_t i = 0; i < bytes / sizeof(float); i++)
        if (!(fabsf(got[i] - expected[i]) < 1e-4f)) return false;
    return true;
}

typedef struct {
    int allocated, released, limit;
} ledger;

static void *allocate(void *user, size_t bytes) {
    ledger *blocks = user;
    if (blocks->allocated == blocks->limit) return NULL;
    blocks->allocated++;
    return malloc(bytes);
}

static void release(void *user, void *block) {
    ((ledger *)user)->released++;
    free(block);
}

static const tagger_serving_default_inputs sentence = {{tokens, {2, 5}}};

static void *use_tagger(void *unused) {
    ledger blocks = {.limit = -1};
    tagger_model *model;
    EXPECT(!tagger_create(&(tagger_options){.threads = 2, .allocate = allocate, .release = release, .user = &blocks},
                          &model));
    tagger_serving_default_outputs out;
    for (int call = 0, settled = 0; call < 20; call++) {
        EXPECT(tagger_run_serving_default(model, &sentence, &out) == TAGGER_OK);
        EXPECT(out.scores.shape[0] == 5 && out.scores.shape[1] == 2 &&
               are_close(out.scores.data, scores, sizeof scores));
        if (call == 3) settled = blocks.allocated;
        EXPECT(call < 3 || blocks.allocated == settled);
    }
    const tagger_serving_default_inputs unknown_word = {{(int32_t[]){99}, {1, 1}}}, negative = {{tokens, {-1, 5}}};
    EXPECT(tagger_run_serving_default(model, &unknown_word, &out) == TAGGER_CHECK_FAILED && !out.scores.data);
    EXPECT(strlen(tagger_error(model)) > 0);
    EXPECT(tagger_run_serving_default(model, &negative, &out) == TAGGER_BAD_ARGUMENT);
    EXPECT(tagger_run_serving_default(model, &(tagger_serving_default_inputs){{NULL, {1, 1}}}, &out) ==
           TAGGER_BAD_ARGUMENT);
    tagger_destroy(model);
    EXPECT(blocks.allocated > 0 && blocks.allocated == blocks.released);
    return unused;
}

static void run_out_of_memory_at_every_point(void) {
    for (int limit = 0, done = 0; !done; limit++) {
        ledger blocks = {.limit = limit};
        tagger_model *model;
        tagger_serving_default_outputs out;
        const tagger_options options = {.threads = 1, .allocate = allocate, .release = release, .user = &blocks};
        tagger_status status = tagger_create(&options, &model);
        for (int call = 0; call < 2 && !status; call++)
            status = tagger_run_serving_default(model, &sentence, &out);
        EXPECT(status == TAGGER_OK || status == TAGGER_OUT_OF_MEMORY);
        done = !status;
        tagger_destroy(model);
        EXPECT(blocks.allocated == blocks.released);
    }
}

static void *use_counter(void *unused) {
    char workspace[COUNTER_WORKSPACE_BYTES(1)];
    counter_model *model;
    EXPECT(counter_create(&(counter_options){.workspace = workspace, .workspace_bytes = 2000}, &model) ==
           COUNTER_OUT_OF_MEMORY);
    EXPECT(!counter_create(&(counter_options){.workspace = workspace, .workspace_bytes = sizeof workspace}, &model));
    for (int round = 0; round < 5; round++) {
        counter_add_outputs out;
        for (int call = 0; call < 2; call++)
            EXPECT(!counter_run_add(model, &(counter_add_inputs){.x = {rows, {2, 3}}, .steps = {&(int32_t){8}}}, &out));
        EXPECT(out.trail.shape[0] == 8 && are_close(out.trail.data, trail, sizeof trail));

        const counter_add_inputs too_long = {.x = {rows, {2, 3}}, .steps = {&(int32_t){5000}}};
        const counter_add_inputs fed_back = {.x = {out.trail.data, {2, 3}}, .steps = {&(int32_t){1}}};
        EXPECT(counter_run_add(model, &fed_back, &out) == COUNTER_BAD_ARGUMENT);
        EXPECT(counter_run_add(model, &too_long, &out) == COUNTER_OUT_OF_MEMORY);
        counter_read_outputs state;
        EXPECT(!counter_run_read(model, &(counter_read_inputs){0}, &state));
        EXPECT(are_close(state.total.data, total, sizeof total));
        EXPECT(!counter_reset(model));
    }
    counter_destroy(model);
    return unused;
}

int main(void) {
    pthread_t threads[6];
    for (int i = 0; i < 6; i++)
        EXPECT(!pthread_create(&threads[i], NULL, i % 2 ? use_tagger : use_counter, NULL));
    for (int i = 0; i < 6; i++)
        pthread_join(threads[i], NULL);
    run_out_of_memory_at_every_point();
    return 0;
}
