/* All that generated code calls. */
#ifndef KILN_KERNELS_H
#define KILN_KERNELS_H

#include "attention.h"
#include "best_column.h"
#include "chain.h"
#include "correlation.h"
#include "dense.h"
#include "integer.h"
#include "rows.h"
#include "sliding.h"
#include "sparse.h"
#include "strided.h"
#include "threads.h"
#include "vector_math.h"
#include "winograd.h"

#endif
