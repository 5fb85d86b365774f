/* What generated code uses besides kernels. It is included last, because it changes how the code after it is compiled.
 */
#ifndef KILN_GENERATED_H
#define KILN_GENERATED_H

#include "context.h"
#include "elements.h"
#include "float_math.h"
#include "nests.h"
#include "sizes.h"

#define KILN_LOOP static __attribute__((noinline)) void

/* Each op of a model rounds its own result, as in TensorFlow: a floor or a comparison may come next. */
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off")
#endif

/* Generated code is regular rather than minimal. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#if !defined(__clang__) && __GNUC__ >= 11 /* It warns of a whole vector's branch where fewer elements are ever left. */
#pragma GCC diagnostic ignored "-Wstringop-overread"
#pragma GCC diagnostic ignored "-Wstringop-overflow"
#endif

#endif
