#include "text_hashes.h"

#include "sizes.h"
#include "text_tables.h"

KILN_INLINE uint64_t rotated_right(uint64_t x, int bits) { return x >> bits | x << (64 - bits); }

/* FarmHash's Fingerprint64, which has a formula for each range of sizes. */

#define FARM_0 0xc3a5c85c97cb3127u
#define FARM_1 0xb492b66fbe98f273u
#define FARM_2 0x9ae16a3b2f90404fu

typedef struct {
    uint64_t first, second;
} farm_pair;

KILN_INLINE uint64_t word_at(const uint8_t *from) { return kiln_little_endian(from, 8); }

KILN_INLINE uint64_t farm_fold(uint64_t u, uint64_t v, uint64_t factor) {
    return kiln_shift_mix((v ^ kiln_shift_mix((u ^ v) * factor)) * factor) * factor;
}

static uint64_t farm_up_to_16(const uint8_t *s, uint64_t size) {
    const uint64_t factor = FARM_2 + size * 2;
    if (size >= 8) {
        const uint64_t a = word_at(s) + FARM_2, b = word_at(s + size - 8);
        return farm_fold(rotated_right(b, 37) * factor + a, (rotated_right(a, 25) + b) * factor, factor);
    }
    if (size >= 4)
        return farm_fold(size + (kiln_little_endian(s, 4) << 3), kiln_little_endian(s + size - 4, 4), factor);
    if (size == 0) return FARM_2;
    const uint64_t y = s[0] + ((uint64_t)s[size / 2] << 8), z = size + ((uint64_t)s[size - 1] << 2);
    return kiln_shift_mix(y * FARM_2 ^ z * FARM_0) * FARM_2;
}

static uint64_t farm_up_to_64(const uint8_t *s, uint64_t size) {
    const uint64_t factor = FARM_2 + size * 2, a = word_at(s) * (size <= 32 ? FARM_1 : FARM_2), b = word_at(s + 8);
    const uint64_t c = word_at(s + size - 8) * factor, d = word_at(s + size - 16) * FARM_2;
    const uint64_t y = rotated_right(a + b, 43) + rotated_right(c, 30) + d;
    const uint64_t z = farm_fold(y, a + rotated_right(b + FARM_2, 18) + c, factor);
    if (size <= 32) return z;
    const uint64_t e = word_at(s + 16) * factor, f = word_at(s + 24);
    const uint64_t g = (y + word_at(s + size - 32)) * factor, h = (z + word_at(s + size - 24)) * factor;
    return farm_fold(rotated_right(e + f, 43) + rotated_right(g, 30) + h, e + rotated_right(f + a, 18) + g, factor);
}

KILN_INLINE farm_pair farm_half_block(const uint8_t *s, uint64_t a, uint64_t b) {
    const uint64_t last = word_at(s + 24), begun = a + word_at(s), summed = begun + word_at(s + 8) + word_at(s + 16);
    return (farm_pair){summed + last, rotated_right(b + begun + last, 21) + rotated_right(summed, 44) + begun};
}

typedef struct {
    uint64_t x, y, z;
    farm_pair v, w;
} farm_state;

/* Takes in 64 bytes. The last block has a factor and a weight of its own. */
KILN_INLINE farm_state farm_block(farm_state old, const uint8_t *s, uint64_t factor, uint64_t weight) {
    const uint64_t x = rotated_right(old.x + old.y + old.v.first + word_at(s + 8), 37) * factor ^ old.w.second * weight;
    const uint64_t y =
        rotated_right(old.y + old.v.second + word_at(s + 48), 42) * factor + old.v.first * weight + word_at(s + 40);
    const uint64_t z = rotated_right(old.z + old.w.first, 33) * factor;
    const farm_pair v = farm_half_block(s, old.v.second * factor, x + old.w.first);
    return (farm_state){z, y, x, v, farm_half_block(s + 32, z + old.w.second, y + word_at(s + 16))};
}

static uint64_t farm_blocks(const uint8_t *s, uint64_t size) {
    const uint64_t seed = 81, y = seed * FARM_1 + 113;
    farm_state state = {seed * FARM_2 + word_at(s), y, kiln_shift_mix(y * FARM_2 + 113) * FARM_2, {0, 0}, {0, 0}};
    for (uint64_t at = 0; at + 64 < size; at += 64)
        state = farm_block(state, s + at, FARM_1, 1);
    const uint64_t factor = FARM_1 + ((state.z & 0xff) << 1);
    state.w.first += (size - 1) & 63;
    state.v.first += state.w.first;
    state.w.first += state.v.first;
    state = farm_block(state, s + size - 64, factor, 9);
    return farm_fold(farm_fold(state.v.first, state.w.first, factor) + kiln_shift_mix(state.y) * FARM_0 + state.z,
                     farm_fold(state.v.second, state.w.second, factor) + state.x, factor);
}

static uint64_t farmhash(kiln_string x) {
    const uint64_t size = (uint64_t)x.size;
    return size <= 16   ? farm_up_to_16(x.data, size)
           : size <= 64 ? farm_up_to_64(x.data, size)
                        : farm_blocks(x.data, size);
}

/* SipHash-2-4 */

KILN_INLINE void sip_rounds(uint64_t v[4], int count) {
    while (count--) {
        v[0] += v[1], v[2] += v[3];
        v[1] = rotated_right(v[1], 51) ^ v[0], v[3] = rotated_right(v[3], 48) ^ v[2], v[0] = rotated_right(v[0], 32);
        v[2] += v[1], v[0] += v[3];
        v[1] = rotated_right(v[1], 47) ^ v[2], v[3] = rotated_right(v[3], 43) ^ v[0], v[2] = rotated_right(v[2], 32);
    }
}

static uint64_t siphash(kiln_string x, const uint64_t key[2]) {
    uint64_t v[4] = {0x736f6d6570736575u ^ key[0], 0x646f72616e646f6du ^ key[1], 0x6c7967656e657261u ^ key[0],
                     0x7465646279746573u ^ key[1]};
    for (int64_t at = 0; at <= x.size; at += 8) {
        const int64_t left = x.size - at;
        const uint64_t word =
            left >= 8 ? word_at(x.data + at) : kiln_load_tail(x.data + at, left) | (uint64_t)x.size << 56;
        v[3] ^= word;
        sip_rounds(v, 2);
        v[0] ^= word;
    }
    v[2] ^= 0xff;
    sip_rounds(v, 4);
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}

static uint64_t hash_with(kiln_hash hash, const uint64_t *key, kiln_string x) {
    return hash == KILN_FARMHASH ? farmhash(x) : hash == KILN_MURMUR ? kiln_murmur(x) : siphash(x, key);
}

typedef struct {
    const kiln_handle *x;
    kiln_hash hash;
    const uint64_t *key;
    uint64_t buckets, *y;
} hash_job;

static kiln_status hash_string(const kiln_text *text, const void *job, int64_t index) {
    const hash_job *self = job;
    const uint64_t hash = hash_with(self->hash, self->key, kiln_read(text, self->x[index]));
    self->y[index] = self->buckets ? hash % self->buckets : hash;
    return KILN_OK;
}

KILN_API kiln_status kiln_hash_strings(kiln_text *text, int64_t count, const kiln_handle *x, kiln_hash hash,
                                       const uint64_t *key, int64_t buckets, uint64_t *y) {
    const hash_job job = {x, hash, key, (uint64_t)buckets, y};
    return kiln_each_item(text, hash_string, &job, count, kiln_text_cycles(x, count, 35, 0.3));
}

KILN_API kiln_status kiln_hash_rows(kiln_text *text, int64_t rows, int64_t columns, const uint8_t *x, kiln_hash hash,
                                    const uint64_t *key, uint64_t *y) {
    (void)text;
    for (int64_t row = 0; row < rows; row++)
        y[row] = hash_with(hash, key, (kiln_string){x + row * columns, columns});
    return KILN_OK;
}

/* Crosses */

KILN_API kiln_status kiln_sparse_splits(kiln_text *text, int64_t entries, int64_t rank, const int64_t *indices,
                                        int64_t rows, int64_t *splits) {
    (void)text;
    int64_t at = splits[0] = 0;
    for (int64_t row = 0; row < rows; splits[++row] = at)
        while (at < entries && indices[at * rank] == row)
            at++;
    return KILN_OK;
}

KILN_API kiln_status kiln_count_combinations(kiln_text *text, kiln_cross_columns columns, const int64_t *totals,
                                             int64_t *splits) {
    for (int64_t column = 0; column < columns.count; column++) {
        const int64_t *given = columns.splits[column];
        KILN_TRY(kiln_check_splits(text, columns.rows, given, kiln_size_min(given[columns.rows], totals[column])));
        for (int64_t row = 0; row < columns.rows; row++)
            splits[row + 1] = kiln_size_times(column ? splits[row + 1] : 1, given[row + 1] - given[row]);
    }
    kiln_lengths_to_splits(columns.rows, splits);
    return KILN_OK;
}

KILN_API kiln_status kiln_list_combinations(kiln_text *text, kiln_cross_columns columns, const int64_t *splits,
                                            uint64_t *y) {
    (void)text;
    for (int64_t row = 0; row < columns.rows; row++) {
        int64_t repeats = 1; /* How many combinations in a row share a value of this column. */
        for (int64_t column = columns.count - 1; column >= 0 && splits[row] < splits[row + 1]; column--) {
            const int64_t begin = columns.splits[column][row], end = columns.splits[column][row + 1];
            for (int64_t at = splits[row], pick = begin; at < splits[row + 1]; pick = pick + 1 < end ? pick + 1 : begin)
                for (const int64_t stop = at + repeats; at < stop; at++)
                    y[at * columns.count + column] = columns.values[column][pick];
            repeats *= end - begin;
        }
    }
    return KILN_OK;
}

static uint64_t chain_hash(uint64_t first, uint64_t second) {
    const uint64_t factor = KILN_MURMUR_FACTOR;
    const uint64_t mixed = (first ^ factor ^ kiln_shift_mix(second * factor) * factor) * factor;
    return kiln_shift_mix(kiln_shift_mix(mixed) * factor);
}

KILN_API kiln_status kiln_chain_hashes(kiln_text *text, int64_t rows, int64_t columns, const uint64_t *x,
                                       const uint64_t *seed, const int64_t *buckets, int64_t *y) {
    (void)text;
    const uint64_t modulus = (uint64_t)(*buckets > 0 ? *buckets : INT64_MAX);
    for (int64_t row = 0; row < rows; row++, x += columns) {
        uint64_t hash = seed ? chain_hash(*seed, x[0]) : x[0];
        for (int64_t column = 1; column < columns; column++)
            hash = chain_hash(hash, x[column]);
        y[row] = (int64_t)(hash % modulus);
    }
    return KILN_OK;
}
