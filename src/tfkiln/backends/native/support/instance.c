#include "instance.h"

#include "sizes.h"

/* What the compiler counts on when it sizes a workspace. */
_Static_assert(sizeof(kiln_instance) + _Alignof(kiln_instance) <= 2048, "the instance has outgrown its share");
_Static_assert(sizeof(kiln_slot) == KILN_CACHE_LINE, "a slot has outgrown its share");
_Static_assert(sizeof(kiln_variable) <= 192 + 16 * KILN_MOST_AXES, "a variable has outgrown its share");

static int64_t bytes_in(const int64_t *shape, int rank, int width) {
    int64_t bytes = width;
    for (int axis = 0; axis < rank; axis++)
        bytes = kiln_size_times(bytes, kiln_size_of(shape[axis]));
    return bytes;
}

/* The instance, its slots, its variables and their values, in that order. Each is a whole number of cache lines. */
static size_t instance_bytes(const kiln_blueprint *blueprint) {
    size_t bytes = _Alignof(kiln_instance) + sizeof(kiln_instance) + blueprint->slots * sizeof(kiln_slot);
    for (int i = 0; i < blueprint->variables; i++)
        bytes += sizeof(kiln_variable) + blueprint->declarations[i].capacity;
    return bytes;
}

static kiln_instance *lay_out_instance(const kiln_blueprint *blueprint, void *memory) {
    kiln_instance *instance = kiln_aligned(memory, _Alignof(kiln_instance));
    kiln_slot *slots = (kiln_slot *)(instance + 1);
    kiln_variable *variables = (kiln_variable *)(slots + blueprint->slots);
    char *values = (char *)(variables + blueprint->variables);
    memset(instance, 0, values - (char *)instance);
    for (int i = 0; i < blueprint->variables; values += blueprint->declarations[i++].capacity)
        variables[i].memory = (kiln_slot){values, blueprint->declarations[i].capacity, NULL, 0};
    instance->blueprint = blueprint;
    instance->variables = variables;
    instance->context.slots = slots;
    instance->context.slot_count = blueprint->slots;
    instance->context.constants = blueprint->constants;
    return instance;
}

/* Says whether the workspace holds the slots at their fixed sizes. */
static bool fix_capacities(kiln_context *context, const int64_t *capacities) {
    int64_t total = 0;
    for (int i = 0; i < context->slot_count; i++) {
        context->slots[i].capacity = capacities[i] * (i == KILN_SCRATCH_SLOT ? context->pool.threads : 1);
        total += context->slots[i].capacity;
    }
    return total <= context->arena.capacity;
}

KILN_API kiln_status kiln_create(const kiln_blueprint *blueprint, kiln_settings settings, kiln_instance **created) {
    *created = NULL;
    kiln_allocator allocator = settings.allocator;
    if (settings.threads < 0 || !allocator.allocate != !allocator.release) return KILN_BAD_ARGUMENT;
    if (!settings.workspace && settings.workspace_bytes) return KILN_BAD_ARGUMENT;
#ifndef KILN_STATIC_MEMORY
    if (!allocator.allocate) allocator = kiln_heap();
#endif
    const size_t bytes = instance_bytes(blueprint), taken = bytes <= settings.workspace_bytes ? bytes : 0;
    void *block = !taken && allocator.allocate ? allocator.allocate(allocator.user, bytes) : NULL;
    if (!taken && !block) return KILN_OUT_OF_MEMORY;

    kiln_instance *instance = lay_out_instance(blueprint, taken ? settings.workspace : block);
    instance->block = block;
    instance->seed = settings.seed;
    instance->routines = settings.routines;
    instance->context.allocator = allocator;
    instance->context.may_shrink = !settings.allocator.allocate;
    void *rest = taken ? (char *)settings.workspace + taken : settings.workspace;
    kiln_open(&instance->context, settings.threads, rest, settings.workspace_bytes - taken);
    const bool fits = !blueprint->capacities || fix_capacities(&instance->context, blueprint->capacities);
    const kiln_status status = fits ? kiln_reset(instance) : KILN_OUT_OF_MEMORY;
    if (status)
        kiln_destroy(instance);
    else
        *created = instance;
    return status;
}

KILN_API void kiln_destroy(kiln_instance *instance) {
    if (!instance) return;
    const kiln_allocator allocator = instance->context.allocator;
    for (int i = 0; i < instance->blueprint->variables; i++)
        kiln_release_slot(&instance->context, &instance->variables[i].memory);
    kiln_close(&instance->context);
    if (instance->block) allocator.release(allocator.user, instance->block);
}

static void assign_variable(kiln_instance *instance, int index, const void *data, const int64_t *shape) {
    const kiln_declaration *declared = &instance->blueprint->declarations[index];
    kiln_variable *variable = &instance->variables[index];
    variable->has_value = data;
    if (!data) return;
    memcpy(variable->shape, shape, sizeof variable->shape);
    memcpy(variable->memory.data, data, (size_t)bytes_in(shape, declared->rank, declared->width));
}

/* Its present value is kept, in case the call yet fails. */
static kiln_status make_room_in_variable(kiln_instance *instance, int index) {
    const kiln_declaration *declared = &instance->blueprint->declarations[index];
    kiln_slot *memory = &instance->variables[index].memory;
    const int64_t bytes = bytes_in(instance->variables[index].next_shape, declared->rank, declared->width);
    if (bytes <= memory->capacity) return KILN_OK;
    const kiln_slot larger = kiln_allocate_slot(&instance->context, bytes + bytes / 2);
    if (!larger.data)
        return kiln_fail(&instance->context, KILN_OUT_OF_MEMORY, "a variable has no room to grow", 0, NULL);
    memcpy(larger.data, memory->data, (size_t)memory->capacity);
    kiln_release_slot(&instance->context, memory);
    *memory = larger;
    return KILN_OK;
}

KILN_API kiln_status kiln_reset(kiln_instance *instance) {
    if (!instance) return KILN_BAD_ARGUMENT;
    const kiln_blueprint *blueprint = instance->blueprint;
    for (int i = 0; i < blueprint->variables; i++)
        assign_variable(instance, i, blueprint->declarations[i].saved, blueprint->declarations[i].saved_shape);
    instance->calls = 0;
    if (!blueprint->initializer) return KILN_OK;
    kiln_tensor given[blueprint->variables + 1], made[blueprint->variables + 1];
    return kiln_call(instance, blueprint->initializer, given, made);
}

static bool lies_in(const void *data, const kiln_slot *slot) {
    return (uintptr_t)data - (uintptr_t)slot->data < (uint64_t)slot->capacity;
}

static kiln_status admit_input(kiln_context *context, kiln_tensor *input, int rank) {
    if (bytes_in(input->shape, rank, 1) == 0) {
        input->data = context;
        return KILN_OK;
    }
    if (!input->data) return kiln_fail(context, KILN_BAD_ARGUMENT, "an input's data is NULL", 0, NULL);
    bool is_ours = lies_in(input->data, &context->arena);
    for (int i = 0; context->scattered && i < context->slot_count; i++)
        is_ours |= context->slots[i].block && lies_in(input->data, &context->slots[i]);
    if (!is_ours) return KILN_OK;
    return kiln_fail(context, KILN_BAD_ARGUMENT, "an input lies in the model's workspace: copy it out first", 0, NULL);
}

KILN_API kiln_status kiln_call(kiln_instance *instance, const kiln_signature *signature, kiln_tensor *given,
                               kiln_tensor *made) {
    kiln_context *context = &instance->context;
    for (int i = 0; i < signature->inputs; i++)
        KILN_TRY(admit_input(context, &given[i], signature->input_ranks[i]));
    kiln_tensor *reads = given + signature->inputs, *writes = made + signature->outputs;
    for (int i = 0; i < signature->reads; i++) {
        kiln_variable *variable = &instance->variables[signature->read[i]];
        const char *no_value = instance->blueprint->declarations[signature->read[i]].no_value;
        if (!variable->has_value) return kiln_fail(context, KILN_CHECK_FAILED, no_value, 0, NULL);
        reads[i] = (kiln_tensor){variable->memory.data, variable->shape};
    }
    const uint64_t call = instance->calls++;
    const uint32_t seed[] = {(uint32_t)instance->seed, instance->seed >> 32, (uint32_t)call, call >> 32};
    reads[signature->reads] = (kiln_tensor){seed, (int64_t[]){4}};
    for (int i = 0; i < signature->writes; i++)
        writes[i].shape = instance->variables[signature->written[i]].next_shape;

    kiln_tidy(context);
    kiln_pool_begin_call(&context->pool);
    const kiln_status status = instance->routines[signature->routine](context, given, made);
    kiln_pool_end_call(&context->pool);
    KILN_TRY(status);

    for (int i = 0; i < signature->writes; i++)
        KILN_TRY(make_room_in_variable(instance, signature->written[i]));
    for (int i = 0; i < signature->writes; i++)
        assign_variable(instance, signature->written[i], writes[i].data, writes[i].shape);
    return KILN_OK;
}
