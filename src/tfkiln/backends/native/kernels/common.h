/* Linkage, and the index arithmetic that every kernel uses. */
#ifndef KILN_COMMON_H
#define KILN_COMMON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Compilers expect these four even without a C library, and their own run-time libraries mostly have them. */
#ifdef KILN_FREESTANDING
#define memcpy __builtin_memcpy
#define memmove __builtin_memmove
#define memset __builtin_memset
#define memcmp __builtin_memcmp
#else
#include <string.h>
#endif

#if !defined(__GNUC__) && !defined(__clang__)
#error "this code needs GCC or Clang, for their vector extensions"
#elif __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the weights are little-endian, and this target is not"
#elif defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__)
#error "this code relies on NaN, infinities and the order of additions: compile it with -fno-fast-math"
#elif __FLT_EVAL_METHOD__ == 2
#error "x87 arithmetic does not round as this code needs: compile it with -msse2 -mfpmath=sse"
#endif

/* Kernels are compiled one file at a time and linked into a shared library, or, with KILN_PRIVATE defined, included in
 * a model's own translation unit. Neither way exports a symbol, so any number of models link into one program. */
#ifdef KILN_PRIVATE
#define KILN_API static __attribute__((unused))
#else
#define KILN_API __attribute__((visibility("hidden")))
#endif

/* A microcontroller has little flash, and too few registers to gain from tiles that are written out. */
#if defined(KILN_FREESTANDING) && defined(__OPTIMIZE_SIZE__)
#define KILN_SMALL_CODE
#define KILN_INLINE static inline __attribute__((unused))
#else
#define KILN_INLINE static inline __attribute__((always_inline, unused))
#endif

/* Whether the model's generated code mentions a constant or a function. It guards forms of a kernel that only this
 * name can select, so that they are compiled only for models that call them. The build defines KILN_UNUSED_<name> as 1
 * for each name that is absent, and without those definitions every form is compiled. */
#define KILN_USES(name) (sizeof KILN_SPELLING(KILN_UNUSED_##name) > sizeof "1")
#define KILN_SPELLING(macro) KILN_QUOTE(macro)
#define KILN_QUOTE(text) #text

/* For loops of a small constant length over arrays that must live in registers. */
#if defined(KILN_SMALL_CODE)
#define KILN_UNROLL
#elif defined(__clang__)
#define KILN_UNROLL _Pragma("clang loop unroll(full)")
#else
#define KILN_UNROLL _Pragma("GCC unroll 64")
#endif

/* Hides where a pointer came from, so that the compiler keeps it in a register and does not derive it from others. */
#define KILN_PIN(pointer) __asm__("" : "+r"(pointer))

enum { KILN_CACHE_LINE = 64 };

typedef struct {
    ptrdiff_t begin, end;
} kiln_range;

KILN_INLINE ptrdiff_t kiln_least(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
KILN_INLINE ptrdiff_t kiln_most(ptrdiff_t a, ptrdiff_t b) { return a > b ? a : b; }
KILN_INLINE ptrdiff_t kiln_groups_of(ptrdiff_t count, ptrdiff_t size) { return (count + size - 1) / size; }
KILN_INLINE ptrdiff_t kiln_round_up(ptrdiff_t count, ptrdiff_t size) { return kiln_groups_of(count, size) * size; }

/* One of `parts` consecutive shares of [0, count), whose sizes differ by at most 1. */
KILN_INLINE kiln_range kiln_share(ptrdiff_t count, ptrdiff_t parts, ptrdiff_t part) {
    return (kiln_range){(int64_t)count * part / parts, (int64_t)count * (part + 1) / parts};
}

#endif
