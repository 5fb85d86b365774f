/* Strings in generated code.
 *
 * An element of a string tensor is a 64-bit handle, which holds an offset and a size. Generated loops move handles as
 * they move any integer, and only the kernels in this folder look at the bytes. A handle of zero is the empty string.
 *
 * The bytes lie either in the pool, which holds the model's constant strings, or in the heap, a slot of the arena that
 * grows during a call. Bytes never change once written, so a substring shares those of its parent. The heap may move
 * when it grows: a handle stays valid, but a pointer from kiln_read does not.
 */
#ifndef KILN_TEXT_H
#define KILN_TEXT_H

#include "context.h"

/* Bits 0 to 30 are the size, bit 31 is set for the pool, and bits 32 to 63 are the offset. */
typedef uint64_t kiln_handle;

#define KILN_LONGEST_STRING ((int64_t)INT32_MAX)
#define KILN_LARGEST_HEAP ((int64_t)UINT32_MAX)
#define KILN_IN_POOL ((kiln_handle)1 << 31)

/* A string by its address. The inputs and outputs of a generated function are arrays of these. */
typedef struct {
    const uint8_t *data;
    int64_t size;
} kiln_string;

/* The strings of one call. */
typedef struct {
    kiln_context *context;
    const kiln_thread *thread;
    const uint8_t *pool;
    uint8_t *heap;
    int64_t used;
    int slot;
    const char *layer; /* The one that is running, for messages. */
    bool is_quiet;     /* While threads share a kernel, a failure leaves no message. */
} kiln_text;

KILN_INLINE int64_t kiln_length_of(kiln_handle x) { return (int64_t)(x & KILN_LONGEST_STRING); }
KILN_INLINE int64_t kiln_offset_of(kiln_handle x) { return (int64_t)(x >> 32); }
KILN_INLINE kiln_handle kiln_in_heap(int64_t offset, int64_t size) { return (uint64_t)offset << 32 | (uint64_t)size; }

KILN_INLINE kiln_string kiln_read(const kiln_text *text, kiln_handle x) {
    return (kiln_string){(x & KILN_IN_POOL ? text->pool : text->heap) + kiln_offset_of(x), kiln_length_of(x)};
}

/* A handle for `part`, which lies within the bytes of `whole`. */
KILN_INLINE kiln_handle kiln_substring(const kiln_text *text, kiln_handle whole, kiln_string part) {
    const uint8_t *base = whole & KILN_IN_POOL ? text->pool : text->heap;
    return kiln_in_heap(part.data - base, part.size) | (whole & KILN_IN_POOL);
}

KILN_INLINE kiln_string kiln_between(kiln_string x, int64_t begin, int64_t end) {
    return (kiln_string){x.data + begin, end - begin};
}

KILN_INLINE bool kiln_same(kiln_string a, kiln_string b) {
    return a.size == b.size && memcmp(a.data, b.data, (size_t)a.size) == 0;
}

KILN_INLINE bool kiln_is_space(uint8_t c) { return c == ' ' || (c >= '\t' && c <= '\r'); }

KILN_INLINE kiln_string kiln_stripped(kiln_string x) {
    while (x.size && kiln_is_space(x.data[x.size - 1]))
        x.size--;
    while (x.size && kiln_is_space(x.data[0]))
        x.data++, x.size--;
    return x;
}

/* Unaligned and little-endian, as every format here is. */
KILN_INLINE uint64_t kiln_little_endian(const uint8_t *from, size_t count) {
    uint64_t word = 0;
    memcpy(&word, from, count);
    return word;
}

/* Errors */

KILN_INLINE kiln_text *kiln_in_layer(kiln_text *text, const char *layer) {
    text->layer = layer;
    return text;
}

/* Fails the call, as TensorFlow would on this input. */
KILN_API __attribute__((cold, format(printf, 2, 3))) kiln_status kiln_refuse(const kiln_text *text, const char *format,
                                                                             ...);

/* The beginning of a string, in quotes, with all but printable ASCII escaped. */
typedef struct {
    char text[256];
} kiln_quotation;

KILN_API kiln_quotation kiln_quoted(kiln_string x);

/* Running over a batch */

typedef kiln_status kiln_text_item(const kiln_text *text, const void *job, int64_t index);

/* Runs items 0 to count - 1 on as many threads as pay for `cycles` in all. The message is that of the first item that
 * fails, however the threads shared the work. */
KILN_API kiln_status kiln_each_item(kiln_text *text, kiln_text_item *item, const void *job, int64_t count,
                                    double cycles);

/* The cycles that a pass over strings takes. */
KILN_API double kiln_text_cycles(const kiln_handle *x, int64_t count, double per_string, double per_byte);

/* Making new strings */

/* Counts on past its room without writing, which tells how much room the string needs. */
typedef struct {
    uint8_t *data;
    int64_t size, room;
} kiln_writer;

/* Where to write `size` more bytes, or NULL if they do not fit. */
KILN_INLINE uint8_t *kiln_extend(kiln_writer *out, int64_t size) {
    out->size += size;
    return out->size <= out->room ? out->data + out->size - size : NULL;
}

KILN_INLINE void kiln_put(kiln_writer *out, kiln_string x) {
    uint8_t *to = kiln_extend(out, x.size);
    if (to) memcpy(to, x.data, (size_t)x.size);
}

KILN_INLINE void kiln_put_byte(kiln_writer *out, uint8_t byte) {
    uint8_t *to = kiln_extend(out, 1);
    if (to) *to = byte;
}

typedef kiln_status kiln_composer(const kiln_text *text, const void *job, int64_t index, kiln_writer *out);

/* Makes `count` strings in the heap. Each first gets the size of its element of `like`, which may be NULL, and `extra`
 * bytes more. One that turns out longer is composed again, in all the room that it asked for. */
KILN_API kiln_status kiln_compose(kiln_text *text, kiln_composer *composer, const void *job, int64_t count,
                                  double cycles, const kiln_handle *like, int64_t extra, kiln_handle *y);

/* Rows. Row i of a ragged tensor has the values from splits[i] up to splits[i + 1]. */

/* Turns the length of each row i, held in splits[i + 1], into splits. */
KILN_API void kiln_lengths_to_splits(int64_t rows, int64_t *splits);

/* Fails unless the splits rise from 0 to `total`. */
KILN_API kiln_status kiln_check_splits(kiln_text *text, int64_t rows, const int64_t *splits, int64_t total);

/* The row and the place in that row of each value: the indices of a sparse matrix. */
KILN_API kiln_status kiln_row_indices(kiln_text *text, int64_t rows, const int64_t *splits, int64_t *indices);

/* A matrix of `columns` values of `width` bytes, with `fill` after the values of each row. */
KILN_API kiln_status kiln_pad_ragged(kiln_text *text, int64_t rows, const int64_t *splits, const void *values,
                                     int width, int64_t columns, const void *fill, void *y);

/* The life of the heap */

KILN_API void kiln_open_text(kiln_text *text, kiln_context *context, const kiln_thread *thread, int slot,
                             const uint8_t *pool);

/* Copies the caller's strings into the heap. */
KILN_API kiln_status kiln_take_strings(kiln_text *text, int64_t count, const kiln_string *x, kiln_handle *y);

/* The addresses of strings, once the heap has stopped growing. */
KILN_API kiln_status kiln_give_strings(kiln_text *text, int64_t count, const kiln_handle *x, kiln_string *y);

/* What a loop knows about the strings that its iterations make. */
typedef struct {
    int64_t start, collect_at;
} kiln_generation;

KILN_API kiln_status kiln_begin_generation(kiln_text *text, void *generation);

/* Called as an iteration begins, when the only live strings that the loop has made are among its loop-carried values.
 * Now and then it moves those together, updates their handles in place, and so frees the rest. */
KILN_API kiln_status kiln_collect(kiln_text *text, void *generation, int tensors, kiln_handle *const *carried,
                                  const int64_t *counts);

#endif
