#include "text.h"

#include <stdarg.h>
#include <stdio.h>

#include "sizes.h"

/* What calls.py and handles.py set aside. */
_Static_assert(sizeof(kiln_text) <= 64, "the state of a call has outgrown its share");
_Static_assert(sizeof(kiln_string) == 16, "a string by its address must take 16 bytes");

enum { MOST_BYTES_QUOTED = 60, LEAST_GARBAGE = 1 << 16 };

KILN_API kiln_status kiln_refuse(const kiln_text *text, const char *format, ...) {
    if (text->is_quiet) return KILN_CHECK_FAILED;
    char message[KILN_MESSAGE_BYTES];
    const int length = snprintf(message, sizeof message, "%.300s: ", text->layer);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + length, sizeof message - length, format, arguments);
    va_end(arguments);
    return kiln_fail(text->context, KILN_CHECK_FAILED, message, 0, NULL);
}

KILN_API kiln_quotation kiln_quoted(kiln_string x) {
    kiln_quotation quotation = {"'"};
    char *to = quotation.text + 1;
    for (int64_t at = 0; at < x.size && at < MOST_BYTES_QUOTED; at++) {
        const uint8_t c = x.data[at];
        if (c >= ' ' && c <= '~' && c != '\\' && c != '\'')
            *to++ = (char)c;
        else
            to += snprintf(to, 5, "\\x%02x", c);
    }
    strcpy(to, x.size > MOST_BYTES_QUOTED ? "'..." : "'");
    return quotation;
}

typedef struct {
    const kiln_text *text;
    kiln_text_item *item;
    const void *job;
    ptrdiff_t first_failure;
} item_batch;

static void run_items(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end) {
    (void)thread;
    item_batch *batch = (item_batch *)job;
    while (begin < end && batch->item(batch->text, batch->job, begin) == KILN_OK)
        begin++;
    if (begin == end) return;
    ptrdiff_t known = __atomic_load_n(&batch->first_failure, __ATOMIC_RELAXED);
    while (begin < known &&
           !__atomic_compare_exchange_n(&batch->first_failure, &known, begin, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
}

KILN_API kiln_status kiln_each_item(kiln_text *text, kiln_text_item *item, const void *job, int64_t count,
                                    double cycles) {
    if (count < 2 || kiln_threads_for(text->thread, cycles) == 1) {
        for (int64_t index = 0; index < count; index++)
            KILN_TRY(item(text, job, index));
        return KILN_OK;
    }
    item_batch batch = {text, item, job, count};
    text->is_quiet = true;
    kiln_split(text->thread, run_items, &batch, count, cycles / (double)count);
    text->is_quiet = false;
    return batch.first_failure < count ? item(text, job, batch.first_failure) : KILN_OK;
}

KILN_API double kiln_text_cycles(const kiln_handle *x, int64_t count, double per_string, double per_byte) {
    int64_t bytes = 0;
    for (int64_t i = 0; i < count; i++)
        bytes += kiln_length_of(x[i]);
    return per_string * (double)count + per_byte * (double)bytes;
}

static kiln_status refuse_too_much_text(const kiln_text *text) {
    return kiln_fail(text->context, KILN_OUT_OF_MEMORY,
                     "a string must be under 2 GiB, and the strings of one call under 4 GiB. Feed a smaller batch", 0,
                     NULL);
}

/* Makes the heap hold all that lies before `end`. */
static kiln_status grow_heap(kiln_text *text, int64_t end) {
    if (end > KILN_LARGEST_HEAP) return refuse_too_much_text(text);
    KILN_TRY(kiln_reserve(text->context, text->slot, end, text->used));
    text->heap = text->context->slots[text->slot].data;
    text->used = end;
    return KILN_OK;
}

/* While strings are composed, their handles say how much room they have, and this bit marks those still to write. */
#define PENDING KILN_IN_POOL

typedef struct {
    kiln_composer *composer;
    const void *job;
    kiln_handle *y;
} composition;

static kiln_status compose_string(const kiln_text *text, const void *job, int64_t index) {
    const composition *self = job;
    const kiln_handle room = self->y[index];
    if (!(room & PENDING)) return KILN_OK;
    kiln_writer out = {text->heap + kiln_offset_of(room), 0, kiln_length_of(room)};
    KILN_TRY(self->composer(text, self->job, index, &out));
    if (out.size > KILN_LONGEST_STRING) return kiln_refuse(text, "a string would be 2 GiB or longer");
    self->y[index] = kiln_in_heap(kiln_offset_of(room), out.size) | (out.size > out.room ? PENDING : 0);
    return KILN_OK;
}

KILN_API kiln_status kiln_compose(kiln_text *text, kiln_composer *composer, const void *job, int64_t count,
                                  double cycles, const kiln_handle *like, int64_t extra, kiln_handle *y) {
    for (int64_t i = 0; i < count; i++)
        y[i] = PENDING | (kiln_handle)kiln_size_min((like ? kiln_length_of(like[i]) : 0) + extra, KILN_LONGEST_STRING);
    for (;;) {
        int64_t end = text->used, pending = 0;
        for (int64_t i = 0; i < count && end <= KILN_LARGEST_HEAP; i++) {
            if (!(y[i] & PENDING)) continue;
            y[i] = PENDING | kiln_in_heap(end, kiln_length_of(y[i]));
            end += kiln_length_of(y[i]);
            pending++;
        }
        if (!pending) return KILN_OK;
        KILN_TRY(grow_heap(text, end));
        const composition work = {composer, job, y};
        KILN_TRY(kiln_each_item(text, compose_string, &work, count, cycles * (double)pending / (double)count));
    }
}

KILN_API void kiln_lengths_to_splits(int64_t rows, int64_t *splits) {
    splits[0] = 0;
    for (int64_t row = 0; row < rows; row++)
        splits[row + 1] = kiln_size_min(splits[row] + splits[row + 1], KILN_LARGEST);
}

KILN_API kiln_status kiln_check_splits(kiln_text *text, int64_t rows, const int64_t *splits, int64_t total) {
    bool rises = rows >= 0 && splits[0] == 0 && splits[rows] == total;
    for (int64_t row = 0; row < rows; row++)
        rises &= splits[row] <= splits[row + 1];
    if (rises) return KILN_OK;
    return kiln_refuse(text, "row splits must rise from 0 to %lld, the number of values", (long long)total);
}

KILN_API kiln_status kiln_row_indices(kiln_text *text, int64_t rows, const int64_t *splits, int64_t *indices) {
    (void)text;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t place = 0, length = splits[row + 1] - splits[row]; place < length; place++)
            *indices++ = row, *indices++ = place;
    return KILN_OK;
}

KILN_API kiln_status kiln_pad_ragged(kiln_text *text, int64_t rows, const int64_t *splits, const void *values,
                                     int width, int64_t columns, const void *fill, void *y) {
    (void)text;
    for (int64_t row = 0; row < rows; row++) {
        char *to = (char *)y + row * columns * width;
        const int64_t length = splits[row + 1] - splits[row];
        memcpy(to, (const char *)values + splits[row] * width, (size_t)(length * width));
        for (int64_t place = length; place < columns; place++)
            width == 4 ? memcpy(to + place * 4, fill, 4) : memcpy(to + place * 8, fill, 8);
    }
    return KILN_OK;
}

KILN_API void kiln_open_text(kiln_text *text, kiln_context *context, const kiln_thread *thread, int slot,
                             const uint8_t *pool) {
    *text = (kiln_text){context, thread, pool, context->slots[slot].data, 0, slot, "the model", false};
}

KILN_API kiln_status kiln_take_strings(kiln_text *text, int64_t count, const kiln_string *x, kiln_handle *y) {
    int64_t end = text->used;
    for (int64_t i = 0; i < count; i++) {
        if (x[i].size < 0 || (x[i].size && !x[i].data))
            return kiln_fail(text->context, KILN_BAD_ARGUMENT, "a string has a negative size or NULL data", 0, NULL);
        if (x[i].size > KILN_LONGEST_STRING || end > KILN_LARGEST_HEAP) return refuse_too_much_text(text);
        y[i] = kiln_in_heap(end, x[i].size);
        end += x[i].size;
    }
    KILN_TRY(grow_heap(text, end));
    for (int64_t i = 0; i < count; i++)
        if (x[i].size) memcpy(text->heap + kiln_offset_of(y[i]), x[i].data, (size_t)x[i].size);
    return KILN_OK;
}

KILN_API kiln_status kiln_give_strings(kiln_text *text, int64_t count, const kiln_handle *x, kiln_string *y) {
    for (int64_t i = 0; i < count; i++)
        y[i] = kiln_read(text, x[i]);
    return KILN_OK;
}

KILN_API kiln_status kiln_begin_generation(kiln_text *text, void *generation) {
    *(kiln_generation *)generation = (kiln_generation){text->used, text->used + LEAST_GARBAGE};
    return KILN_OK;
}

static bool is_young(kiln_handle x, const kiln_generation *generation) {
    return !(x & KILN_IN_POOL) && kiln_offset_of(x) >= generation->start;
}

/* The survivors are copied past the end of the heap, and from there to where the generation starts. */
static kiln_status compact_generation(kiln_text *text, const kiln_generation *generation, int64_t live, int tensors,
                                      kiln_handle *const *carried, const int64_t *counts) {
    const int64_t staging = text->used;
    KILN_TRY(grow_heap(text, staging + live));
    int64_t moved = 0;
    for (int tensor = 0; tensor < tensors; tensor++)
        for (kiln_handle *x = carried[tensor], *end = x + counts[tensor]; x < end; x++) {
            if (!is_young(*x, generation)) continue;
            const kiln_string old = kiln_read(text, *x);
            memcpy(text->heap + staging + moved, old.data, (size_t)old.size);
            *x = kiln_in_heap(generation->start + moved, old.size);
            moved += old.size;
        }
    memmove(text->heap + generation->start, text->heap + staging, (size_t)live);
    text->used = generation->start + live;
    return KILN_OK;
}

KILN_API kiln_status kiln_collect(kiln_text *text, void *state, int tensors, kiln_handle *const *carried,
                                  const int64_t *counts) {
    kiln_generation *generation = state;
    int64_t live = 0, handles = 0;
    for (int tensor = 0; tensor < tensors; tensor++)
        handles += counts[tensor];
    /* A collection waits until the loop has made as many bytes as it will have to look at. */
    if (text->used < generation->collect_at + handles * (int64_t)sizeof(kiln_handle)) return KILN_OK;
    for (int tensor = 0; tensor < tensors; tensor++)
        for (int64_t i = 0; i < counts[tensor]; i++)
            if (is_young(carried[tensor][i], generation)) live += kiln_length_of(carried[tensor][i]);
    if (live <= (text->used - generation->start) / 2)
        KILN_TRY(compact_generation(text, generation, live, tensors, carried, counts));
    generation->collect_at = text->used + (text->used - generation->start) + LEAST_GARBAGE;
    return KILN_OK;
}

#undef PENDING
