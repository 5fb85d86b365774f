#include "text_regex.h"

/* RE2 lets a class that has every character beyond ASCII take overlong forms too. They count as this code point. */
enum { OVERLONG = KILN_LAST_CODE_POINT + 1, MOST_SAVES = 20 };

/* How many bytes the character at `at` has, or 0 if none begins there. Unlike ICU, RE2 takes surrogates. */
KILN_INLINE int regex_character(kiln_string x, int64_t at, int32_t *code) {
    static const int32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    const uint8_t lead = x.data[at];
    *code = lead;
    if (lead < 0x80) return 1;
    const int width = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    if (lead < 0xc2 || lead > 0xf4 || width > x.size - at) return 0;
    *code = lead & (0x7f >> width);
    for (int i = 1; i < width; i++) {
        if (!kiln_is_continuation(x.data[at + i])) return 0;
        *code = *code << 6 | (x.data[at + i] & 0x3f);
    }
    if (*code < least[width] || *code > KILN_LAST_CODE_POINT) *code = OVERLONG;
    return width;
}

static void note_states(const kiln_regex *regex, kiln_string x, uint16_t *states) {
    int64_t state = states[x.size] = 0;
    for (int64_t at = x.size - 1; at >= 0; at--) {
        int32_t code, width = regex_character(x, at, &code);
        if (width > 1) state = states[at + width];
        const int32_t class = width ? kiln_value_at(&regex->classes, code) : 0;
        state = states[at] = regex->earlier[state * regex->class_count + class];
    }
}

/* What lies on one side of a position: the edge of the string, a newline, a word's character, or another. */
KILN_INLINE int neighbour_kind(kiln_string x, int64_t at) {
    if (at < 0 || at == x.size) return 0;
    const uint8_t c = x.data[at];
    return c == '\n' ? 1 : (uint8_t)((c | 0x20) - 'a') < 26 || (uint8_t)(c - '0') < 10 || c == '_' ? 2 : 3;
}

KILN_INLINE int context_at(kiln_string x, int64_t at) {
    return 1 << (4 * neighbour_kind(x, at - 1) + neighbour_kind(x, at));
}

KILN_INLINE bool match_begins(const kiln_regex *regex, kiln_string x, const uint16_t *states, int64_t at) {
    const int contexts = regex->starts[states[at]];
    return contexts && contexts & context_at(x, at);
}

/* Follows the match that begins at `at`. `saved` gets where each group starts and ends; group 0 is the whole match. */
static void follow_match(const kiln_regex *regex, kiln_string x, const uint16_t *states, int64_t at, int64_t *saved) {
    saved[0] = at;
    for (int32_t node = 0;;) {
        const uint8_t *viable = regex->viable + states[at] * regex->set_bytes;
        const kiln_regex_edge *edge = (const kiln_regex_edge *)regex->edges + regex->first_edges[node];
        const int context = context_at(x, at);
        while (!(edge->contexts & context && viable[edge->node / 8] >> edge->node % 8 & 1))
            edge++;
        for (unsigned saves = (unsigned)edge->saves; saves; saves &= saves - 1)
            saved[__builtin_ctz(saves)] = at;
        if (!(node = edge->node)) break;
        int32_t code;
        at += regex_character(x, at, &code);
    }
    saved[1] = at;
}

KILN_API kiln_status kiln_place_states(kiln_text *text, int64_t count, const kiln_handle *x, int64_t *splits) {
    (void)text;
    for (int64_t i = 0; i < count; i++)
        splits[i + 1] = kiln_length_of(x[i]) + 1;
    kiln_lengths_to_splits(count, splits);
    return KILN_OK;
}

typedef struct {
    const kiln_handle *x;
    kiln_regex regex;
    const int64_t *splits;
    uint16_t *states;
    bool *matched;
    kiln_handle rewrite;
    bool everywhere;
} regex_job;

static kiln_status match_string(const kiln_text *text, const void *job, int64_t index) {
    const regex_job *self = job;
    const kiln_string x = kiln_read(text, self->x[index]);
    uint16_t *states = self->states + self->splits[index];
    note_states(&self->regex, x, states);
    self->matched[index] = match_begins(&self->regex, x, states, 0);
    return KILN_OK;
}

KILN_API kiln_status kiln_match(kiln_text *text, int64_t count, const kiln_handle *x, kiln_regex regex,
                                const int64_t *splits, uint16_t *states, bool *y) {
    const regex_job job = {x, regex, splits, states, y, 0, false};
    return kiln_each_item(text, match_string, &job, count, 8.0 * (double)splits[count]);
}

static void put_rewrite(kiln_writer *out, kiln_string rewrite, kiln_string x, const int64_t *saved) {
    for (int64_t at = 0; at < rewrite.size && out->size <= KILN_LONGEST_STRING; at++) {
        const bool is_escape = rewrite.data[at] == '\\';
        const uint8_t c = rewrite.data[at += is_escape];
        if (is_escape && c != '\\')
            kiln_put(out, kiln_between(x, saved[2 * (c - '0')], saved[2 * (c - '0') + 1]));
        else
            kiln_put_byte(out, c);
    }
}

static kiln_status compose_replaced(const kiln_text *text, const void *job, int64_t index, kiln_writer *out) {
    const regex_job *self = job;
    const kiln_string x = kiln_read(text, self->x[index]), rewrite = kiln_read(text, self->rewrite);
    uint16_t *states = self->states + self->splits[index];
    note_states(&self->regex, x, states);
    int64_t copied = 0, last_end = -1;
    for (int64_t at = 0; at <= x.size;) {
        if (!match_begins(&self->regex, x, states, at)) {
            at++;
            continue;
        }
        int64_t saved[MOST_SAVES] = {0};
        follow_match(&self->regex, x, states, at, saved);
        if (saved[1] == last_end) { /* An empty match may not touch the one before, so RE2 skips a character. */
            int32_t code = 0, width = at < x.size ? regex_character(x, at, &code) : 1;
            at += width && code != OVERLONG ? width : 1;
            continue;
        }
        kiln_put(out, kiln_between(x, copied, at));
        put_rewrite(out, rewrite, x, saved);
        at = copied = last_end = saved[1];
        if (!self->everywhere) break;
    }
    kiln_put(out, kiln_between(x, copied, x.size));
    return KILN_OK;
}

KILN_API kiln_status kiln_replace(kiln_text *text, int64_t count, const kiln_handle *x, kiln_regex regex,
                                  const kiln_handle *rewrite, bool everywhere, const int64_t *splits, uint16_t *states,
                                  kiln_handle *y) {
    const regex_job job = {x, regex, splits, states, NULL, *rewrite, everywhere};
    const int64_t spare = kiln_length_of(*rewrite) > 1 ? 64 : 0;
    return kiln_compose(text, compose_replaced, &job, count, 12.0 * (double)splits[count], x, spare, y);
}

typedef struct {
    const kiln_handle *x;
    const bool *matches;
    kiln_handle rewrite;
} byte_replacement;

static kiln_status compose_replaced_bytes(const kiln_text *text, const void *job, int64_t index, kiln_writer *out) {
    const byte_replacement *self = job;
    const bool *matches = self->matches;
    const kiln_string x = kiln_read(text, self->x[index]), rewrite = kiln_read(text, self->rewrite);
    uint8_t *to = out->data; /* There is room for all of x. */
    if (rewrite.size)
        for (int64_t at = 0; at < x.size; at++)
            *to++ = matches[x.data[at]] ? rewrite.data[0] : x.data[at];
    else
        for (int64_t at = 0; at < x.size; at++) {
            const uint8_t c = *to = x.data[at];
            to += !matches[c];
        }
    out->size = to - out->data;
    return KILN_OK;
}

KILN_API kiln_status kiln_replace_bytes(kiln_text *text, int64_t count, const kiln_handle *x, const bool *matches,
                                        const kiln_handle *rewrite, kiln_handle *y) {
    const byte_replacement job = {x, matches, *rewrite};
    return kiln_compose(text, compose_replaced_bytes, &job, count, kiln_text_cycles(x, count, 15, 1.5), x, 0, y);
}
