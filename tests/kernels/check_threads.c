/* Every task runs exactly once, whatever has become of the workers. */
#define _GNU_SOURCE
#include <assert.h>
#include <sched.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "port.h"
#include "threads.h"

enum { MOST_TASKS = 40, SCRATCH_FLOATS = 16 };

static void count_visit(const kiln_thread *thread, const void *job, ptrdiff_t index) {
    assert(thread->pool == NULL);
    thread->scratch[0] = (float)index; /* A race, if two threads share it. */
    ((int *)job)[index]++;
}

static void count_visits(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end) {
    for (ptrdiff_t index = begin; index < end; index++)
        count_visit(thread, job, index);
}

static void check_coverage(const kiln_thread *thread, int rounds) {
    for (int round = 0; round < rounds; round++) {
        int visits[MOST_TASKS] = {0}, count = round % MOST_TASKS;
        kiln_run(thread, count_visit, visits, count);
        kiln_split(thread, count_visits, visits, count, round % 3 * 1e5);
        for (int index = 0; index < MOST_TASKS; index++)
            assert(visits[index] == 2 * (index < count));
    }
}

/* Two of these finish only if they run at the same time. */
static void meet(const kiln_thread *thread, const void *job, ptrdiff_t index) {
    (void)thread, (void)index;
    atomic_int *arrived = (atomic_int *)job;
    atomic_fetch_add(arrived, 1);
    while (atomic_load(arrived) < 2)
        sched_yield();
}

static void check_workers_come(const kiln_thread *thread) { kiln_run(thread, meet, &(atomic_int){0}, 2); }

static void let_workers_sleep(void) { nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL); }

static void *call_with_own_pool(void *unused) {
    kiln_pool pool;
    float scratch[3 * SCRATCH_FLOATS];
    for (int round = 0; round < 20; round++) {
        kiln_pool_open(&pool, 3);
        const kiln_thread thread = kiln_pool_enter(&pool, scratch, SCRATCH_FLOATS);
        check_coverage(&thread, 200);
        kiln_pool_close(&pool);
    }
    return unused;
}

/* Pools come and go, and compete for the same workers. */
static void check_overlap(void) {
    pthread_t callers[4];
    for (int i = 0; i < 4; i++)
        assert(pthread_create(&callers[i], NULL, call_with_own_pool, NULL) == 0);
    for (int i = 0; i < 4; i++)
        pthread_join(callers[i], NULL);
}

static void check_fork(const kiln_thread *thread, bool child_works) {
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        if (child_works) {
            check_coverage(thread, MOST_TASKS);
            check_workers_come(thread);
        }
        kiln_pool_close(thread->pool);
        _exit(0);
    }
    int status;
    waitpid(child, &status, 0);
    assert(status == 0);
}

static void check_affinity(void) {
#ifdef CPU_COUNT
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    kiln_pool pool;
    const int threads = kiln_pool_open(&pool, 0);
    assert(threads == 1);
    kiln_pool_close(&pool);
#endif
}

int main(void) {
    alarm(60);
    for (int threads = 2; threads <= 5; threads += 3) {
        kiln_pool pool;
        float scratch[5 * SCRATCH_FLOATS];
        kiln_pool_open(&pool, threads);
        const kiln_thread thread = kiln_pool_enter(&pool, scratch, SCRATCH_FLOATS);
        check_coverage(&thread, 2000);
        check_fork(&thread, true);
        let_workers_sleep();
        check_fork(&thread, true);
        check_fork(&thread, false);
        check_workers_come(&thread);
        kiln_pool_close(&pool);
    }
    check_overlap();
    check_affinity();
}
