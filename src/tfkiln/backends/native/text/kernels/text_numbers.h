/* Between numbers and text. The process's locale has no effect. */
#ifndef KILN_TEXT_NUMBERS_H
#define KILN_TEXT_NUMBERS_H

#include "text.h"

typedef enum {
    KILN_AS_FLOAT32,
    KILN_AS_FLOAT64,
    KILN_AS_INT32,
    KILN_AS_INT64,
    KILN_AS_UINT32,
    KILN_AS_UINT64
} kiln_number_type;

/* Stores element `index` of `y`, or fails if the string, less white space around it, is not a number of this type. */
KILN_API kiln_status kiln_parse_number(const kiln_text *text, kiln_string x, kiln_number_type type, void *y,
                                       int64_t index);

KILN_API kiln_status kiln_parse_numbers(kiln_text *text, int64_t count, const kiln_handle *x, kiln_number_type type,
                                        void *y);

/* The parts of a printf conversion. The letter is 'd' for int64_t, 'u' for uint64_t, and 'e', 'f' or 'g' for double. A
 * flag of 0 is none, and so is a negative precision. The width and the precision are at most 100. */
typedef struct {
    char flag, letter;
    int width, precision;
} kiln_number_format;

KILN_API kiln_status kiln_format_numbers(kiln_text *text, int64_t count, const void *x, kiln_number_format format,
                                         kiln_handle *y);

#endif
