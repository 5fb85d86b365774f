/* Reads the wire format of protocol buffers. A reader is the string of the bytes that are left, and no function here
 * looks outside it. Those that give a bool say whether the bytes were as expected. */
#ifndef KILN_TEXT_WIRE_H
#define KILN_TEXT_WIRE_H

#include "text.h"

enum { KILN_VARINT, KILN_FIXED64, KILN_DELIMITED, KILN_GROUP_START, KILN_GROUP_END, KILN_FIXED32 };

#define KILN_TAG(field, type) ((field) << 3 | (type))

KILN_INLINE kiln_string kiln_advance(kiln_string *reader, int64_t count) {
    reader->data += count, reader->size -= count;
    return (kiln_string){reader->data - count, count};
}

KILN_INLINE bool kiln_read_bytes(kiln_string *reader, int64_t count, kiln_string *bytes) {
    if (count > reader->size) return false;
    *bytes = kiln_advance(reader, count);
    return true;
}

/* Takes a tag of one byte, if it comes next. */
KILN_INLINE bool kiln_take_tag(kiln_string *reader, uint8_t tag) {
    if (!reader->size || reader->data[0] != tag) return false;
    kiln_advance(reader, 1);
    return true;
}

KILN_INLINE bool kiln_read_varint(kiln_string *reader, uint64_t *number) {
    *number = 0;
    for (int shift = 0; shift < 64 && reader->size; shift += 7) {
        const uint8_t byte = kiln_advance(reader, 1).data[0];
        *number |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) return true;
    }
    return false;
}

/* A length and that many bytes. Only the low 32 bits of a length count, as in TensorFlow. */
KILN_INLINE bool kiln_read_delimited(kiln_string *reader, kiln_string *bytes) {
    uint64_t length;
    return kiln_read_varint(reader, &length) && kiln_read_bytes(reader, (uint32_t)length, bytes);
}

/* The same for a message, which TensorFlow's parser ends early if what holds it ends first. */
KILN_INLINE bool kiln_read_message(kiln_string *reader, kiln_string *message) {
    uint64_t length;
    if (!kiln_read_varint(reader, &length)) return false;
    *message = kiln_advance(reader, (uint32_t)length < reader->size ? (uint32_t)length : reader->size);
    return true;
}

#endif
