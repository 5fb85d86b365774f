/* UTF-8, and tables that give each code point a class. */
#ifndef KILN_TEXT_UTF8_H
#define KILN_TEXT_UTF8_H

#include "text.h"

enum { KILN_MALFORMED = -1, KILN_REPLACEMENT = 0xfffd, KILN_LAST_CODE_POINT = 0x10ffff };

KILN_INLINE bool kiln_is_continuation(uint8_t byte) { return (byte & 0xc0) == 0x80; }

/* The code point at *at, which moves past it. As in ICU, a malformed sequence is the longest that could still have
 * begun a character, and at least one byte. */
KILN_INLINE int32_t kiln_next_code_point(kiln_string x, int64_t *at) {
    const uint8_t lead = x.data[(*at)++];
    if (lead < 0x80) return lead;
    if (lead < 0xc2 || lead > 0xf4) return KILN_MALFORMED;
    const int more = lead < 0xe0 ? 1 : lead < 0xf0 ? 2 : 3;
    /* The second byte rules out overlong forms, surrogates, and what lies past the last code point. */
    uint8_t lowest = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t highest = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    int32_t code = lead & (0x3f >> more);
    for (int i = 0; i < more; i++, lowest = 0x80, highest = 0xbf) {
        if (*at == x.size || x.data[*at] < lowest || x.data[*at] > highest) return KILN_MALFORMED;
        code = code << 6 | (x.data[(*at)++] & 0x3f);
    }
    return code;
}

KILN_INLINE bool kiln_is_character(int32_t code) {
    return code >= 0 && code <= KILN_LAST_CODE_POINT && (code < 0xd800 || code > 0xdfff);
}

KILN_INLINE void kiln_put_code_point(kiln_writer *out, int32_t code) {
    const int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    uint8_t *to = kiln_extend(out, more + 1);
    if (!to) return;
    for (int i = more; i > 0; i--, code >>= 6)
        to[i] = (uint8_t)(0x80 | (code & 0x3f));
    to[0] = (uint8_t)(more ? 0xff00 >> (more + 1) | code : code);
}

/* Range i begins at starts[i]. The first 128 are the ASCII characters, one each. */
typedef struct {
    int64_t count;
    const int32_t *starts, *values;
} kiln_code_ranges;

KILN_INLINE int32_t kiln_value_at(const kiln_code_ranges *ranges, int32_t code) {
    if (code < 0x80) return ranges->values[code];
    int64_t found = 0x80;
    for (int64_t left = ranges->count - 0x80; left > 1; left -= left / 2)
        if (ranges->starts[found + left / 2] <= code) found += left / 2;
    return ranges->values[found];
}

#endif
