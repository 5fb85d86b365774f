/* Prints the level of processor that tagger chose, and the sum of its answer. */
#include <stdio.h>

#include "answers.h"
#include "tagger/tagger.h"

int main(void) {
    tagger_model *model;
    tagger_serving_default_outputs out;
    if (tagger_create(NULL, &model)) return 1;
    if (tagger_run_serving_default(model, &(tagger_serving_default_inputs){{tokens, {2, 5}}}, &out)) return 1;
    double sum = 0;
    for (size_t i = 0; i < sizeof scores / sizeof *scores; i++)
        sum += out.scores.data[i];
    printf("%s %f\n", tagger_cpu(), sum);
    tagger_destroy(model);
}
