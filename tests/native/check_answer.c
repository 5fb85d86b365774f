/* Calls net on the input in answers.h, with no C library. It returns 0 if the output is the one there. */
#include "answers.h"
#include "net.h"

int main(void) {
#ifdef NET_WORKSPACE_BYTES
    static char workspace[NET_WORKSPACE_BYTES(1)];
    const net_options options = {.workspace = workspace, .workspace_bytes = sizeof workspace};
#else
    const net_options options = {.threads = 3};
#endif
    net_model *model;
    net_serving_default_outputs out;
    if (net_create(&options, &model)) return 10;
    for (int call = 0; call < 2; call++) {
        if (net_run_serving_default(model, &(net_serving_default_inputs){.x = {x, X_SHAPE}}, &out)) return 11;
        for (size_t i = 0; i < sizeof y / sizeof *y; i++)
            if (!(__builtin_fabsf(out.y.data[i] - y[i]) < 1e-4f)) return 12;
    }
    if (net_run_serving_default(model, &(net_serving_default_inputs){.x = {x, {1, 1, 1, 99}}}, &out) != NET_BAD_ARGUMENT)
        return 13;
    if (!*net_error(model)) return 14;
    net_destroy(model);
    return 0;
}
