/* An instance of a model in a generated library: a context, and the values of the model's variables. The library
 * defines KILN_MOST_AXES first, as the highest rank of any variable. */
#ifndef KILN_INSTANCE_H
#define KILN_INSTANCE_H

#include "context.h"

typedef struct {
    const char *no_value; /* The message for reading it before it has a value. */
    int rank, width;
    int64_t capacity; /* Bytes set aside for it in the instance. */
    const void *saved;
    int64_t saved_shape[KILN_MOST_AXES];
} kiln_declaration;

typedef struct {
    kiln_slot memory;
    bool has_value;
    int64_t shape[KILN_MOST_AXES], next_shape[KILN_MOST_AXES];
} kiln_variable;

/* The routine takes the inputs, the variables that it reads, and a seed. It gives the outputs, and then new values for
 * the variables that it writes. */
typedef struct {
    int routine; /* Its place among the routines. */
    int inputs, reads, outputs, writes;
    const int *input_ranks, *read, *written;
} kiln_signature;

typedef struct {
    const void *const *constants;
    int slots, variables;
    const kiln_declaration *declarations;
    const int64_t *capacities; /* Of the slots, if they are fixed and nothing may be allocated. */
    const kiln_signature *initializer;
} kiln_blueprint;

typedef struct {
    kiln_context context;
    const kiln_blueprint *blueprint;
    kiln_routine *const *routines;
    kiln_variable *variables;
    void *block; /* What to release, unless the instance is in the caller's workspace. */
    uint64_t seed, calls;
} kiln_instance;

typedef struct {
    kiln_routine *const *routines; /* As compiled for this processor. */
    int threads;
    uint64_t seed;
    void *workspace;
    size_t workspace_bytes;
    kiln_allocator allocator;
} kiln_settings;

KILN_API kiln_status kiln_create(const kiln_blueprint *blueprint, kiln_settings settings, kiln_instance **created);
KILN_API void kiln_destroy(kiln_instance *instance);
KILN_API kiln_status kiln_reset(kiln_instance *instance);

/* `given` and `made` begin with the inputs and the outputs, and have room for what else the routine takes and gives.
 * Variables change only if the call succeeds. */
KILN_API kiln_status kiln_call(kiln_instance *instance, const kiln_signature *signature, kiln_tensor *given,
                               kiln_tensor *made);

#endif
