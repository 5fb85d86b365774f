#include "text_csv.h"

typedef struct {
    const kiln_handle *records;
    int64_t count;
    kiln_csv_layout layout;
    kiln_handle *fields;
} field_search;

static bool is_line_end(uint8_t c) { return c == '\n' || c == '\r'; }

/* Each gives where the field that begins at `at` ends, or -1 if it is malformed. */
static int64_t end_of_plain_field(kiln_string record, int64_t at, const kiln_csv_layout *layout) {
    for (; at < record.size && record.data[at] != layout->delimiter; at++)
        if (is_line_end(record.data[at]) || (layout->has_quotes && record.data[at] == '"')) return -1;
    return at;
}

static int64_t end_of_quoted_field(kiln_string record, int64_t at, uint8_t delimiter) {
    for (at++; at < record.size; at++) {
        if (record.data[at] != '"') continue;
        if (++at == record.size || record.data[at] == delimiter) return at;
        if (record.data[at] != '"') return -1;
    }
    return -1;
}

static kiln_status find_record_fields(const kiln_text *text, const void *job, int64_t index) {
    const field_search *self = job;
    const kiln_csv_layout *layout = &self->layout;
    const kiln_string record = kiln_read(text, self->records[index]);
    int64_t number = 0, kept = 0;
    for (int64_t at = 0; at < record.size;) {
        if (is_line_end(record.data[at])) {
            at++;
            continue;
        }
        const bool is_quoted = layout->has_quotes && record.data[at] == '"';
        const int64_t end =
            is_quoted ? end_of_quoted_field(record, at, layout->delimiter) : end_of_plain_field(record, at, layout);
        if (end < 0)
            return kiln_refuse(text,
                               "record %lld has quotes that do not enclose whole fields, or a line break outside "
                               "quotes: %s",
                               (long long)index, kiln_quoted(record).text);
        if (!layout->selected || layout->selected[kept] == number) {
            const kiln_string field = kiln_between(record, at + is_quoted, end - is_quoted);
            if (kept < layout->columns)
                self->fields[kept * self->count + index] = kiln_substring(text, self->records[index], field);
            if (++kept == layout->columns && layout->selected) return KILN_OK; /* TensorFlow reads no further. */
        }
        number++, at = end + 1;
    }
    const bool ends_empty = record.size && record.data[record.size - 1] == layout->delimiter;
    if (ends_empty && (!layout->selected || layout->selected[kept] == number) && kept++ < layout->columns)
        self->fields[(kept - 1) * self->count + index] = 0;
    if (kept == layout->columns) return KILN_OK;
    return kiln_refuse(text, "record %lld has %lld fields, where %lld are needed", (long long)index, (long long)kept,
                       (long long)layout->columns);
}

static kiln_status compose_unescaped(const kiln_text *text, const void *field, int64_t index, kiln_writer *out) {
    (void)index;
    const kiln_string x = kiln_read(text, *(const kiln_handle *)field);
    for (int64_t at = 0; at < x.size; at += x.data[at] == '"' ? 2 : 1)
        kiln_put_byte(out, x.data[at]);
    return KILN_OK;
}

static bool has_quote(kiln_string x) { return memchr(x.data, '"', (size_t)x.size); }

KILN_API kiln_status kiln_find_fields(kiln_text *text, int64_t count, const kiln_handle *records,
                                      kiln_csv_layout layout, kiln_handle *fields) {
    const field_search search = {records, count, layout, fields};
    KILN_TRY(kiln_each_item(text, find_record_fields, &search, count, kiln_text_cycles(records, count, 20, 4)));
    for (int64_t index = 0; layout.has_quotes && index < count; index++) {
        if (!has_quote(kiln_read(text, records[index]))) continue;
        for (int64_t column = 0; column < layout.columns; column++) {
            kiln_handle *field = &fields[column * count + index], escaped = *field;
            if (has_quote(kiln_read(text, escaped)))
                KILN_TRY(kiln_compose(text, compose_unescaped, &escaped, 1, 0, &escaped, 0, field));
        }
    }
    return KILN_OK;
}

static bool is_missing(const kiln_text *text, kiln_handle field, const kiln_csv_column *column) {
    return !kiln_length_of(field) || kiln_same(kiln_read(text, field), kiln_read(text, *column->missing));
}

static kiln_status take_fallback(const kiln_text *text, const kiln_csv_column *column, size_t width, void *y,
                                 int64_t index) {
    if (!column->fallback)
        return kiln_refuse(text, "field %lld is required, but record %lld leaves it empty", (long long)column->number,
                           (long long)index);
    memcpy((char *)y + (size_t)index * width, column->fallback, width);
    return KILN_OK;
}

KILN_API kiln_status kiln_string_column(kiln_text *text, int64_t count, const kiln_handle *fields,
                                        kiln_csv_column column, kiln_handle *y) {
    for (int64_t index = 0; index < count; index++)
        if (is_missing(text, y[index] = fields[index], &column))
            KILN_TRY(take_fallback(text, &column, sizeof *y, y, index));
    return KILN_OK;
}

typedef struct {
    const kiln_handle *fields;
    kiln_csv_column column;
    kiln_number_type type;
    void *y;
} column_job;

static kiln_status decode_field(const kiln_text *text, const void *job, int64_t index) {
    const column_job *self = job;
    if (!is_missing(text, self->fields[index], &self->column))
        return kiln_parse_number(text, kiln_read(text, self->fields[index]), self->type, self->y, index);
    const bool is_wide = self->type == KILN_AS_FLOAT64 || self->type == KILN_AS_INT64;
    return take_fallback(text, &self->column, is_wide ? 8 : 4, self->y, index);
}

KILN_API kiln_status kiln_number_column(kiln_text *text, int64_t count, const kiln_handle *fields,
                                        kiln_csv_column column, kiln_number_type type, void *y) {
    return kiln_each_item(text, decode_field, &(column_job){fields, column, type, y}, count, 80.0 * (double)count);
}
