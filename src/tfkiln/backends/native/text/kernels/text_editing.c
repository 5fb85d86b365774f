#include "text_editing.h"

#include "sizes.h"
#include "text_utf8.h"

KILN_API kiln_status kiln_equal_strings(kiln_text *text, int64_t count, const kiln_handle *a, const kiln_handle *b,
                                        int64_t b_step, bool *y) {
    for (int64_t i = 0; i < count; i++, b += b_step)
        y[i] = kiln_length_of(a[i]) == kiln_length_of(*b) && kiln_same(kiln_read(text, a[i]), kiln_read(text, *b));
    return KILN_OK;
}

KILN_API kiln_status kiln_count_characters(kiln_text *text, int64_t count, const kiln_handle *x, int32_t *y) {
    for (int64_t i = 0; i < count; i++) {
        const kiln_string string = kiln_read(text, x[i]);
        int32_t length = 0;
        for (int64_t at = 0; at < string.size; at++)
            length += !kiln_is_continuation(string.data[at]);
        y[i] = length;
    }
    return KILN_OK;
}

KILN_API kiln_status kiln_strip(kiln_text *text, int64_t count, const kiln_handle *x, kiln_handle *y) {
    for (int64_t i = 0; i < count; i++)
        y[i] = kiln_substring(text, x[i], kiln_stripped(kiln_read(text, x[i])));
    return KILN_OK;
}

/* Case */

typedef struct {
    const kiln_handle *x;
    uint8_t first; /* Of the 26 letters that change. */
} ascii_case_job;

/* Eight bytes at once. Adding to a byte's low seven bits carries into its top bit from a chosen letter onwards. */
static uint64_t flip_letters(uint64_t bytes, uint8_t first) {
    const uint64_t each = 0x0101010101010101, low = bytes & 0x7f * each;
    const uint64_t from_first = low + (0x80 - first) * each, past_last = low + (0x80 - first - 26) * each;
    return bytes ^ (from_first & ~past_last & ~bytes & 0x80 * each) >> 2;
}

static kiln_status compose_ascii_case(const kiln_text *text, const void *job, int64_t index, kiln_writer *out) {
    const ascii_case_job *self = job;
    const kiln_string x = kiln_read(text, self->x[index]);
    uint8_t *to = kiln_extend(out, x.size);
    int64_t at = 0;
    for (; at + 8 <= x.size; at += 8) {
        const uint64_t flipped = flip_letters(kiln_little_endian(x.data + at, 8), self->first);
        memcpy(to + at, &flipped, 8);
    }
    for (; at < x.size; at++)
        to[at] = (uint8_t)flip_letters(x.data[at], self->first);
    return KILN_OK;
}

KILN_API kiln_status kiln_change_ascii_case(kiln_text *text, int64_t count, const kiln_handle *x, bool to_upper,
                                            kiln_handle *y) {
    const ascii_case_job job = {x, to_upper ? 'a' : 'A'};
    return kiln_compose(text, compose_ascii_case, &job, count, kiln_text_cycles(x, count, 15, 0.2), x, 0, y);
}

/* Substrings */

/* Each moves *at by up to `count` characters, and says whether there were that many. */
static bool skip_characters(kiln_string x, int64_t count, int64_t *at) {
    for (; count > 0 && *at < x.size; count--)
        do
            ++*at;
        while (*at < x.size && kiln_is_continuation(x.data[*at]));
    return count == 0;
}

static bool skip_characters_back(kiln_string x, int64_t count, int64_t *at) {
    for (; count > 0 && *at > 0; count--)
        do
            --*at;
        while (*at > 0 && kiln_is_continuation(x.data[*at]));
    return count == 0;
}

static bool find_substring(kiln_string x, int64_t start, int64_t length, bool in_bytes, kiln_string *part) {
    if (start < -x.size || start > x.size) return false;
    int64_t begin = 0, end = x.size;
    if (in_bytes) {
        begin = start < 0 ? start + x.size : start;
        if (length >= 0 && length < end - begin) end = begin + length;
    } else if (start >= 0) {
        if (!skip_characters(x, start, &begin)) return false;
        end = begin;
        skip_characters(x, length, &end);
    } else {
        if (length < 0) return false;
        const int64_t after = kiln_size_max(-start - length, 0);
        if (!skip_characters_back(x, after, &end)) return false;
        begin = end;
        if (!skip_characters_back(x, -start - after, &begin)) return false;
    }
    *part = kiln_between(x, begin, end);
    return true;
}

KILN_API kiln_status kiln_substr(kiln_text *text, int64_t count, const kiln_handle *x, const int64_t *starts,
                                 const int64_t *lengths, bool in_bytes, kiln_handle *y) {
    for (int64_t i = 0; i < count; i++) {
        kiln_string whole = kiln_read(text, x[i]), part;
        if (!find_substring(whole, starts[i], lengths[i], in_bytes, &part))
            return kiln_refuse(text, "position %lld is outside a string, %s", (long long)starts[i],
                               kiln_quoted(whole).text);
        y[i] = kiln_substring(text, x[i], part);
    }
    return KILN_OK;
}

/* Splitting. One pass counts the tokens and a second finds them; `tokens` is NULL in the first. */

typedef struct {
    const kiln_handle *x;
    kiln_splitter splitter;
    int64_t *splits;
    kiln_handle *tokens;
    bool is_mark[256];
} token_search;

typedef struct {
    kiln_handle whole, *tokens;
    int64_t count;
} token_list;

KILN_INLINE void add_token(token_list *list, int64_t begin, int64_t end) {
    if (list->tokens)
        list->tokens[list->count] =
            kiln_in_heap(kiln_offset_of(list->whole) + begin, end - begin) | (list->whole & KILN_IN_POOL);
    list->count++;
}

/* A bit for each of up to 64 bytes from `at`, set for the marks. It lets a loop run once a token and not once a byte,
 * where the processor would have to guess at each byte whether the token ends. */
KILN_INLINE uint64_t marks_among(kiln_string x, int64_t at, const bool *is_mark) {
    uint64_t marks = 0;
    for (int64_t i = kiln_size_min(x.size - at, 64) - 1; i >= 0; i--)
        marks = marks << 1 | is_mark[x.data[at + i]];
    return marks;
}

static void split_at_marks(kiln_string x, const bool *is_mark, bool skips_empty, token_list *list) {
    int64_t begin = 0;
    for (int64_t at = 0; at < x.size; at += 64)
        for (uint64_t marks = marks_among(x, at, is_mark); marks; marks &= marks - 1) {
            const int64_t end = at + __builtin_ctzll(marks);
            if (end > begin || !skips_empty) add_token(list, begin, end);
            begin = end + 1;
        }
    if (x.size > begin || !skips_empty) add_token(list, begin, x.size);
}

/* What is left after the last split is a token even if it is empty. */
static void split_first_words(kiln_string x, int64_t most, token_list *list) {
    for (int64_t at = 0;;) {
        while (at < x.size && kiln_is_space(x.data[at]))
            at++;
        if (list->count == most) add_token(list, at, x.size);
        if (list->count > most || at == x.size) return;
        const int64_t begin = at;
        while (at < x.size && !kiln_is_space(x.data[at]))
            at++;
        add_token(list, begin, at);
    }
}

static void split_at_separator(kiln_string x, kiln_string separator, int64_t most, token_list *list) {
    int64_t begin = 0;
    for (int64_t at = 0; at + separator.size <= x.size && list->count != most;) {
        if (x.data[at] == separator.data[0] && kiln_same(kiln_between(x, at, at + separator.size), separator)) {
            add_token(list, begin, at);
            begin = at += separator.size;
        } else {
            at++;
        }
    }
    add_token(list, begin, x.size);
}

static kiln_status split_string(const kiln_text *text, const void *job, int64_t index) {
    const token_search *self = job;
    const kiln_splitter how = self->splitter;
    const kiln_string x = kiln_read(text, self->x[index]), separator = kiln_read(text, *how.separator);
    token_list list = {self->x[index], self->tokens ? self->tokens + self->splits[index] : NULL, 0};
    if (how.at_any_byte && !separator.size)
        for (int64_t at = 0; at < x.size; at++)
            add_token(&list, at, at + 1);
    else if (how.at_any_byte)
        split_at_marks(x, self->is_mark, how.skips_empty || !x.size, &list);
    else if (how.most < 0 && separator.size <= 1)
        split_at_marks(x, self->is_mark, !separator.size, &list);
    else if (how.most > 0 && !separator.size)
        split_first_words(x, how.most, &list);
    else
        split_at_separator(x, separator, how.most, &list);
    if (!self->tokens) self->splits[index + 1] = list.count;
    return KILN_OK;
}

static kiln_status split_strings(kiln_text *text, int64_t count, token_search *job) {
    const kiln_string given = kiln_read(text, *job->splitter.separator);
    const kiln_string marks = given.size ? given : (kiln_string){(const uint8_t *)" \t\n\v\f\r", 6};
    for (int64_t at = 0; at < marks.size; at++)
        job->is_mark[marks.data[at]] = true;
    return kiln_each_item(text, split_string, job, count, kiln_text_cycles(job->x, count, 30, 2));
}

KILN_API kiln_status kiln_count_tokens(kiln_text *text, int64_t count, const kiln_handle *x, kiln_splitter splitter,
                                       int64_t *splits) {
    KILN_TRY(split_strings(text, count, &(token_search){.x = x, .splitter = splitter, .splits = splits}));
    kiln_lengths_to_splits(count, splits);
    return KILN_OK;
}

KILN_API kiln_status kiln_find_tokens(kiln_text *text, int64_t count, const kiln_handle *x, kiln_splitter splitter,
                                      const int64_t *splits, kiln_handle *tokens) {
    token_search job = {.x = x, .splitter = splitter, .splits = (int64_t *)splits, .tokens = tokens};
    return split_strings(text, count, &job);
}

/* Joining */

typedef struct {
    const kiln_handle *x;
    kiln_handle separator;
    int64_t columns;
    const int64_t *splits;
} join_job;

static kiln_status compose_row(const kiln_text *text, const void *job, int64_t index, kiln_writer *out) {
    const join_job *self = job;
    for (int64_t column = 0; column < self->columns; column++) {
        if (column) kiln_put(out, kiln_read(text, self->separator));
        kiln_put(out, kiln_read(text, self->x[index * self->columns + column]));
    }
    return KILN_OK;
}

KILN_API kiln_status kiln_join_rows(kiln_text *text, int64_t rows, int64_t columns, const kiln_handle *x,
                                    const kiln_handle *separator, kiln_handle *y) {
    const join_job job = {x, *separator, columns, NULL};
    return kiln_compose(text, compose_row, &job, rows, 15.0 * (double)(rows * columns), NULL, 0, y);
}

static kiln_status compose_segment(const kiln_text *text, const void *job, int64_t index, kiln_writer *out) {
    const join_job *self = job;
    const int64_t segment = index / self->columns, column = index % self->columns;
    for (int64_t row = self->splits[segment]; row < self->splits[segment + 1]; row++) {
        if (out->size) kiln_put(out, kiln_read(text, self->separator));
        kiln_put(out, kiln_read(text, self->x[row * self->columns + column]));
    }
    return KILN_OK;
}

KILN_API kiln_status kiln_join_segments(kiln_text *text, int64_t segments, const int64_t *splits, int64_t columns,
                                        const kiln_handle *x, const kiln_handle *separator, kiln_handle *y) {
    const join_job job = {x, *separator, columns, splits};
    const double cycles = 15.0 * (double)(splits[segments] * columns);
    return kiln_compose(text, compose_segment, &job, segments * columns, cycles, NULL, 0, y);
}

/* N-grams */

static int64_t ngram_padding(const kiln_ngrams *ngrams, int64_t width) {
    return ngrams->padding < 0 ? width - 1 : kiln_size_min(ngrams->padding, width - 1);
}

static int64_t ngrams_of_width(const kiln_ngrams *ngrams, int64_t tokens, int64_t width) {
    return kiln_size_max(tokens + 2 * ngram_padding(ngrams, width) - width + 1, 0);
}

KILN_API kiln_status kiln_count_ngrams(kiln_text *text, kiln_ngrams ngrams, int64_t rows, const int64_t *token_splits,
                                       int64_t tokens, int64_t *splits) {
    if (rows >= 0 && !tokens) { /* TensorFlow then gives no n-grams, not even those that are all padding. */
        memset(splits, 0, (size_t)(rows + 1) * sizeof *splits);
        return KILN_OK;
    }
    KILN_TRY(kiln_check_splits(text, rows, token_splits, tokens));
    for (int64_t row = 0; row < rows; row++) {
        int64_t length = token_splits[row + 1] - token_splits[row], count = 0;
        for (int64_t i = 0; i < ngrams.width_count; i++)
            count += ngrams_of_width(&ngrams, length, ngrams.widths[i]);
        splits[row + 1] = count ? count : ngrams.keeps_short_rows && length;
    }
    kiln_lengths_to_splits(rows, splits);
    return KILN_OK;
}

typedef struct {
    kiln_ngrams ngrams;
    const int64_t *token_splits, *indices;
    const kiln_handle *tokens;
} ngram_job;

static kiln_status compose_ngram(const kiln_text *text, const void *job, int64_t index, kiln_writer *out) {
    const ngram_job *self = job;
    const kiln_ngrams *ngrams = &self->ngrams;
    const int64_t *splits = self->token_splits + self->indices[2 * index], length = splits[1] - splits[0];
    /* A row that is too short for any width gives itself, padded. */
    int64_t begin = -ngrams->padding, end = length + ngrams->padding, place = self->indices[2 * index + 1];
    for (int64_t i = 0; i < ngrams->width_count && place >= 0; i++) {
        const int64_t width = ngrams->widths[i], count = ngrams_of_width(ngrams, length, width);
        if (place < count) begin = place - ngram_padding(ngrams, width), end = begin + width;
        place -= count;
    }
    for (int64_t at = begin; at < end; at++) {
        if (at > begin) kiln_put(out, kiln_read(text, ngrams->marks[0]));
        const kiln_handle token = at < 0         ? ngrams->marks[1]
                                  : at >= length ? ngrams->marks[2]
                                                 : self->tokens[*splits + at];
        kiln_put(out, kiln_read(text, token));
    }
    return KILN_OK;
}

KILN_API kiln_status kiln_make_ngrams(kiln_text *text, kiln_ngrams ngrams, const int64_t *token_splits,
                                      const kiln_handle *tokens, int64_t count, const int64_t *indices,
                                      kiln_handle *y) {
    const ngram_job job = {ngrams, token_splits, indices, tokens};
    return kiln_compose(text, compose_ngram, &job, count, 70.0 * (double)count, NULL, 24, y);
}
