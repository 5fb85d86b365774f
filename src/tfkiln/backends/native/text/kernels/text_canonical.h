/* ParseSingleSequenceExample reads its record with the protobuf library, which takes fields in any order, merges those
 * that repeat, and checks all of them. Rewriting a record as an encoder would have written it lets the kernels in
 * text_examples.h do the rest. */
#ifndef KILN_TEXT_CANONICAL_H
#define KILN_TEXT_CANONICAL_H

#include "text.h"

KILN_API kiln_status kiln_rewrite_sequences(kiln_text *text, int64_t count, const kiln_handle *records, kiln_handle *y);

#endif
