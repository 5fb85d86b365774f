/* tf.Example and tf.SequenceExample.
 *
 * One pass over the records finds each wanted feature, and gives its encoded bytes as a substring of the record. The
 * other kernels each decode one feature for the whole batch. They accept what TensorFlow's own parser accepts, which
 * is not quite what the protobuf library does: it skips features that are not wanted without checking them, and it
 * allows no unknown field inside a feature.
 */
#ifndef KILN_TEXT_EXAMPLES_H
#define KILN_TEXT_EXAMPLES_H

#include "text_tables.h"

/* The fields of a Feature, by their numbers. */
typedef enum { KILN_BYTES_LIST = 1, KILN_FLOAT_LIST, KILN_INT64_LIST } kiln_list_kind;

/* Where a Feature lies: in an Example, in a SequenceExample's context, or in one of its feature lists. */
typedef enum { KILN_IN_EXAMPLE, KILN_IN_CONTEXT, KILN_IN_LIST } kiln_feature_place;

typedef struct {
    const kiln_handle *key;
    kiln_list_kind kind;
    kiln_feature_place place;
} kiln_feature;

/* `found` has a row for each of the table's keys and a column for each record. A feature that a record lacks is a
 * handle of zero, which one that is present but empty never is. The keys that `skips_empty` marks take an empty feature
 * as absent. */
KILN_API kiln_status kiln_find_features(kiln_text *text, int64_t count, const kiln_handle *records,
                                        kiln_feature_place place, int64_t keys, kiln_string_table table,
                                        const bool *skips_empty, kiln_handle *found);

/* Each of the encoded features `x` has `size` values, or is absent and takes `defaults`, unless that is NULL. */
KILN_API kiln_status kiln_dense_feature(kiln_text *text, int64_t count, const kiln_handle *x, kiln_feature feature,
                                        int64_t size, const void *defaults, void *y);

/* Each may have any multiple of `stride` values. */
KILN_API kiln_status kiln_count_values(kiln_text *text, int64_t count, const kiln_handle *x, kiln_feature feature,
                                       int64_t stride, int64_t *splits);
KILN_API kiln_status kiln_decode_values(kiln_text *text, int64_t count, const kiln_handle *x, kiln_feature feature,
                                        const int64_t *splits, void *y);

/* From encoded feature lists to the encoded feature of each step. */
KILN_API kiln_status kiln_count_steps(kiln_text *text, int64_t count, const kiln_handle *x, const kiln_handle *key,
                                      bool is_required, int64_t *splits);
KILN_API kiln_status kiln_find_steps(kiln_text *text, int64_t count, const kiln_handle *x, kiln_handle *steps);

#endif
