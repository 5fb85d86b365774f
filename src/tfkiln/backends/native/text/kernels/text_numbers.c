#include "text_numbers.h"

#include <stdio.h>
#include <stdlib.h>

#include "text_wire.h"

/* A double's rounding depends on at most 768 digits, and on whether any that follow are not zero. */
enum { DIGITS_KEPT = 780, LARGEST_EXPONENT = 99999 };

static bool take_minus(kiln_string *x) { return !kiln_take_tag(x, '+') && kiln_take_tag(x, '-'); }

/* Takes a word, in either case. */
static bool take_word(kiln_string *x, const char *word) {
    int64_t at = 0;
    for (; word[at]; at++)
        if (at == x->size || (x->data[at] | 0x20) != word[at]) return false;
    kiln_advance(x, at);
    return true;
}

/* 36 if it is neither a digit nor a letter. */
static int digit_value(uint8_t c) {
    return c >= '0' && c <= '9' ? c - '0' : (c | 0x20) >= 'a' && (c | 0x20) <= 'z' ? (c | 0x20) - 'a' + 10 : 36;
}

static bool parse_integer(kiln_string x, kiln_number_type type, void *y, int64_t index) {
    const bool is_signed = type == KILN_AS_INT32 || type == KILN_AS_INT64,
               is_wide = type == KILN_AS_INT64 || type == KILN_AS_UINT64;
    const bool is_negative = take_minus(&x);
    if (!x.size || (is_negative && !is_signed)) return false;
    uint64_t magnitude = 0;
    for (int64_t at = 0; at < x.size; at++)
        if (digit_value(x.data[at]) > 9 || __builtin_mul_overflow(magnitude, 10, &magnitude) ||
            __builtin_add_overflow(magnitude, x.data[at] - '0', &magnitude))
            return false;
    if (magnitude > ((is_wide ? UINT64_MAX : UINT32_MAX) >> is_signed) + is_negative) return false;
    const uint64_t value = is_negative ? -magnitude : magnitude;
    if (is_wide)
        ((uint64_t *)y)[index] = value;
    else
        ((uint32_t *)y)[index] = (uint32_t)value;
    return true;
}

/* An integer and an exponent. Written so, without a point, the number means the same to strtod in any locale. */
typedef struct {
    char text[DIGITS_KEPT + 16];
    int length, digits;
    int64_t exponent;
    uint64_t integer; /* If there are few enough digits. */
} plain_float;

static bool read_significand(kiln_string *x, int base, plain_float *number) {
    bool has_digit = false, has_point = false, has_more = false;
    for (; x->size; kiln_advance(x, 1)) {
        const uint8_t c = x->data[0];
        if (c == '.' && !has_point) {
            has_point = true;
            continue;
        }
        if (digit_value(c) >= base) break;
        has_digit = true;
        number->exponent += (number->digits == DIGITS_KEPT) - has_point;
        if (number->digits == DIGITS_KEPT) {
            has_more |= c != '0';
        } else if (number->digits || c != '0') {
            number->text[number->length++] = (char)c;
            number->integer = number->integer * 10 + (uint64_t)digit_value(c);
            number->digits++;
        }
    }
    if (has_more) number->text[number->length++] = '1', number->exponent--;
    return has_digit;
}

static bool read_exponent(kiln_string *x, int64_t *exponent) {
    const bool is_negative = take_minus(x);
    int64_t magnitude = 0, digits = 0;
    for (; x->size && digit_value(x->data[0]) <= 9; digits++, kiln_advance(x, 1))
        if (magnitude < (int64_t)1 << 40) magnitude = magnitude * 10 + x->data[0] - '0';
    *exponent += is_negative ? -magnitude : magnitude;
    return digits;
}

/* Where the digits and the power of ten are both exact doubles, one operation rounds correctly. Rounding that to a
 * float is correct too, unless it lies just halfway between two. */
static bool convert_quickly(const plain_float *number, bool is_double, double *value) {
    static const double powers[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                    1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    if (number->digits > 19 || number->integer >> 53 || number->exponent < -22 || number->exponent > 22) return false;
    const double integer = (double)number->integer;
    *value = number->exponent < 0 ? integer / powers[-number->exponent] : integer * powers[number->exponent];
    return is_double || (kiln_little_endian((const uint8_t *)value, 8) & 0x1fffffff) != 0x10000000;
}

static bool parse_magnitude(kiln_string x, bool is_double, double *value) {
    if (take_word(&x, "inf")) {
        take_word(&x, "inity");
        *value = __builtin_inf();
        return !x.size;
    }
    if (take_word(&x, "nan")) {
        *value = __builtin_nan("");
        if (!kiln_take_tag(&x, '(')) return !x.size;
        while (x.size && (digit_value(x.data[0]) < 36 || x.data[0] == '_'))
            kiln_advance(&x, 1);
        return kiln_take_tag(&x, ')') && !x.size;
    }
    const bool is_hex = x.size > 2 && x.data[0] == '0' && (x.data[1] | 0x20) == 'x';
    plain_float number;
    memcpy(number.text, "0x0", 3);
    number.length = is_hex ? 3 : 1, number.digits = 0, number.exponent = 0, number.integer = 0;
    if (is_hex) kiln_advance(&x, 2);
    if (!read_significand(&x, is_hex ? 16 : 10, &number)) return false;
    if (is_hex) number.exponent *= 4;
    if ((take_word(&x, is_hex ? "p" : "e") && !read_exponent(&x, &number.exponent)) || x.size) return false;
    if (!is_hex && convert_quickly(&number, is_double, value)) return true;
    const int64_t exponent = number.exponent, most = LARGEST_EXPONENT;
    snprintf(number.text + number.length, sizeof number.text - (size_t)number.length, is_hex ? "p%d" : "e%d",
             (int)(exponent < -most  ? -most
                   : exponent > most ? most
                                     : exponent));
    *value = is_double ? strtod(number.text, NULL) : strtof(number.text, NULL);
    return true;
}

static bool parse_float(kiln_string x, bool is_double, void *y, int64_t index) {
    const bool is_negative = take_minus(&x);
    double value;
    if (!parse_magnitude(x, is_double, &value)) return false;
    if (is_double)
        ((double *)y)[index] = is_negative ? -value : value;
    else
        ((float *)y)[index] = (float)(is_negative ? -value : value);
    return true;
}

KILN_API kiln_status kiln_parse_number(const kiln_text *text, kiln_string x, kiln_number_type type, void *y,
                                       int64_t index) {
    static const char *const names[] = {"float32", "float64", "int32", "int64", "uint32", "uint64"};
    if (type <= KILN_AS_FLOAT64 ? parse_float(kiln_stripped(x), type == KILN_AS_FLOAT64, y, index)
                                : parse_integer(kiln_stripped(x), type, y, index))
        return KILN_OK;
    return kiln_refuse(text, "%s is not a number of type %s", kiln_quoted(x).text, names[type]);
}

typedef struct {
    const kiln_handle *x;
    kiln_number_type type;
    void *y;
} number_parsing;

static kiln_status parse_element(const kiln_text *text, const void *job, int64_t index) {
    const number_parsing *self = job;
    return kiln_parse_number(text, kiln_read(text, self->x[index]), self->type, self->y, index);
}

KILN_API kiln_status kiln_parse_numbers(kiln_text *text, int64_t count, const kiln_handle *x, kiln_number_type type,
                                        void *y) {
    return kiln_each_item(text, parse_element, &(number_parsing){x, type, y}, count, 80.0 * (double)count);
}

/* Formatting */

typedef struct {
    const void *x;
    kiln_number_format format;
    char conversion[12];
} number_formatting;

static kiln_status compose_plain_integer(const kiln_text *text, const void *job, int64_t index, kiln_writer *out) {
    (void)text;
    const number_formatting *self = job;
    uint64_t magnitude = ((const uint64_t *)self->x)[index];
    if (self->format.letter == 'd' && magnitude >> 63) kiln_put_byte(out, '-'), magnitude = -magnitude;
    int digits = 1;
    for (uint64_t rest = magnitude; rest >= 10; rest /= 10)
        digits++;
    for (uint8_t *to = kiln_extend(out, digits); to && digits; magnitude /= 10)
        to[--digits] = (uint8_t)('0' + magnitude % 10);
    return KILN_OK;
}

static kiln_status compose_number(const kiln_text *text, const void *job, int64_t index, kiln_writer *out) {
    (void)text;
    const number_formatting *self = job;
    const kiln_number_format format = self->format;
    char printed[512];
    if (format.letter == 'd' || format.letter == 'u')
        snprintf(printed, sizeof printed, self->conversion, format.width, -1,
                 (long long)((const int64_t *)self->x)[index]);
    else
        snprintf(printed, sizeof printed, self->conversion, format.width, format.precision,
                 ((const double *)self->x)[index]);
    bool has_point = false;
    for (const char *c = printed; *c; c++) {
        const bool is_point = digit_value((uint8_t)*c) == 36 && !strchr(" +-", *c); /* As the locale spells it. */
        if (!(is_point && has_point)) kiln_put_byte(out, is_point ? '.' : (uint8_t)*c);
        has_point |= is_point;
    }
    return KILN_OK;
}

KILN_API kiln_status kiln_format_numbers(kiln_text *text, int64_t count, const void *x, kiln_number_format format,
                                         kiln_handle *y) {
    const bool is_integer = format.letter == 'd' || format.letter == 'u';
    number_formatting job = {x, format, ""};
    if (is_integer && !format.flag && !format.width)
        return kiln_compose(text, compose_plain_integer, &job, count, 25.0 * (double)count, NULL, 8, y);
    snprintf(job.conversion, sizeof job.conversion, "%%%.1s*.*%s%c", (char[]){format.flag, 0}, is_integer ? "ll" : "",
             format.letter);
    return kiln_compose(text, compose_number, &job, count, 400.0 * (double)count, NULL, format.width + 16, y);
}
