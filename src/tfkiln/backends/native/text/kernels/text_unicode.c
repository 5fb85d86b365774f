#include "text_unicode.h"

enum { LAST_CONTROL = 0x1f, CAPITAL_SIGMA = 0x3a3, FINAL_SIGMA = 0x3c2 };

/* One pass counts the code points and a second stores them; `codes` is NULL in the first. */
typedef struct {
    const kiln_handle *x;
    kiln_codec codec;
    int64_t *splits;
    int32_t *codes;
    int64_t *offsets;
} utf8_decoding;

static kiln_status decode_utf8_string(const kiln_text *text, const void *job, int64_t index) {
    const utf8_decoding *self = job;
    const kiln_codec codec = self->codec;
    const kiln_string x = kiln_read(text, self->x[index]);
    int64_t place = self->codes ? self->splits[index] : 0;
    for (int64_t at = 0; at < x.size;) {
        const int64_t start = at;
        int32_t code = kiln_next_code_point(x, &at);
        if (code == KILN_MALFORMED && codec.errors == KILN_ERRORS_STRICT)
            return kiln_refuse(text, "a string is not valid utf-8 at byte %lld: %s", (long long)start,
                               kiln_quoted(x).text);
        if (code == KILN_MALFORMED || (codec.replaces_controls && code <= LAST_CONTROL)) {
            if (codec.errors == KILN_ERRORS_IGNORE) continue;
            code = codec.replacement;
        }
        if (self->codes) self->codes[place] = code;
        if (self->offsets) self->offsets[place] = start;
        place++;
    }
    if (!self->codes) self->splits[index + 1] = place;
    return KILN_OK;
}

KILN_API kiln_status kiln_count_code_points(kiln_text *text, int64_t count, const kiln_handle *x, kiln_codec codec,
                                            int64_t *splits) {
    const utf8_decoding job = {x, codec, splits, NULL, NULL};
    KILN_TRY(kiln_each_item(text, decode_utf8_string, &job, count, kiln_text_cycles(x, count, 20, 3)));
    kiln_lengths_to_splits(count, splits);
    return KILN_OK;
}

KILN_API kiln_status kiln_decode_utf8(kiln_text *text, int64_t count, const kiln_handle *x, kiln_codec codec,
                                      const int64_t *splits, int32_t *codes, int64_t *offsets) {
    const utf8_decoding job = {x, codec, (int64_t *)splits, codes, offsets};
    return kiln_each_item(text, decode_utf8_string, &job, count, kiln_text_cycles(x, count, 20, 3));
}

typedef struct {
    const int64_t *splits;
    const int32_t *codes;
    kiln_codec codec;
} utf8_encoding;

static kiln_status compose_utf8(const kiln_text *text, const void *job, int64_t index, kiln_writer *out) {
    const utf8_encoding *self = job;
    for (int64_t at = self->splits[index]; at < self->splits[index + 1]; at++) {
        const int32_t code = self->codes[at];
        if (kiln_is_character(code))
            kiln_put_code_point(out, code);
        else if (self->codec.errors == KILN_ERRORS_STRICT)
            return kiln_refuse(text, "%d is not a Unicode character", (int)code);
        else if (self->codec.errors == KILN_ERRORS_REPLACE)
            kiln_put_code_point(out, self->codec.replacement);
    }
    return KILN_OK;
}

KILN_API kiln_status kiln_encode_utf8(kiln_text *text, int64_t rows, const int64_t *splits, int64_t count,
                                      const int32_t *codes, kiln_codec codec, kiln_handle *y) {
    KILN_TRY(kiln_check_splits(text, rows, splits, count));
    const utf8_encoding job = {splits, codes, codec};
    return kiln_compose(text, compose_utf8, &job, rows, 20.0 * (double)rows + 4.0 * (double)count, NULL, 4, y);
}

/* Case */

typedef struct {
    const kiln_handle *x;
    kiln_case_map map;
} case_job;

static int32_t next_character(kiln_string x, int64_t *at) {
    const int32_t code = kiln_next_code_point(x, at);
    return code == KILN_MALFORMED ? KILN_REPLACEMENT : code;
}

static bool has_cased_letter_next(kiln_string x, int64_t at, const kiln_code_ranges *ranges) {
    int kind = KILN_CASE_IGNORABLE;
    while (kind == KILN_CASE_IGNORABLE && at < x.size)
        kind = kiln_value_at(ranges, next_character(x, &at)) % 4;
    return kind == KILN_CASED;
}

static kiln_status compose_case(const kiln_text *text, const void *job, int64_t index, kiln_writer *out) {
    const case_job *self = job;
    const kiln_string x = kiln_read(text, self->x[index]);
    bool follows_letter = false;
    for (int64_t at = 0; at < x.size && x.data[at];) { /* TensorFlow hands ICU a C string, which ends at a NUL. */
        const int32_t code = next_character(x, &at), value = kiln_value_at(&self->map.ranges, code);
        const kiln_string mapped = kiln_read(text, self->map.mapped[value / 4]);
        if (code == CAPITAL_SIGMA && self->map.has_final_sigma && follows_letter &&
            !has_cased_letter_next(x, at, &self->map.ranges))
            kiln_put_code_point(out, FINAL_SIGMA);
        else if (!mapped.size)
            kiln_put_code_point(out, code);
        else
            for (int64_t i = 0; i < mapped.size; i++)
                kiln_put_byte(out, mapped.data[i]);
        if (value % 4 != KILN_CASE_IGNORABLE) follows_letter = value % 4 == KILN_CASED;
    }
    return KILN_OK;
}

KILN_API kiln_status kiln_change_case(kiln_text *text, int64_t count, const kiln_handle *x, kiln_case_map map,
                                      kiln_handle *y) {
    return kiln_compose(text, compose_case, &(case_job){x, map}, count, kiln_text_cycles(x, count, 20, 10), x, 0, y);
}
