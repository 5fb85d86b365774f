/* Comparing, cutting, splitting and joining strings. `x` and `y` have `count` elements unless a comment says more. */
#ifndef KILN_TEXT_EDITING_H
#define KILN_TEXT_EDITING_H

#include "text.h"

/* With a `b_step` of 0, each of `a` is compared with one string. */
KILN_API kiln_status kiln_equal_strings(kiln_text *text, int64_t count, const kiln_handle *a, const kiln_handle *b,
                                        int64_t b_step, bool *y);

/* Of UTF-8. */
KILN_API kiln_status kiln_count_characters(kiln_text *text, int64_t count, const kiln_handle *x, int32_t *y);

KILN_API kiln_status kiln_strip(kiln_text *text, int64_t count, const kiln_handle *x, kiln_handle *y);

KILN_API kiln_status kiln_change_ascii_case(kiln_text *text, int64_t count, const kiln_handle *x, bool to_upper,
                                            kiln_handle *y);

/* A negative start counts from the end. */
KILN_API kiln_status kiln_substr(kiln_text *text, int64_t count, const kiln_handle *x, const int64_t *starts,
                                 const int64_t *lengths, bool in_bytes, kiln_handle *y);

/* With `at_any_byte`, each byte of the separator ends a token, and an empty separator makes each byte a token.
 * Otherwise the whole separator does, at most `most` times unless that is negative, and an empty one stands for any run
 * of white space. */
typedef struct {
    const kiln_handle *separator;
    bool at_any_byte, skips_empty;
    int64_t most;
} kiln_splitter;

KILN_API kiln_status kiln_count_tokens(kiln_text *text, int64_t count, const kiln_handle *x, kiln_splitter splitter,
                                       int64_t *splits);
KILN_API kiln_status kiln_find_tokens(kiln_text *text, int64_t count, const kiln_handle *x, kiln_splitter splitter,
                                      const int64_t *splits, kiln_handle *tokens);

/* Joins each row of a matrix. */
KILN_API kiln_status kiln_join_rows(kiln_text *text, int64_t rows, int64_t columns, const kiln_handle *x,
                                    const kiln_handle *separator, kiln_handle *y);

/* Joins each column of each segment of a matrix's rows. As in TensorFlow, no separator follows an empty beginning. */
KILN_API kiln_status kiln_join_segments(kiln_text *text, int64_t segments, const int64_t *splits, int64_t columns,
                                        const kiln_handle *x, const kiln_handle *separator, kiln_handle *y);

typedef struct {
    const kiln_handle *marks; /* The separator, the left padding and the right padding. */
    int64_t width_count;
    const int64_t *widths;
    int64_t padding; /* Negative for as much as each width can take. */
    bool keeps_short_rows;
} kiln_ngrams;

KILN_API kiln_status kiln_count_ngrams(kiln_text *text, kiln_ngrams ngrams, int64_t rows, const int64_t *token_splits,
                                       int64_t tokens, int64_t *splits);

/* `indices` has the row of each n-gram and its place in that row. */
KILN_API kiln_status kiln_make_ngrams(kiln_text *text, kiln_ngrams ngrams, const int64_t *token_splits,
                                      const kiln_handle *tokens, int64_t count, const int64_t *indices, kiln_handle *y);

#endif
