/* Tables whose keys are strings, laid out by the compiler. */
#ifndef KILN_TEXT_TABLES_H
#define KILN_TEXT_TABLES_H

#include "text.h"

#define KILN_MURMUR_FACTOR 0xc6a4a7935bd1e995u

/* The last 0 to 7 bytes of a string, without a loop and without reading past them. */
KILN_INLINE uint64_t kiln_load_tail(const uint8_t *from, int64_t count) {
    if (count >= 4) return kiln_little_endian(from, 4) | kiln_little_endian(from + count - 4, 4) << 8 * (count - 4);
    if (count == 0) return 0;
    return from[0] | (uint64_t)from[count / 2] << 8 * (count / 2) | (uint64_t)from[count - 1] << 8 * (count - 1);
}

KILN_INLINE uint64_t kiln_shift_mix(uint64_t x) { return x ^ x >> 47; }

/* MurmurHash64A, with TensorFlow's seed. */
KILN_INLINE uint64_t kiln_murmur(kiln_string x) {
    const uint64_t factor = KILN_MURMUR_FACTOR;
    uint64_t state = 0xdecafcaffe ^ (uint64_t)x.size * factor;
    for (; x.size >= 8; x.data += 8, x.size -= 8)
        state = (state ^ kiln_shift_mix(kiln_little_endian(x.data, 8) * factor) * factor) * factor;
    if (x.size) state = (state ^ kiln_load_tail(x.data, x.size)) * factor;
    return kiln_shift_mix(kiln_shift_mix(state) * factor);
}

/* The keys are sorted by their hashes, and a hash's leading bits pick the bucket that says where to start looking. The
 * buckets are fixed before any input is seen, so no input can make a search long. */
typedef struct {
    int shift;
    const int32_t *buckets;
    const uint64_t *hashes;
    const kiln_handle *keys;
} kiln_string_table;

/* The position of `key` among the table's, or -1. */
KILN_INLINE int32_t kiln_position_of(const kiln_text *text, const kiln_string_table *table, kiln_string key) {
    const uint64_t hash = kiln_murmur(key);
    const int32_t *bucket = table->buckets + (hash >> table->shift);
    for (int32_t at = bucket[0]; at < bucket[1]; at++) {
        if (table->hashes[at] != hash) continue;
        const kiln_string known = kiln_read(text, table->keys[at]);
        /* Each step of the hash can be undone, so among keys of one size up to a word it has no collisions. */
        if (known.size == key.size && (key.size <= 8 || kiln_same(known, key))) return at;
    }
    return -1;
}

KILN_API kiln_status kiln_look_up(kiln_text *text, int64_t count, const kiln_handle *x, kiln_string_table table,
                                  int32_t *positions);

#endif
