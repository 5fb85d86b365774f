/* Whether this processor, and its operating system, can run code of each level that export/levels.py names. */
#ifndef KILN_LEVELS_H
#define KILN_LEVELS_H

#include "common.h"

#if defined(__x86_64__)
#include <cpuid.h>

typedef struct {
    unsigned eax, ebx, ecx, edx;
} kiln_cpuid;

/* All zeros for a leaf that the processor does not have. */
static inline kiln_cpuid kiln_ask_cpu(unsigned leaf, unsigned subleaf) {
    kiln_cpuid answer = {0};
    __get_cpuid_count(leaf, subleaf, &answer.eax, &answer.ebx, &answer.ecx, &answer.edx);
    return answer;
}

static inline bool kiln_has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* Wide registers are of use only if the system saves them when it switches threads. */
static inline bool kiln_system_saves(unsigned registers) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return kiln_has_all(low, registers);
}

static inline bool kiln_runs_x86_64_v2(void) {
    return kiln_has_all(kiln_ask_cpu(1, 0).ecx,
                        bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B);
}

static inline bool kiln_runs_x86_64_v3(void) {
    enum { XMM_AND_YMM = 0x6, LZCNT = 1 << 5 };
    return kiln_runs_x86_64_v2() &&
           kiln_has_all(kiln_ask_cpu(1, 0).ecx, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE | bit_OSXSAVE) &&
           kiln_has_all(kiln_ask_cpu(7, 0).ebx, bit_AVX2 | bit_BMI | bit_BMI2) &&
           kiln_has_all(kiln_ask_cpu(0x80000001, 0).ecx, LZCNT) && kiln_system_saves(XMM_AND_YMM);
}

static inline bool kiln_runs_x86_64_v4(void) {
    enum { MASKS_AND_ZMM = 0xe0 };
    return kiln_runs_x86_64_v3() &&
           kiln_has_all(kiln_ask_cpu(7, 0).ebx,
                        bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL) &&
           kiln_system_saves(MASKS_AND_ZMM);
}

static inline bool kiln_runs_x86_64_v4_vnni(void) {
    return kiln_runs_x86_64_v4() && kiln_has_all(kiln_ask_cpu(7, 0).ecx, bit_AVX512VNNI);
}

#elif defined(__aarch64__) && defined(__linux__) && !defined(KILN_FREESTANDING)
#include <sys/auxv.h>

static inline bool kiln_runs_armv8_dotprod(void) {
    enum { DOT_PRODUCT = 1 << 20 };
    return getauxval(AT_HWCAP) & DOT_PRODUCT;
}

#elif defined(__aarch64__)
/* Only Linux is asked. Elsewhere, what the whole system is compiled for is taken as all there is. */
static inline bool kiln_runs_armv8_dotprod(void) { return false; }
#endif

#endif
