// The most float32 arithmetic that OMP_NUM_THREADS cores do together, which no kernel can pass.
//     cc -O2 -march=native -fopenmp benchmarks/peak.c -o peak && OMP_NUM_THREADS=1 ./peak
#include <omp.h>
#include <stdio.h>

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
// Enough independent sums to hide the latency of a multiply-add, and few enough to stay in registers.
enum { SUMS = 12, STEPS = 20000000, TURNS = 20 };

typedef float vector __attribute__((vector_size(LANES * sizeof(float))));

// Volatile, so that the compiler can neither fold the loop nor drop it.
static volatile float factor = 0.5f;
static _Thread_local volatile vector result;

static void multiply_and_add(void) {
  vector step = (vector){0} + factor, sums[SUMS];
  for (int i = 0; i < SUMS; i++) sums[i] = step * (float)i;
  for (int n = 0; n < STEPS; n++)
#pragma GCC unroll SUMS
    for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * step + step;
  for (int i = 0; i < SUMS; i++) result = sums[i];
}

int main(void) {
  double best = 0;
  for (int turn = 0; turn < TURNS; turn++) {
    double start = omp_get_wtime();
#pragma omp parallel
    multiply_and_add();
    double rate = 2.0 * LANES * SUMS * STEPS * omp_get_max_threads() / (omp_get_wtime() - start);
    if (rate > best) best = rate;
  }
  printf("%.0f GFLOP/s on %d threads\n", best / 1e9, omp_get_max_threads());
}
