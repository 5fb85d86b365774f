/* TensorFlow's hashes of strings, bit for bit, and the feature crosses that are built on them. */
#ifndef KILN_TEXT_HASHES_H
#define KILN_TEXT_HASHES_H

#include "text.h"

typedef enum { KILN_FARMHASH, KILN_MURMUR, KILN_SIPHASH } kiln_hash;

/* Only SipHash has a `key`, of two words. The hashes are taken modulo `buckets`, unless that is 0. */
KILN_API kiln_status kiln_hash_strings(kiln_text *text, int64_t count, const kiln_handle *x, kiln_hash hash,
                                       const uint64_t *key, int64_t buckets, uint64_t *y);

/* The same for each row of a matrix of bytes. */
KILN_API kiln_status kiln_hash_rows(kiln_text *text, int64_t rows, int64_t columns, const uint8_t *x, kiln_hash hash,
                                    const uint64_t *key, uint64_t *y);

/* The splits of a sparse tensor's first axis. As in TensorFlow, they end at the first entry that is out of order. */
KILN_API kiln_status kiln_sparse_splits(kiln_text *text, int64_t entries, int64_t rank, const int64_t *indices,
                                        int64_t rows, int64_t *splits);

/* Ragged columns of hashes or of handles, all with the same number of rows. */
typedef struct {
    int64_t count, rows;
    const int64_t *const *splits;
    const uint64_t *const *values;
} kiln_cross_columns;

/* A row has a combination for each choice of one value from each column. `totals` are the columns' sizes. */
KILN_API kiln_status kiln_count_combinations(kiln_text *text, kiln_cross_columns columns, const int64_t *totals,
                                             int64_t *splits);

/* A matrix with a row for each combination. The last column varies fastest. */
KILN_API kiln_status kiln_list_combinations(kiln_text *text, kiln_cross_columns columns, const int64_t *splits,
                                            uint64_t *y);

/* Chains the hashes in each row of a matrix, after `seed` unless that is NULL, and takes the result's bucket. */
KILN_API kiln_status kiln_chain_hashes(kiln_text *text, int64_t rows, int64_t columns, const uint64_t *x,
                                       const uint64_t *seed, const int64_t *buckets, int64_t *y);

#endif
