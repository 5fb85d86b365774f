/* Threads, and the means to stop a call.
 *
 * A process has one set of workers, which all models and all calls share. A model's pool hires some of them for each
 * job, as far as they and the CPUs are free, so a job may get fewer threads than it asks for. The caller of kiln_run
 * works too, and never waits for a worker that has not begun.
 */
#ifndef KILN_THREADS_H
#define KILN_THREADS_H

#include <stdatomic.h>

#include "common.h"

#if defined(KILN_FREESTANDING) || defined(__wasi__)
#define KILN_SINGLE_THREADED
#endif

#ifdef KILN_SINGLE_THREADED
enum { KILN_MAX_THREADS = 1 };
typedef bool kiln_flag; /* The smallest processors have no atomic instructions. */
#else
enum { KILN_MAX_THREADS = 64 };
typedef atomic_bool kiln_flag;
#endif

typedef struct kiln_workers kiln_workers;

/* A flag that asks a call to stop. Code on any of the call's threads sees it at its next poll. */
typedef struct {
    kiln_flag is_set;
    bool (*should_stop)(void *user); /* Asked now and then during a long call, on the calling thread. Or NULL. */
    void *user;
    uintptr_t caller;
    int64_t next_question; /* When to ask, or 0 before the call's first poll. */
} kiln_cancellation;

/* One model's use of the workers. One thread at a time may use a pool. */
typedef struct {
    int threads; /* That work is divided for, counting the caller. So results do not depend on how many are free. */
    int cpus;    /* Workers are hired only while fewer threads than this are busy in the process. */
    ptrdiff_t scratch_floats;
    kiln_workers *workers;
    kiln_cancellation *cancellation; /* Or NULL. */
} kiln_pool;

/* What a kernel may use. A task gets one without a pool, so kernels called from tasks run where they are called. */
typedef struct {
    kiln_pool *pool; /* NULL to stay on this thread. */
    float *scratch;  /* This thread's own, aligned to a cache line. It holds nothing between kernels. */
} kiln_thread;

typedef void kiln_task(const kiln_thread *thread, const void *job, ptrdiff_t index);
typedef void kiln_range_task(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end);

/* Those of this program or shared library. They start when there is first work for them, and end with the last pool. */
KILN_API kiln_workers *kiln_own_workers(void);

/* Prepares a pool of `threads` threads, counting the caller, or if that is 0, one for each CPU that the process may
 * use. Returns how many it settled on. */
KILN_API int kiln_pool_open(kiln_pool *pool, int threads);
KILN_API void kiln_pool_close(kiln_pool *pool);

/* Has the pool hire another library's workers from now on, unless they are of another version. */
KILN_API void kiln_pool_share(kiln_pool *pool, kiln_workers *workers);

/* These go around each call. In between, the caller counts as a busy thread. */
KILN_API void kiln_pool_begin_call(kiln_pool *pool);
KILN_API void kiln_pool_end_call(kiln_pool *pool);

/* Says whether the call should stop, and asks `should_stop` if that is due. It takes a few nanoseconds. */
KILN_API bool kiln_is_cancelled(const kiln_pool *pool);

/* For what is held briefly and seldom. Zero is unlocked. */
KILN_API void kiln_lock(kiln_flag *lock);
KILN_INLINE void kiln_unlock(kiln_flag *lock) { *lock = false; }

/* The caller's handle. `scratch` has `floats_each` floats, a multiple of 16, for each of the pool's threads. */
KILN_API kiln_thread kiln_pool_enter(kiln_pool *pool, float *scratch, ptrdiff_t floats_each);

/* Runs tasks 0 to count - 1. Each thread starts on its own consecutive share, which keeps data in the same core's cache
 * from one call to the next, and then takes what the others have not begun. */
KILN_API void kiln_run(const kiln_thread *thread, kiln_task *task, const void *job, ptrdiff_t count);

/* Covers [0, count) with ranges, on as many threads as pay for items that take about `cycles_each`. */
KILN_API void kiln_split(const kiln_thread *thread, kiln_range_task *task, const void *job, ptrdiff_t count,
                         double cycles_each);

/* How many threads pay for work that takes one thread about `cycles`. */
KILN_INLINE int kiln_threads_for(const kiln_thread *thread, double cycles) {
    const double least_share = 3000; /* Handing work over and collecting its results costs about half of this. */
    if (KILN_MAX_THREADS == 1 || !thread->pool || cycles < 2 * least_share) return 1;
    return cycles < thread->pool->threads * least_share ? (int)(cycles / least_share) : thread->pool->threads;
}

#endif
