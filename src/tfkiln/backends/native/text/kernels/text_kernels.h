/* Every text kernel that generated code can call. */
#ifndef KILN_TEXT_KERNELS_H
#define KILN_TEXT_KERNELS_H

#include "text_canonical.h"
#include "text_csv.h"
#include "text_editing.h"
#include "text_encodings.h"
#include "text_examples.h"
#include "text_hashes.h"
#include "text_regex.h"
#include "text_unicode.h"

#endif
