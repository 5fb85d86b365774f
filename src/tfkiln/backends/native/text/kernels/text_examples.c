#include "text_examples.h"

#include <stdio.h>

#include "text_wire.h"

enum { FIRST_FIELD = KILN_TAG(1, KILN_DELIMITED), SECOND_FIELD = KILN_TAG(2, KILN_DELIMITED) };

/* The list that an encoded Feature begins with, or 0 if it begins with anything else. */
static int kind_of_feature(kiln_string feature) {
    const int tag = feature.data[0];
    return (tag & 7) == KILN_DELIMITED && tag >> 3 <= KILN_INT64_LIST ? tag >> 3 : 0;
}

/* Finding features */

typedef struct {
    const kiln_handle *records;
    int64_t count;
    kiln_feature_place place;
    kiln_string_table table;
    const bool *skips_empty;
    kiln_handle *found;
} feature_search;

static bool skip_unknown_field(kiln_string *reader) {
    uint64_t tag, number;
    kiln_string skipped;
    if (!kiln_read_varint(reader, &tag)) return false;
    switch (tag & 7) {
    case KILN_VARINT: return kiln_read_varint(reader, &number);
    case KILN_FIXED64: return kiln_read_bytes(reader, 8, &skipped);
    case KILN_FIXED32: return kiln_read_bytes(reader, 4, &skipped);
    case KILN_DELIMITED:
        if (!kiln_read_varint(reader, &number)) return false;
        /* TensorFlow skips as much as there is, and nothing if the length is negative as a 32-bit number. */
        if (!(number >> 31 & 1))
            kiln_advance(reader, (uint32_t)number < reader->size ? (uint32_t)number : reader->size);
        return true;
    default: return false;
    }
}

/* An entry has exactly two fields. In an Example they may come in either order. */
KILN_INLINE bool read_map_entry(kiln_string *map, kiln_feature_place place, kiln_string *key, kiln_string *value) {
    kiln_string entry;
    if (!kiln_take_tag(map, FIRST_FIELD) || !kiln_read_message(map, &entry)) return false;
    *key = *value = (kiln_string){entry.data, 0};
    KILN_UNROLL
    for (int field = 0; field < 2; field++) {
        const bool is_key = kiln_take_tag(&entry, FIRST_FIELD);
        if (!is_key && !kiln_take_tag(&entry, SECOND_FIELD)) return false;
        if (place != KILN_IN_EXAMPLE && is_key != (field == 0)) return false;
        if (!(is_key ? kiln_read_delimited(&entry, key) : kiln_read_delimited(&entry, value))) return false;
    }
    return !entry.size;
}

/* Of two entries with one key, the later counts. */
static bool search_map(const kiln_text *text, const feature_search *self, int64_t index, kiln_string map,
                       bool is_wanted) {
    while (map.size) {
        kiln_string key, value;
        if (!read_map_entry(&map, self->place, &key, &value)) return false;
        const int32_t position = is_wanted ? kiln_position_of(text, &self->table, key) : -1;
        if (position < 0 || (!value.size && self->skips_empty[position])) continue;
        if (self->place == KILN_IN_EXAMPLE && value.size && !kind_of_feature(value)) return false;
        self->found[position * self->count + index] = kiln_substring(text, self->records[index], value);
    }
    return true;
}

static kiln_status search_record(const kiln_text *text, const void *job, int64_t index) {
    const feature_search *self = job;
    const bool is_sequence = self->place != KILN_IN_EXAMPLE;
    kiln_string reader = kiln_read(text, self->records[index]), map;
    bool is_valid = true;
    while (is_valid && reader.size) {
        const bool has_lists = is_sequence && kiln_take_tag(&reader, SECOND_FIELD);
        if (has_lists || kiln_take_tag(&reader, FIRST_FIELD))
            is_valid = kiln_read_message(&reader, &map) &&
                       search_map(text, self, index, map, has_lists == (self->place == KILN_IN_LIST));
        else
            is_valid = skip_unknown_field(&reader);
    }
    if (is_valid) return KILN_OK;
    return kiln_refuse(text, "record %lld is not a serialised tf.train.%s: %s", (long long)index,
                       is_sequence ? "SequenceExample" : "Example",
                       kiln_quoted(kiln_read(text, self->records[index])).text);
}

KILN_API kiln_status kiln_find_features(kiln_text *text, int64_t count, const kiln_handle *records,
                                        kiln_feature_place place, int64_t keys, kiln_string_table table,
                                        const bool *skips_empty, kiln_handle *found) {
    memset(found, 0, (size_t)(keys * count) * sizeof *found);
    const feature_search search = {records, count, place, table, skips_empty, found};
    return kiln_each_item(text, search_record, &search, count, (double)count * (30 + 45 * (double)keys));
}

/* Decoding values. Each list is read to its end, and the first `room` values are stored. */

typedef struct {
    void *values;
    int64_t count, room;
} value_list;

static bool read_bytes_list(const kiln_text *text, kiln_handle feature, kiln_string list, value_list *out) {
    for (kiln_string value; list.size; out->count++) {
        if (!kiln_take_tag(&list, FIRST_FIELD) || !kiln_read_delimited(&list, &value)) return false;
        if (out->count < out->room) ((kiln_handle *)out->values)[out->count] = kiln_substring(text, feature, value);
    }
    return true;
}

static bool read_float_list(kiln_string *list, kiln_feature_place place, value_list *out) {
    kiln_string packed;
    if (kiln_take_tag(list, FIRST_FIELD)) {
        uint64_t length;
        /* In an Example, TensorFlow rounds the length down to whole floats. Elsewhere it wants them whole. */
        const bool is_valid = place == KILN_IN_EXAMPLE ? kiln_read_varint(list, &length) &&
                                                             kiln_read_bytes(list, (uint32_t)length & ~3u, &packed)
                                                       : kiln_read_message(list, &packed) && packed.size % 4 == 0;
        if (!is_valid) return false;
        out->count = packed.size / 4;
        if (out->count && out->count <= out->room) memcpy(out->values, packed.data, (size_t)packed.size);
        return true;
    }
    for (; list->size; out->count++) {
        if (!kiln_take_tag(list, KILN_TAG(1, KILN_FIXED32)) || !kiln_read_bytes(list, 4, &packed)) return false;
        if (out->count < out->room) memcpy((float *)out->values + out->count, packed.data, 4);
    }
    return true;
}

static bool read_int64_list(kiln_string *list, value_list *out) {
    kiln_string packed;
    const bool is_packed = kiln_take_tag(list, FIRST_FIELD);
    if (is_packed && !kiln_read_message(list, &packed)) return false;
    for (kiln_string *reader = is_packed ? &packed : list; reader->size; out->count++) {
        uint64_t value;
        if (!(is_packed || kiln_take_tag(reader, KILN_TAG(1, KILN_VARINT))) || !kiln_read_varint(reader, &value))
            return false;
        if (out->count < out->room) ((uint64_t *)out->values)[out->count] = value;
    }
    return true;
}

typedef struct {
    const kiln_handle *x;
    kiln_feature feature;
    int64_t size; /* Of each row, or what that must be a multiple of. */
    const void *defaults;
    int64_t *splits;
    char *y;
} feature_job;

static int width_of_values(const feature_job *self) { return self->feature.kind == KILN_FLOAT_LIST ? 4 : 8; }

static kiln_status refuse_feature(const kiln_text *text, const feature_job *self, int64_t index, const char *problem,
                                  const char *detail) {
    const bool in_list = self->feature.place == KILN_IN_LIST;
    return kiln_refuse(text, "the feature%s %s %s%s, in %s %lld", in_list ? " list" : "",
                       kiln_quoted(kiln_read(text, *self->feature.key)).text, problem, detail,
                       in_list ? "the batch's step" : "record", (long long)index);
}

static kiln_status refuse_kind(const kiln_text *text, const feature_job *self, int64_t index, int found) {
    static const char *const names[] = {"malformed list", "bytes_list", "float_list", "int64_list"};
    char kinds[80];
    snprintf(kinds, sizeof kinds, "%s, where a %s is needed", names[found], names[self->feature.kind]);
    return refuse_feature(text, self, index, "is a ", kinds);
}

KILN_INLINE kiln_status read_feature(const kiln_text *text, const feature_job *self, int64_t index, value_list *out) {
    const kiln_feature feature = self->feature;
    kiln_string reader = kiln_read(text, self->x[index]), list;
    if (!reader.size) return KILN_OK;
    if (!kiln_take_tag(&reader, KILN_TAG(feature.kind, KILN_DELIMITED)))
        return refuse_kind(text, self, index, kind_of_feature(reader));
    bool is_valid = kiln_read_message(&reader, &list);
    if (is_valid && feature.kind == KILN_BYTES_LIST)
        is_valid = read_bytes_list(text, self->x[index], list, out), list.size = 0;
    else if (is_valid)
        is_valid =
            feature.kind == KILN_FLOAT_LIST ? read_float_list(&list, feature.place, out) : read_int64_list(&list, out);
    /* TensorFlow ignores what follows the values, except in a feature list. */
    if (is_valid && (feature.place != KILN_IN_LIST || !(list.size || reader.size))) return KILN_OK;
    return refuse_feature(text, self, index, "is malformed", "");
}

static kiln_status decode_dense_row(const kiln_text *text, const void *job, int64_t index) {
    const feature_job *self = job;
    const int64_t bytes = self->size * width_of_values(self);
    value_list out = {self->y + index * bytes, 0, self->size};
    if (!self->x[index]) {
        if (!self->defaults) return refuse_feature(text, self, index, "is required", ", but is missing");
        memcpy(out.values, self->defaults, (size_t)bytes);
        return KILN_OK;
    }
    KILN_TRY(read_feature(text, self, index, &out));
    if (out.count == self->size) return KILN_OK;
    char counts[80];
    snprintf(counts, sizeof counts, "%lld values, but has %lld", (long long)self->size, (long long)out.count);
    return refuse_feature(text, self, index, "must have ", counts);
}

KILN_API kiln_status kiln_dense_feature(kiln_text *text, int64_t count, const kiln_handle *x, kiln_feature feature,
                                        int64_t size, const void *defaults, void *y) {
    const feature_job job = {x, feature, size, defaults, NULL, y};
    return kiln_each_item(text, decode_dense_row, &job, count, (double)count * (20 + 4 * (double)size));
}

static kiln_status count_row(const kiln_text *text, const void *job, int64_t index) {
    const feature_job *self = job;
    value_list out = {NULL, 0, 0};
    KILN_TRY(read_feature(text, self, index, &out));
    self->splits[index + 1] = out.count;
    if (self->size == 1 || out.count % self->size == 0) return KILN_OK;
    char counts[80];
    snprintf(counts, sizeof counts, "%lld values, but has %lld", (long long)self->size, (long long)out.count);
    return refuse_feature(text, self, index, "must have a multiple of ", counts);
}

KILN_API kiln_status kiln_count_values(kiln_text *text, int64_t count, const kiln_handle *x, kiln_feature feature,
                                       int64_t stride, int64_t *splits) {
    const feature_job job = {x, feature, stride, NULL, splits, NULL};
    KILN_TRY(kiln_each_item(text, count_row, &job, count, kiln_text_cycles(x, count, 20, 1)));
    kiln_lengths_to_splits(count, splits);
    return KILN_OK;
}

static kiln_status decode_ragged_row(const kiln_text *text, const void *job, int64_t index) {
    const feature_job *self = job;
    const int64_t begin = self->splits[index], end = self->splits[index + 1];
    return read_feature(text, self, index, &(value_list){self->y + begin * width_of_values(self), 0, end - begin});
}

KILN_API kiln_status kiln_decode_values(kiln_text *text, int64_t count, const kiln_handle *x, kiln_feature feature,
                                        const int64_t *splits, void *y) {
    const feature_job job = {x, feature, 0, NULL, (int64_t *)splits, y};
    return kiln_each_item(text, decode_ragged_row, &job, count, 20.0 * (double)count + 5.0 * (double)splits[count]);
}

/* Feature lists */

static bool read_step(kiln_string *list, kiln_string *step) {
    return kiln_take_tag(list, FIRST_FIELD) && kiln_read_message(list, step);
}

KILN_API kiln_status kiln_count_steps(kiln_text *text, int64_t count, const kiln_handle *x, const kiln_handle *key,
                                      bool is_required, int64_t *splits) {
    splits[0] = 0;
    for (int64_t i = 0; i < count; i++) {
        const char *problem = is_required && !x[i] ? "is required, but is missing" : NULL;
        splits[i + 1] = splits[i];
        for (kiln_string list = kiln_read(text, x[i]), step; list.size && !problem; splits[i + 1]++)
            if (!read_step(&list, &step)) problem = "is malformed";
        if (problem)
            return kiln_refuse(text, "the feature list %s %s, in record %lld", kiln_quoted(kiln_read(text, *key)).text,
                               problem, (long long)i);
    }
    return KILN_OK;
}

KILN_API kiln_status kiln_find_steps(kiln_text *text, int64_t count, const kiln_handle *x, kiln_handle *steps) {
    for (int64_t i = 0; i < count; i++)
        for (kiln_string list = kiln_read(text, x[i]), step; read_step(&list, &step);)
            *steps++ = kiln_substring(text, x[i], step);
    return KILN_OK;
}
