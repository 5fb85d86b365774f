/* Says which word each clip holds. On a real board the samples would come from a microphone. */
#include "board/board.h"
#include "clips.h"
#include "spotter.h"

enum { SAMPLES = 8000 };

static const char *const words[] = {"yes", "no", "stop", "go"};
static char workspace[SPOTTER_WORKSPACE_BYTES(1)];
static int8_t levels[SAMPLES];

/* From an unsigned 8-bit sample to the level that the model takes for it. */
static int8_t level_of(uint8_t sample) {
    const float steps = (sample - 128) / 128.0f / SPOTTER_SERVING_DEFAULT_INPUTS_AUDIO_SCALE;
    const int level = (int)(steps + (steps < 0 ? -0.5f : 0.5f)) + SPOTTER_SERVING_DEFAULT_INPUTS_AUDIO_ZERO_POINT;
    return level < -128 ? -128 : level > 127 ? 127 : level;
}

int main(void) {
    spotter_model *model;
    if (spotter_create(&(spotter_options){.workspace = workspace, .workspace_bytes = sizeof workspace}, &model)) return 1;
    for (size_t clip = 0; clip < sizeof clips / sizeof *clips; clip++) {
        for (int i = 0; i < SAMPLES; i++)
            levels[i] = level_of(clips[clip].samples[i]);

        spotter_serving_default_inputs inputs = {.audio = {levels, {1, SAMPLES, 1}}};
        spotter_serving_default_outputs outputs;
        if (spotter_run_serving_default(model, &inputs, &outputs)) {
            board_print(spotter_error(model));
            return 1;
        }
        int best = 0;
        for (int word = 1; word < outputs.word.shape[1]; word++)
            if (outputs.word.data[word] > outputs.word.data[best]) best = word;
        board_print(clips[clip].name);
        board_print(": ");
        board_print(words[best]);
        board_print("\n");
    }
    return 0;
}
