#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* For sched_getaffinity. With KILN_PRIVATE, define it before including anything. */
#endif

#include "threads.h"

#include "port.h"

#ifndef KILN_SINGLE_THREADED
#include "workers.h"
#else
#define kiln_usable_cpus() 1
#define kiln_thread_id() 0
#define kiln_process_id() 0
#define count_pools(workers, change) (void)(workers)
#define count_callers(workers, change) (void)(workers)
#define run_with_helpers(thread, task, job, count) false
KILN_API kiln_workers *kiln_own_workers(void) { return NULL; }
KILN_API void kiln_pool_share(kiln_pool *pool, kiln_workers *workers) { (void)pool, (void)workers; }
KILN_API void kiln_lock(kiln_flag *lock) { (void)lock; }
#endif

KILN_API int kiln_pool_open(kiln_pool *pool, int threads) {
    const int cpus = threads == 1 ? 1 : (int)kiln_least(kiln_most(threads, kiln_usable_cpus()), KILN_MAX_THREADS);
    *pool = (kiln_pool){.threads = threads > 0 && threads < cpus ? threads : cpus, .cpus = cpus};
    count_pools(pool->workers = kiln_own_workers(), 1);
    return pool->threads;
}

KILN_API void kiln_pool_close(kiln_pool *pool) { count_pools(pool->workers, -1); }

KILN_API void kiln_pool_begin_call(kiln_pool *pool) {
    count_callers(pool->workers, 1);
    if (!pool->cancellation) return;
    if (pool->cancellation->is_set) pool->cancellation->is_set = false;
    pool->cancellation->caller = kiln_thread_id();
    pool->cancellation->next_question = 0;
}

KILN_API void kiln_pool_end_call(kiln_pool *pool) { count_callers(pool->workers, -1); }

/* An answer may be slow, as when it waits for Python's lock. Questions then come less often, and cost at most 2%. */
static void ask_if_due(kiln_cancellation *cancellation) {
    const int64_t shortest_gap = 20000000, longest_gap = 250000000, now = kiln_nanoseconds(true);
    if (!cancellation->next_question) cancellation->next_question = now + shortest_gap;
    if (now < cancellation->next_question) return;
    const long process = kiln_process_id();
    const int64_t asked = kiln_nanoseconds(false);
    /* If the answer forks, the child must not finish the call, since some of the work has stayed behind. */
    if (cancellation->should_stop(cancellation->user) || kiln_process_id() != process) cancellation->is_set = true;
    const int64_t answered = kiln_nanoseconds(false), gap = 50 * (answered - asked);
    cancellation->next_question = answered + (gap < shortest_gap ? shortest_gap : gap > longest_gap ? longest_gap : gap);
}

KILN_API bool kiln_is_cancelled(const kiln_pool *pool) {
    kiln_cancellation *cancellation = pool->cancellation;
    if (!cancellation) return false;
    if (cancellation->is_set) return true;
    if (cancellation->should_stop && cancellation->caller == kiln_thread_id()) ask_if_due(cancellation);
    return cancellation->is_set;
}

KILN_API kiln_thread kiln_pool_enter(kiln_pool *pool, float *scratch, ptrdiff_t floats_each) {
    pool->scratch_floats = floats_each;
    return (kiln_thread){pool->threads > 1 ? pool : NULL, scratch};
}

KILN_API void kiln_run(const kiln_thread *thread, kiln_task *task, const void *job, ptrdiff_t count) {
    if (thread->pool && count > 1 && run_with_helpers(thread, task, job, count)) return;
    for (ptrdiff_t index = 0; index < count; index++)
        task(&(kiln_thread){NULL, thread->scratch}, job, index);
}

typedef struct {
    kiln_range_task *task;
    const void *job;
    ptrdiff_t count, parts;
} split_job;

static void do_range(const kiln_thread *thread, const void *job, ptrdiff_t part) {
    const split_job *split = job;
    const kiln_range range = kiln_share(split->count, split->parts, part);
    split->task(thread, split->job, range.begin, range.end);
}

KILN_API void kiln_split(const kiln_thread *thread, kiln_range_task *task, const void *job, ptrdiff_t count,
                         double cycles_each) {
    const double cycles = (double)count * cycles_each;
    const int threads = kiln_threads_for(thread, cycles);
    /* Long work is cut finer, so that a slow thread holds up less of it. */
    const ptrdiff_t parts = kiln_least(count, threads > 1 && cycles > 2e5 * threads ? 4 * threads : threads);
    kiln_run(thread, do_range, &(split_job){task, job, count, parts}, parts);
}
