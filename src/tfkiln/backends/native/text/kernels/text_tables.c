#include "text_tables.h"

typedef struct {
    const kiln_handle *x;
    kiln_string_table table;
    int32_t *positions;
} lookup_job;

static kiln_status look_up_string(const kiln_text *text, const void *job, int64_t index) {
    const lookup_job *self = job;
    self->positions[index] = kiln_position_of(text, &self->table, kiln_read(text, self->x[index]));
    return KILN_OK;
}

KILN_API kiln_status kiln_look_up(kiln_text *text, int64_t count, const kiln_handle *x, kiln_string_table table,
                                  int32_t *positions) {
    return kiln_each_item(text, look_up_string, &(lookup_job){x, table, positions}, count, 40.0 * (double)count);
}
