#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* For madvise. */
#endif

#include "context.h"

#ifndef KILN_FREESTANDING
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#endif

#include "port.h"
#include "sizes.h"

enum { MOST_NUMBERS_SHOWN = 8, LEAST_POLLED_BYTES = 64 << 10 };

/* An arena of more than SMALL_ARENA bytes is released after so many calls in a row that each needed under a quarter of
 * what the largest did. Getting it again costs less than the work of a call that fills it. */
enum { SMALL_ARENA = 8 << 20, SMALL_CALLS_TO_SHRINK = 4 };

#ifndef KILN_STATIC_MEMORY
/* malloc would keep a large block for later, once it was freed. Each block follows a header that holds its size. */
enum { LEAST_MAPPED_BYTES = 2 << 20, HEADER_BYTES = 16 };

static void *allocate_from_heap(void *user, size_t bytes) {
    (void)user;
    bytes += HEADER_BYTES;
    size_t *header = bytes < LEAST_MAPPED_BYTES ? malloc(bytes) : kiln_map_pages(bytes);
    if (!header) return NULL;
    *header = bytes;
    return (char *)header + HEADER_BYTES;
}

static void release_to_heap(void *user, void *block) {
    (void)user;
    size_t *header = (size_t *)((char *)block - HEADER_BYTES);
    *header < LEAST_MAPPED_BYTES ? free(header) : kiln_unmap_pages(header, *header);
}

KILN_API kiln_allocator kiln_heap(void) { return (kiln_allocator){allocate_from_heap, release_to_heap, NULL}; }
#endif

KILN_API kiln_slot kiln_allocate_slot(const kiln_context *context, int64_t bytes) {
    const kiln_allocator *allocator = &context->allocator;
    if (!allocator->allocate || bytes >= KILN_LARGEST || (uint64_t)bytes > SIZE_MAX / 2) return (kiln_slot){0};
    void *block = allocator->allocate(allocator->user, (size_t)bytes + KILN_CACHE_LINE);
    return block ? (kiln_slot){kiln_aligned(block, KILN_CACHE_LINE), bytes, block, 0} : (kiln_slot){0};
}

KILN_API void kiln_release_slot(const kiln_context *context, kiln_slot *slot) {
    if (slot->block) context->allocator.release(context->allocator.user, slot->block);
    slot->block = NULL;
}

static kiln_slot carve_slot(kiln_context *context, int64_t bytes) {
    if (bytes > context->arena.capacity - context->arena_used) return (kiln_slot){0};
    context->arena_used += bytes;
    return (kiln_slot){(char *)context->arena.data + context->arena_used - bytes, bytes, NULL, 0};
}

/* Even an empty buffer has an address. */
static kiln_slot empty_slot(kiln_context *context) { return (kiln_slot){.data = context}; }

static void gather_slots(kiln_context *context) {
    int64_t total = 0;
    for (int i = 0; i < context->slot_count; i++) {
        total += context->slots[i].capacity;
        kiln_release_slot(context, &context->slots[i]);
    }
    if (total > context->arena.capacity) {
        kiln_release_slot(context, &context->arena);
        context->arena = kiln_allocate_slot(context, total);
        if (!context->arena.data) context->arena = empty_slot(context);
    }
    context->arena_used = 0;
    context->scattered = false;
    for (int i = 0; i < context->slot_count; i++) {
        const kiln_slot slot = carve_slot(context, context->slots[i].capacity);
        context->slots[i] = slot.data ? slot : empty_slot(context);
    }
}

KILN_API void kiln_open(kiln_context *context, int threads, void *memory, size_t bytes) {
    context->arena = empty_slot(context);
    if (bytes > KILN_CACHE_LINE)
        context->arena = (kiln_slot){kiln_aligned(memory, KILN_CACHE_LINE), (int64_t)bytes - KILN_CACHE_LINE, NULL, 0};
    context->scattered = true;
    kiln_pool_open(&context->pool, threads);
    context->pool.cancellation = &context->cancellation;
}

static void release_memory(kiln_context *context) {
    for (int i = 0; i < context->slot_count; i++) {
        kiln_release_slot(context, &context->slots[i]);
        context->slots[i] = empty_slot(context);
    }
    kiln_release_slot(context, &context->arena);
    context->arena = empty_slot(context);
    context->arena_used = context->most_needed = 0;
}

KILN_API void kiln_close(kiln_context *context) {
    kiln_pool_close(&context->pool);
    release_memory(context);
}

static bool has_outlived_its_arena(kiln_context *context) {
    int64_t needed = 0;
    for (int i = 0; i < context->slot_count; i++) {
        needed += context->slots[i].needed;
        context->slots[i].needed = 0;
    }
    context->most_needed = kiln_size_max(context->most_needed, needed);
    context->small_calls = needed < context->most_needed / 4 ? context->small_calls + 1 : 0;
    return context->small_calls >= SMALL_CALLS_TO_SHRINK;
}

KILN_API void kiln_tidy(kiln_context *context) {
    const bool is_large = context->arena.block && context->arena.capacity > SMALL_ARENA;
    if (context->may_shrink && (is_large || context->scattered) && has_outlived_its_arena(context) && is_large)
        release_memory(context);
    if (context->scattered) gather_slots(context);
}

KILN_API kiln_status kiln_begin(kiln_context *context, int64_t scratch_floats, kiln_thread *thread) {
    context->message[0] = '\0';
    KILN_TRY(kiln_reserve(context, KILN_SCRATCH_SLOT, scratch_floats * 4 * context->pool.threads, 0));
    *thread = kiln_pool_enter(&context->pool, context->slots[KILN_SCRATCH_SLOT].data, scratch_floats);
    return KILN_OK;
}

static __attribute__((noinline)) kiln_status enlarge_slot(kiln_context *context, kiln_slot *slot, int64_t bytes,
                                                          int64_t kept) {
    /* Growing by at least half keeps the copying of a list that grows row by row linear. Any other slot gets just
     * what it asks for, which a memory budget counts on. */
    const int64_t wanted = kept ? kiln_size_max(bytes, slot->capacity + slot->capacity / 2) : bytes;
    const int64_t capacity = (wanted + KILN_CACHE_LINE - 1) / KILN_CACHE_LINE * KILN_CACHE_LINE;
    kiln_lock(&context->lock);
    kiln_slot larger = carve_slot(context, capacity);
    if (!larger.data) larger = kiln_allocate_slot(context, capacity);
    if (larger.data) {
        memcpy(larger.data, slot->data, (size_t)kept);
        kiln_release_slot(context, slot);
        larger.needed = slot->needed;
        *slot = larger;
        context->scattered = true;
    }
    kiln_unlock(&context->lock);
    if (larger.data) return KILN_OK;
    return kiln_fail(context, KILN_OUT_OF_MEMORY, "there is no memory for a tensor of {} bytes or more", 1,
                     &(kiln_shown){&bytes, -1, 'i', sizeof bytes});
}

KILN_API kiln_status kiln_reserve(kiln_context *context, int number, int64_t bytes, int64_t kept) {
    kiln_slot *slot = &context->slots[number];
    if (bytes >= LEAST_POLLED_BYTES) KILN_TRY(kiln_poll(context));
    if (bytes > slot->capacity) KILN_TRY(enlarge_slot(context, slot, bytes, kept));
    slot->needed = kiln_size_max(slot->needed, bytes);
    return KILN_OK;
}

KILN_API kiln_status kiln_reserve_result(kiln_context *context, int slot, int64_t bytes, int index, void **data) {
    *data = context->allocate_result ? context->allocate_result(context->cancellation.user, index, bytes) : NULL;
    if (*data) return kiln_poll(context);
    KILN_TRY(kiln_reserve(context, slot, bytes, 0));
    *data = context->slots[slot].data;
    return KILN_OK;
}

KILN_API kiln_status kiln_poll(kiln_context *context) {
    if (!kiln_is_cancelled(&context->pool)) return KILN_OK;
    return kiln_fail(context, KILN_CANCELLED, "the call was cancelled", 0, NULL);
}

#ifdef KILN_FREESTANDING
/* There is no printf, so each {} stays as it is. */
KILN_API kiln_status kiln_fail(kiln_context *context, kiln_status status, const char *message, int count,
                               const kiln_shown *shown) {
    (void)count, (void)shown;
    char *to = context->message;
    while (*message && to < context->message + KILN_MESSAGE_BYTES - 1)
        *to++ = *message++;
    *to = '\0';
    return status;
}
#else
static __attribute__((format(printf, 2, 3))) void say(kiln_context *context, const char *format, ...) {
    const size_t length = strlen(context->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context->message + length, KILN_MESSAGE_BYTES - length, format, arguments);
    va_end(arguments);
}

static void say_number(kiln_context *context, const kiln_shown *shown, int64_t at) {
    const void *data = shown->data;
    const bool wide = shown->width == 8;
    if (shown->kind == 'b')
        say(context, "%s", ((const bool *)data)[at] ? "True" : "False");
    else if (shown->kind == 'f')
        say(context, "%g", wide ? ((const double *)data)[at] : ((const float *)data)[at]);
    else if (shown->kind == 'u')
        say(context, "%llu", (unsigned long long)((const uint64_t *)data)[at]);
    else
        say(context, "%lld", (long long)(wide ? ((const int64_t *)data)[at] : ((const int32_t *)data)[at]));
}

static void say_numbers(kiln_context *context, const kiln_shown *shown) {
    if (shown->count < 0) {
        say_number(context, shown, 0);
        return;
    }
    say(context, "[");
    for (int64_t at = 0; at < shown->count && at < MOST_NUMBERS_SHOWN; at++) {
        if (at) say(context, ", ");
        say_number(context, shown, at);
    }
    say(context, "%s]", shown->count > MOST_NUMBERS_SHOWN ? ", ..." : "");
}

KILN_API kiln_status kiln_fail(kiln_context *context, kiln_status status, const char *message, int count,
                               const kiln_shown *shown) {
    kiln_lock(&context->lock);
    context->message[0] = '\0';
    for (const char *gap; count > 0 && (gap = strstr(message, "{}")); count--, message = gap + 2) {
        say(context, "%.*s", (int)(gap - message), message);
        say_numbers(context, shown++);
    }
    say(context, "%s", message);
    kiln_unlock(&context->lock);
    return status;
}
#endif

static void run_region(const kiln_thread *thread, const void *job, ptrdiff_t index) {
    kiln_region *region = (kiln_region *)job + index;
    region->status = region->run(region->context, thread, region->arguments);
}

KILN_API kiln_status kiln_side_by_side(const kiln_thread *thread, kiln_region *regions, int count, bool are_small) {
    if (are_small || !thread->pool || thread->pool->threads <= count)
        kiln_run(thread, run_region, regions, count);
    else
        for (int i = 0; i < count; i++)
            run_region(thread, regions, i);
    for (int i = 0; i < count; i++)
        KILN_TRY(regions[i].status);
    return kiln_poll(regions->context);
}

KILN_API double kiln_now(void) { return 1e-9 * (double)kiln_nanoseconds(false); }
