/* What a generated function runs in: its threads, its memory and its last error. */
#ifndef KILN_CONTEXT_H
#define KILN_CONTEXT_H

#include "threads.h"

typedef enum { KILN_OK, KILN_BAD_ARGUMENT, KILN_CHECK_FAILED, KILN_OUT_OF_MEMORY, KILN_CANCELLED } kiln_status;

#define KILN_TRY(call)                                                                                                 \
    do {                                                                                                               \
        const kiln_status tried = (call);                                                                              \
        if (__builtin_expect(tried, KILN_OK)) return tried;                                                            \
    } while (0)

/* Dense and row-major. */
typedef struct {
    const void *data;
    int64_t *shape;
} kiln_tensor;

/* Memory that the compiler has given to a series of buffers whose lives do not overlap. */
typedef struct {
    _Alignas(KILN_CACHE_LINE) void *data; /* Loops that run side by side each exchange their own slots. */
    int64_t capacity;
    void *block;    /* What to release, if the slot has outgrown the arena. */
    int64_t needed; /* The most that the present call has asked of it. */
} kiln_slot;

typedef struct {
    void *(*allocate)(void *user, size_t bytes); /* NULL if nothing may be allocated. */
    void (*release)(void *user, void *block);
    void *user;
} kiln_allocator;

enum { KILN_SCRATCH_SLOT = 0, KILN_MESSAGE_BYTES = 1024 };

/* A call back to the program, for an op that only it can run. Says whether that succeeded. */
typedef bool kiln_host_function(void *user, int64_t session, int64_t number, int64_t *words);

/* Memory for output number `index` that its caller will keep, so that it need not be copied out of the arena. NULL
 * leaves the output in the arena. */
typedef void *kiln_result_allocator(void *user, int index, int64_t bytes);

/* Slots lie side by side in one arena. One that turns out too small moves to a block of its own, and before the next
 * call an arena is made that holds them all again. So calls of sizes that have been seen allocate nothing. */
typedef struct {
    kiln_slot arena;
    int64_t arena_used;
    bool scattered;
    bool may_shrink;     /* Whether a large arena is released once calls have become much smaller. */
    int64_t most_needed; /* By one call, since the arena last shrank. */
    int small_calls;     /* In a row. */
    kiln_allocator allocator;
    kiln_slot *slots;
    int slot_count;
    kiln_pool pool;
    kiln_cancellation cancellation;
    kiln_host_function *call_host;          /* It gets the cancellation's `user`. */
    kiln_result_allocator *allocate_result; /* It gets the cancellation's `user`, and may be NULL. */
    const void *const *constants;
    double *seconds; /* For each step, if the code was generated to time them. */
    kiln_flag lock;  /* Loops that run side by side may both grow a slot, or both fail. */
    char message[KILN_MESSAGE_BYTES];
} kiln_context;

typedef kiln_status kiln_routine(kiln_context *context, const kiln_tensor *inputs, kiln_tensor *outputs);

#ifndef KILN_STATIC_MEMORY
KILN_API kiln_allocator kiln_heap(void);
#endif

/* A block of its own, whose data is NULL if there is no such memory. */
KILN_API kiln_slot kiln_allocate_slot(const kiln_context *context, int64_t bytes);
KILN_API void kiln_release_slot(const kiln_context *context, kiln_slot *slot);

KILN_INLINE void *kiln_aligned(void *memory, size_t alignment) {
    return (char *)memory + -(uintptr_t)memory % alignment;
}

/* The caller has zeroed the context and its slots, and then set the allocator, the slots and the constants. `memory`,
 * which may be empty, is the first arena. */
KILN_API void kiln_open(kiln_context *context, int threads, void *memory, size_t bytes);
KILN_API void kiln_close(kiln_context *context);

/* Goes between calls, and ends the life of the last one's outputs. It puts the slots back in one arena, or releases a
 * large arena that calls no longer need. */
KILN_API void kiln_tidy(kiln_context *context);

/* Starts a routine. Each thread gets `scratch_floats`. */
KILN_API kiln_status kiln_begin(kiln_context *context, int64_t scratch_floats, kiln_thread *thread);

/* Makes a slot hold at least `bytes`, of which the first `kept` stay as they are. */
KILN_API kiln_status kiln_reserve(kiln_context *context, int slot, int64_t bytes, int64_t kept);

/* As kiln_reserve, for the buffer that will be output number `index`. Sets `data` to where that lies. */
KILN_API kiln_status kiln_reserve_result(kiln_context *context, int slot, int64_t bytes, int index, void **data);

/* Fails if the call has been cancelled. Loops poll, and so does reserving a large buffer, which much work follows. */
KILN_API kiln_status kiln_poll(kiln_context *context);

KILN_INLINE void kiln_swap(kiln_slot *a, kiln_slot *b) {
    void *const data = a->data, *const block = a->block;
    const int64_t capacity = a->capacity;
    a->data = b->data, a->capacity = b->capacity, a->block = b->block;
    b->data = data, b->capacity = capacity, b->block = block;
}

/* Numbers for a message. `kind` is 'i', 'u', 'f' or 'b', and a negative `count` marks a scalar. */
typedef struct {
    const void *data;
    int64_t count;
    char kind;
    int width;
} kiln_shown;

/* Sets the message, in which each {} stands for the next of `shown`, and returns `status`. */
KILN_API __attribute__((cold)) kiln_status kiln_fail(kiln_context *context, kiln_status status, const char *message,
                                                     int count, const kiln_shown *shown);

/* Generated loops and regions take an array of these. */
typedef union {
    const void *from;
    void *to;
    int64_t size;
} kiln_argument;

typedef struct {
    kiln_status (*run)(kiln_context *context, const kiln_thread *thread, const kiln_argument *arguments);
    kiln_context *context;
    const kiln_argument *arguments;
    kiln_status status;
} kiln_region;

/* Gives each region one thread, unless they are large and that would leave threads idle. */
KILN_API kiln_status kiln_side_by_side(const kiln_thread *thread, kiln_region *regions, int count, bool are_small);

KILN_API double kiln_now(void);

#endif
