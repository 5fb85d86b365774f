/* Loops that do nothing but arithmetic, or nothing but read memory, to find how fast this processor is at each. */
#include "threads.h"
#include "vector.h"

enum { CHAINS = 12 }; /* Enough independent sums to keep every arithmetic unit busy. */

static volatile float kept;

int kiln_default_threads(void) {
    static kiln_pool pool;
    const int threads = kiln_pool_open(&pool, 0);
    kiln_pool_close(&pool);
    return threads;
}

/* Each gives how many operations it did, or how many bytes it read. */
double kiln_multiply_and_add(int64_t rounds) {
    vfloat sums[CHAINS];
    const vfloat factor = vsplat(kept), term = vsplat(kept + 1);
    KILN_UNROLL
    for (int i = 0; i < CHAINS; i++)
        sums[i] = vsplat((float)i);
    for (int64_t round = 0; round < rounds; round++) {
        KILN_UNROLL
        for (int i = 0; i < CHAINS; i++)
            sums[i] = vfma(sums[i], factor, term);
    }
    KILN_UNROLL
    for (int i = 1; i < CHAINS; i++)
        sums[0] += sums[i];
    kept = 0 * vsum_lanes(sums[0]);
    return 2.0 * KILN_LANES * CHAINS * (double)rounds;
}

double kiln_read_memory(int64_t rounds, const float *memory, int64_t bytes) {
    vint seen[4] = {{0}};
    const int64_t steps = bytes / (int64_t)sizeof seen;
    for (int64_t round = 0; round < rounds; round++)
        for (int64_t step = 0; step < steps; step++) {
            KILN_UNROLL
            for (int i = 0; i < 4; i++)
                seen[i] ^= (vint)vload(memory + (4 * step + i) * KILN_LANES);
        }
    kept = 0 * (float)(seen[0] ^ seen[1] ^ seen[2] ^ seen[3])[0];
    return (double)rounds * (double)steps * sizeof seen;
}
