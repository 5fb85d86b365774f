/* Vectors of any element type, for generated loops.
 *
 * All the vectors of one loop have the same number of lanes, VLANES: as many of its widest elements as fill a register.
 * KILN_VECTORS declares their types for a block. At file scope, they are declared for elements of up to four bytes.
 *
 * A bool is a lane of 0 or -1 in a `vmask`, and a 16-bit float is its bits. `count` is how many elements are left,
 * which is at least one and may be more than a vector holds.
 *
 * The macros' own variables must not have the name of one in generated code, which their arguments may mention.
 */
#ifndef KILN_LANES_H
#define KILN_LANES_H

#include "vector.h"

#define KILN_VECTOR(name, type) typedef type name __attribute__((vector_size(sizeof(type) * VLANES), unused))

/* `widest` is the signed integer type as wide as the widest element. There are at most 32 lanes, because most
 * processors with AVX-512 cannot shuffle 64 bytes, and GCC takes seconds to do it one by one. */
#define KILN_VECTORS(widest)                                                                                           \
    enum { VLANES = sizeof(vfloat) / sizeof(widest) < 32 ? sizeof(vfloat) / sizeof(widest) : 32 };                     \
    KILN_VECTOR(vmask, widest);                                                                                        \
    KILN_VECTOR(vint8, int8_t);                                                                                        \
    KILN_VECTOR(vint16, int16_t);                                                                                      \
    KILN_VECTOR(vint32, int32_t);                                                                                      \
    KILN_VECTOR(vint64, int64_t);                                                                                      \
    KILN_VECTOR(vuint8, uint8_t);                                                                                      \
    KILN_VECTOR(vuint16, uint16_t);                                                                                    \
    KILN_VECTOR(vuint32, uint32_t);                                                                                    \
    KILN_VECTOR(vuint64, uint64_t);                                                                                    \
    KILN_VECTOR(vfloat32, float);                                                                                      \
    KILN_VECTOR(vfloat64, double)

KILN_VECTORS(int32_t);

#define KILN_EACH_LANE for (int lane = 0; lane < VLANES; lane++)
#define VELEMENT(type) __typeof__(((type){0})[0])
#define VLANES_OF(type) (int)(sizeof(type) / sizeof(VELEMENT(type)))

/* The vector whose lane number `lane` is `element`. Compilers find the instruction for this, if there is one. */
#define VBUILD(type, element)                                                                                          \
    ({                                                                                                                 \
        type built = {0};                                                                                              \
        KILN_UNROLL                                                                                                    \
        for (int lane = 0; lane < VLANES_OF(type); lane++)                                                             \
            built[lane] = (element);                                                                                   \
        built;                                                                                                         \
    })

#define VSPLAT(type, x) ((VELEMENT(type))(x) - (type){0}) /* Adding zero would lose the sign of -0. */

#define KILN_EIGHT_FROM(n) n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6, n + 7
#define KILN_32_FROM(n) KILN_EIGHT_FROM(n), KILN_EIGHT_FROM(n + 8), KILN_EIGHT_FROM(n + 16), KILN_EIGHT_FROM(n + 24)

#define VLANE_NUMBERS(type)                                                                                            \
    ({                                                                                                                 \
        static const VELEMENT(type) numbers[] = {KILN_32_FROM(0), KILN_32_FROM(32)};                                   \
        type numbered;                                                                                                 \
        memcpy(&numbered, numbers, sizeof numbered);                                                                   \
        numbered;                                                                                                      \
    })

#define VFIRST_LANES(count) ((vmask)(VLANE_NUMBERS(vmask) < VSPLAT(vmask, kiln_least(count, VLANES))))

/* `mask` has lanes as wide as those of `yes` and `no`. */
#define VSELECT(type, mask, yes, no)                                                                                   \
    ({                                                                                                                 \
        const __auto_type chosen = (mask);                                                                             \
        (type)((chosen & (__typeof__(chosen))(yes)) | (~chosen & (__typeof__(chosen))(no)));                           \
    })

/* Conversions as by a cast in C. GCC widens in one instruction only when it is asked lane by lane. */
#define VCONVERT(type, x) __builtin_convertvector(x, type)
#define VWIDEN(type, x)                                                                                                \
    ({                                                                                                                 \
        const __auto_type narrow = (x);                                                                                \
        VBUILD(type, narrow[lane]);                                                                                    \
    })

/* Lane number `lane` is lane number `from` of `a` followed by `b`. `from` is an expression in `lane` and constants. */
#ifdef __clang__
#define VSHUFFLE(a, b, from)                                                                                           \
    VBUILD(__typeof__(+a), ((from) & VLANES_OF(__typeof__(a)) ? b : a)[(from) & (VLANES_OF(__typeof__(a)) - 1)])
#else
#define VSHUFFLE(a, b, from)                                                                                           \
    ({                                                                                                                 \
        typedef __typeof__((a < a)[0]) place;                                                                          \
        typedef place places __attribute__((vector_size(sizeof a)));                                                   \
        __builtin_shuffle(a, b, VBUILD(places, from));                                                                 \
    })
#endif

#define VLOAD(type, from)                                                                                              \
    ({                                                                                                                 \
        type loaded;                                                                                                   \
        memcpy(&loaded, from, sizeof loaded);                                                                          \
        loaded;                                                                                                        \
    })

/* Whether a part of such a vector can move as a part of a vector of floats, for which targets have instructions. */
#define VMOVES_AS_FLOATS(type) (sizeof(type) == sizeof(vfloat) && sizeof(VELEMENT(type)) >= sizeof(float))
#define VFLOATS_IN(type, count) ((count) * (ptrdiff_t)(sizeof(VELEMENT(type)) / sizeof(float)))

/* Elements that lie side by side. Lanes past `count` are zero. */
#define VGET(type, from, count)                                                                                        \
    ({                                                                                                                 \
        type got = {0};                                                                                                \
        if (__builtin_expect((count) >= VLANES, true))                                                                 \
            memcpy(&got, from, sizeof got);                                                                            \
        else if (VMOVES_AS_FLOATS(type))                                                                               \
            memcpy(&got, &(vfloat[]){vload_first((const void *)(from), VFLOATS_IN(type, count), 0)},                   \
                   kiln_least(sizeof got, sizeof(vfloat)));                                                            \
        else if (__builtin_constant_p(count) && sizeof got <= sizeof(uint64_t))                                        \
            memcpy(&got, &(uint64_t){kiln_load_bytes(from, (count) * sizeof *(from))},                                 \
                   kiln_least(sizeof got, sizeof(uint64_t)));                                                          \
        else if (__builtin_constant_p(count))                                                                          \
            got = VBUILD(type, lane < (count) ? (from)[lane] : 0);                                                     \
        else                                                                                                           \
            memcpy(&got, from, (count) * sizeof *(from));                                                              \
        got;                                                                                                           \
    })

#define VPUT(to, count, x)                                                                                             \
    do {                                                                                                               \
        const __auto_type put = (x);                                                                                   \
        if (__builtin_expect((count) >= VLANES, true))                                                                 \
            memcpy(to, &put, sizeof put);                                                                              \
        else if (VMOVES_AS_FLOATS(__typeof__(put)))                                                                    \
            vstore_first((void *)(to), kiln_as_floats(&put, sizeof put), VFLOATS_IN(__typeof__(put), count));          \
        else                                                                                                           \
            memcpy(to, &(__typeof__(put)[]){put}, (count) * sizeof *(to));                                             \
    } while (0)

/* Fewer than eight, put together in a register. */
KILN_INLINE uint64_t kiln_load_bytes(const void *from, size_t count) {
    uint64_t word = 0;
    _Pragma("GCC unroll 8") for (size_t i = 0; i < count; i++) word |= (uint64_t)((const uint8_t *)from)[i] << 8 * i;
    return word;
}

KILN_INLINE vfloat kiln_as_floats(const void *vector, size_t bytes) {
    vfloat floats = {0};
    memcpy(&floats, vector, kiln_least(bytes, sizeof floats));
    return floats;
}

/* The lane to read for `lane`, so that lanes past `count` repeat the last element. */
#define VLANE_WITHIN(count) (lane < (count) ? lane : (count) - 1)

/* Elements that are `stride` apart, with a load for each. */
#define VGET_STRIDED(type, from, stride, count)                                                                        \
    ({                                                                                                                 \
        type spaced;                                                                                                   \
        if ((stride) == 1) {                                                                                           \
            spaced = VGET(type, from, count);                                                                          \
        } else if ((stride) == 0) {                                                                                    \
            spaced = VSPLAT(type, *(from));                                                                            \
        } else {                                                                                                       \
            spaced = VBUILD(type, (from)[VLANE_WITHIN(count) * (stride)]);                                             \
        }                                                                                                              \
        spaced;                                                                                                        \
    })

#define VGET_REVERSED(type, from, count)                                                                               \
    ({                                                                                                                 \
        type backwards;                                                                                                \
        if ((count) >= VLANES) {                                                                                       \
            backwards = VLOAD(type, (from) - (VLANES - 1));                                                            \
            backwards = VSHUFFLE(backwards, backwards, VLANES - 1 - lane);                                             \
        } else {                                                                                                       \
            backwards = VGET_STRIDED(type, from, -1, count);                                                           \
        }                                                                                                              \
        backwards;                                                                                                     \
    })

/* For a small constant stride. Each shuffle takes in the wanted elements of one more vector, and the last vector ends
 * at the last of them. */
#define VGET_INTERLEAVED(type, from, stride, count)                                                                    \
    ({                                                                                                                 \
        type taken;                                                                                                    \
        if ((count) >= VLANES && VLANES >= stride) {                                                                   \
            taken = VLOAD(type, from);                                                                                 \
            _Pragma("GCC unroll 3") for (int part = 1; part < stride; part++) {                                        \
                const int skipped = part * VLANES - (part + 1 == stride ? stride - 1 : 0);                             \
                const type next = VLOAD(type, (from) + skipped);                                                       \
                taken = VSHUFFLE(taken, next,                                                                          \
                                 lane * stride >= part * VLANES ? lane * stride - skipped + VLANES                     \
                                 : part == 1                    ? lane * stride                                        \
                                                                : lane);                                               \
            }                                                                                                          \
        } else {                                                                                                       \
            taken = VGET_STRIDED(type, from, stride, count);                                                           \
        }                                                                                                              \
        taken;                                                                                                         \
    })

#define VPUT_STRIDED(to, stride, count, x)                                                                             \
    do {                                                                                                               \
        const __auto_type spread = (x);                                                                                \
        if ((stride) == 1) {                                                                                           \
            VPUT(to, count, spread);                                                                                   \
        } else {                                                                                                       \
            KILN_UNROLL                                                                                                \
            KILN_EACH_LANE if (lane < (count))(to)[lane * (stride)] = spread[lane];                                    \
        }                                                                                                              \
    } while (0)

/* The lanes of `a` and `b` in turn, as the parts of complex numbers lie. */
#define VPUT_PAIRS(to, count, a, b)                                                                                    \
    do {                                                                                                               \
        const __auto_type even = (a);                                                                                  \
        const __auto_type odd = (b);                                                                                   \
        VPUT(to, 2 * (count), VSHUFFLE(even, odd, lane / 2 + lane % 2 * VLANES));                                      \
        if (2 * (count) > VLANES)                                                                                      \
            VPUT((to) + VLANES, 2 * (count) - VLANES, VSHUFFLE(even, odd, lane / 2 + lane % 2 * VLANES + VLANES / 2)); \
    } while (0)

/* A loop with 8-byte elements has half a register of 4-byte ones. These pass them to and from a function on whole ones.
 */
#define VDOUBLED(type, x)                                                                                              \
    ({                                                                                                                 \
        const __auto_type half = (x);                                                                                  \
        VBUILD(type, half[lane % (KILN_LANES / 2)]);                                                                   \
    })

#define VLOW_HALF(type, x)                                                                                             \
    ({                                                                                                                 \
        const __auto_type whole = (x);                                                                                 \
        VBUILD(type, whole[lane]);                                                                                     \
    })

KILN_INLINE bool vany(vint mask) {
#if KILN_AVX512
    return __builtin_ia32_cvtd2mask512(mask);
#elif KILN_AVX
    return __builtin_ia32_movmskps256((vfloat)mask);
#elif KILN_NEON
    return vmaxvq_u32((vbits)mask);
#else
    int32_t any = 0;
    KILN_EACH_LANE any |= mask[lane];
    return any;
#endif
}

#endif
