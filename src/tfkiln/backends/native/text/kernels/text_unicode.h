/* Between UTF-8 and code points, and the case of letters beyond ASCII. */
#ifndef KILN_TEXT_UNICODE_H
#define KILN_TEXT_UNICODE_H

#include "text_utf8.h"

typedef enum { KILN_ERRORS_STRICT, KILN_ERRORS_REPLACE, KILN_ERRORS_IGNORE } kiln_error_policy;

/* With `replaces_controls`, control characters are replaced or ignored too, though they never fail a call. */
typedef struct {
    kiln_error_policy errors;
    int32_t replacement;
    bool replaces_controls;
} kiln_codec;

KILN_API kiln_status kiln_count_code_points(kiln_text *text, int64_t count, const kiln_handle *x, kiln_codec codec,
                                            int64_t *splits);

/* `offsets`, which may be NULL, gets the byte at which each code point starts. */
KILN_API kiln_status kiln_decode_utf8(kiln_text *text, int64_t count, const kiln_handle *x, kiln_codec codec,
                                      const int64_t *splits, int32_t *codes, int64_t *offsets);

KILN_API kiln_status kiln_encode_utf8(kiln_text *text, int64_t rows, const int64_t *splits, int64_t count,
                                      const int32_t *codes, kiln_codec codec, kiln_handle *y);

/* A code point's value in `ranges` is its kind, plus four times its place in `mapped`. Place 0 means no change. */
enum { KILN_UNCASED, KILN_CASED, KILN_CASE_IGNORABLE };

typedef struct {
    kiln_code_ranges ranges;
    const kiln_handle *mapped;
    bool has_final_sigma;
} kiln_case_map;

KILN_API kiln_status kiln_change_case(kiln_text *text, int64_t count, const kiln_handle *x, kiln_case_map map,
                                      kiln_handle *y);

#endif
