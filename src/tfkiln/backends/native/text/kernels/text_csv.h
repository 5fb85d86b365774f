/* Records of comma-separated values. One pass finds the fields, and then each column is decoded by itself. */
#ifndef KILN_TEXT_CSV_H
#define KILN_TEXT_CSV_H

#include "text_numbers.h"

typedef struct {
    uint8_t delimiter;
    bool has_quotes;
    int64_t columns;
    const int64_t *selected; /* The fields to keep, in rising order, or NULL for all. */
} kiln_csv_layout;

/* `fields` has a row for each column. A field that was in quotes comes without them, and with each "" as one quote. */
KILN_API kiln_status kiln_find_fields(kiln_text *text, int64_t count, const kiln_handle *records,
                                      kiln_csv_layout layout, kiln_handle *fields);

/* A field that is empty or equals `missing` takes `fallback`, unless that is NULL. */
typedef struct {
    int64_t number;
    const kiln_handle *missing;
    const void *fallback;
} kiln_csv_column;

KILN_API kiln_status kiln_string_column(kiln_text *text, int64_t count, const kiln_handle *fields,
                                        kiln_csv_column column, kiln_handle *y);
KILN_API kiln_status kiln_number_column(kiln_text *text, int64_t count, const kiln_handle *fields,
                                        kiln_csv_column column, kiln_number_type type, void *y);

#endif
