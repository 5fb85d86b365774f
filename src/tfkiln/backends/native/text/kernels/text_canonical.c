#include "text_canonical.h"

#include "text_examples.h"
#include "text_utf8.h"
#include "text_wire.h"

enum { DEEPEST_GROUP = 90, LENGTH_BYTES = 5 };

/* `bytes` are the contents of a delimited field, and the encoded value of any other. */
typedef struct {
    uint32_t tag;
    kiln_string bytes;
} wire_field;

/* A tag or a length, which may take five bytes at most. */
static bool read_short_varint(kiln_string *reader, uint64_t *number) {
    const int64_t before = reader->size;
    return kiln_read_varint(reader, number) && before - reader->size <= LENGTH_BYTES;
}

static bool read_wire_field(kiln_string *reader, wire_field *field, int depth) {
    uint64_t number;
    if (!read_short_varint(reader, &number) || (uint32_t)number < 8) return false;
    *field = (wire_field){(uint32_t)number, *reader};
    switch (field->tag & 7) {
    case KILN_VARINT:
        if (!kiln_read_varint(reader, &number)) return false;
        field->bytes.size -= reader->size;
        return true;
    case KILN_FIXED64: return kiln_read_bytes(reader, 8, &field->bytes);
    case KILN_FIXED32: return kiln_read_bytes(reader, 4, &field->bytes);
    case KILN_DELIMITED:
        return read_short_varint(reader, &number) && kiln_read_bytes(reader, (int64_t)number, &field->bytes);
    case KILN_GROUP_START:
        for (wire_field inner; depth < DEEPEST_GROUP && read_wire_field(reader, &inner, depth + 1);)
            if ((inner.tag & 7) == KILN_GROUP_END) return inner.tag == field->tag + 1;
        return false;
    default: return (field->tag & 7) == KILN_GROUP_END && depth > 0;
    }
}

/* A message's length is written once it is known, in a varint that is padded to a fixed size. */
static int64_t open_message(kiln_writer *out, int field) {
    kiln_put_byte(out, (uint8_t)KILN_TAG(field, KILN_DELIMITED));
    kiln_extend(out, LENGTH_BYTES);
    return out->size;
}

static void close_message(kiln_writer *out, int64_t start) {
    for (int i = 0; i < LENGTH_BYTES && start <= out->room; i++)
        out->data[start - LENGTH_BYTES + i] = (uint8_t)(((out->size - start) >> 7 * i & 0x7f) | (i < 4 ? 0x80 : 0));
}

static void put_delimited(kiln_writer *out, int field, kiln_string bytes) {
    const int64_t start = open_message(out, field);
    kiln_put(out, bytes);
    close_message(out, start);
}

static bool are_whole_values(kiln_string packed, int kind) {
    if (kind == KILN_FLOAT_LIST) return packed.size % 4 == 0;
    for (uint64_t value; packed.size;)
        if (!kiln_read_varint(&packed, &value)) return false;
    return true;
}

/* Numbers come out packed, whether or not they were. */
static bool rewrite_values(kiln_string list, int kind, kiln_writer *out) {
    const uint32_t unpacked = KILN_TAG(1, kind == KILN_FLOAT_LIST ? KILN_FIXED32 : KILN_VARINT);
    for (wire_field field; list.size;) {
        if (!read_wire_field(&list, &field, 0)) return false;
        const bool is_delimited = field.tag == KILN_TAG(1, KILN_DELIMITED);
        if (kind == KILN_BYTES_LIST) {
            if (is_delimited) put_delimited(out, 1, field.bytes);
        } else if (is_delimited || field.tag == unpacked) {
            if (!are_whole_values(field.bytes, kind)) return false;
            kiln_put(out, field.bytes);
        }
    }
    return true;
}

/* A Feature that may come in several pieces. A list adds to one of its own kind, and replaces one of another. */
typedef struct {
    int kind;
    int64_t start, list, packed;
} feature_draft;

static bool add_to_feature(kiln_string piece, feature_draft *draft, kiln_writer *out) {
    for (wire_field field; piece.size;) {
        if (!read_wire_field(&piece, &field, 0)) return false;
        const int kind = (int)(field.tag >> 3);
        if ((field.tag & 7) != KILN_DELIMITED || kind > KILN_INT64_LIST) continue;
        if (kind != draft->kind) {
            out->size = draft->start;
            draft->kind = kind;
            draft->list = open_message(out, kind);
            draft->packed = kind == KILN_BYTES_LIST ? 0 : open_message(out, 1);
        }
        if (!rewrite_values(field.bytes, kind, out)) return false;
        if (draft->packed) close_message(out, draft->packed);
        close_message(out, draft->list);
    }
    return true;
}

static bool add_to_feature_list(kiln_string piece, kiln_writer *out) {
    for (wire_field field; piece.size;) {
        if (!read_wire_field(&piece, &field, 0)) return false;
        if (field.tag != KILN_TAG(1, KILN_DELIMITED)) continue;
        feature_draft step = {.start = open_message(out, 1)};
        if (!add_to_feature(field.bytes, &step, out)) return false;
        close_message(out, step.start);
    }
    return true;
}

static bool is_utf8(kiln_string x) {
    for (int64_t at = 0; at < x.size;)
        if (kiln_next_code_point(x, &at) == KILN_MALFORMED) return false;
    return true;
}

static bool rewrite_entry(kiln_string entry, bool has_lists, kiln_writer *out) {
    kiln_string key = {entry.data, 0};
    wire_field field;
    for (kiln_string reader = entry; reader.size;) {
        if (!read_wire_field(&reader, &field, 0)) return false;
        if (field.tag == KILN_TAG(1, KILN_DELIMITED) && !is_utf8(key = field.bytes)) return false;
    }
    const int64_t start = open_message(out, 1);
    put_delimited(out, 1, key);
    feature_draft value = {.start = open_message(out, 2)};
    while (read_wire_field(&entry, &field, 0)) {
        if (field.tag != KILN_TAG(2, KILN_DELIMITED)) continue;
        if (!(has_lists ? add_to_feature_list(field.bytes, out) : add_to_feature(field.bytes, &value, out)))
            return false;
    }
    close_message(out, value.start);
    close_message(out, start);
    return true;
}

static bool rewrite_sequence(kiln_string record, kiln_writer *out) {
    for (wire_field map, entry; record.size;) {
        if (!read_wire_field(&record, &map, 0)) return false;
        const bool has_lists = map.tag == KILN_TAG(2, KILN_DELIMITED);
        if (!has_lists && map.tag != KILN_TAG(1, KILN_DELIMITED)) continue;
        const int64_t start = open_message(out, (int)(map.tag >> 3));
        while (map.bytes.size) {
            if (!read_wire_field(&map.bytes, &entry, 0)) return false;
            if (entry.tag == KILN_TAG(1, KILN_DELIMITED) && !rewrite_entry(entry.bytes, has_lists, out)) return false;
        }
        close_message(out, start);
    }
    return true;
}

static kiln_status compose_sequence(const kiln_text *text, const void *records, int64_t index, kiln_writer *out) {
    const kiln_string record = kiln_read(text, ((const kiln_handle *)records)[index]);
    if (rewrite_sequence(record, out)) return KILN_OK;
    return kiln_refuse(text, "the record is not a serialised tf.train.SequenceExample: %s", kiln_quoted(record).text);
}

KILN_API kiln_status kiln_rewrite_sequences(kiln_text *text, int64_t count, const kiln_handle *records,
                                            kiln_handle *y) {
    return kiln_compose(text, compose_sequence, records, count, kiln_text_cycles(records, count, 50, 5), records, 2048,
                        y);
}
