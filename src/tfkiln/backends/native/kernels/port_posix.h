/* port.h for Linux, Android, macOS and other POSIX systems. */
#ifndef KILN_PORT_POSIX_H
#define KILN_PORT_POSIX_H

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "common.h"

#define KILN_ONE_IN_A_PROGRAM __attribute__((weak, visibility("hidden")))

typedef pthread_t kiln_thread_handle;

/* Signals are left to the program's own threads. */
KILN_INLINE bool kiln_start_thread(kiln_thread_handle *handle, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const bool started = pthread_create(handle, NULL, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

KILN_INLINE void kiln_join_thread(kiln_thread_handle handle) { pthread_join(handle, NULL); }
KILN_INLINE uintptr_t kiln_thread_id(void) { return (uintptr_t)pthread_self(); }
KILN_INLINE long kiln_process_id(void) { return getpid(); }
KILN_INLINE void kiln_after_fork(void (*in_child)(void)) { pthread_atfork(NULL, NULL, in_child); }
KILN_INLINE void kiln_yield(void) { sched_yield(); }
KILN_INLINE void kiln_nap(void) { nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL); }

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool has_rung;
} kiln_bell;

KILN_INLINE void kiln_bell_open(kiln_bell *bell) {
    pthread_mutex_init(&bell->lock, NULL);
    pthread_cond_init(&bell->changed, NULL);
    bell->has_rung = false;
}

KILN_INLINE void kiln_bell_close(kiln_bell *bell) {
    pthread_cond_destroy(&bell->changed);
    pthread_mutex_destroy(&bell->lock);
}

KILN_INLINE void kiln_bell_ring(kiln_bell *bell) {
    pthread_mutex_lock(&bell->lock);
    bell->has_rung = true;
    pthread_mutex_unlock(&bell->lock);
    pthread_cond_signal(&bell->changed);
}

KILN_INLINE void kiln_bell_wait(kiln_bell *bell) {
    pthread_mutex_lock(&bell->lock);
    while (!bell->has_rung)
        pthread_cond_wait(&bell->changed, &bell->lock);
    bell->has_rung = false;
    pthread_mutex_unlock(&bell->lock);
}

#ifdef __linux__
#include "cgroups.h"

/* As many as the affinity mask allows, and as the control groups' quotas pay for. */
KILN_INLINE int kiln_usable_cpus(void) {
    cpu_set_t allowed;
    const long cpus =
        sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    return kiln_cpus_within_quota("/proc/self/cgroup", "/sys/fs/cgroup", (int)cpus);
}
#else
KILN_INLINE int kiln_usable_cpus(void) { return (int)sysconf(_SC_NPROCESSORS_ONLN); }
#endif

KILN_INLINE void *kiln_map_pages(size_t bytes) {
    const size_t huge_page = 2 << 20, page = (size_t)sysconf(_SC_PAGESIZE), length = (bytes + page - 1) / page * page;
    char *mapped = mmap(NULL, length + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return NULL;
    const size_t skipped = -(uintptr_t)mapped % huge_page;
    if (skipped) munmap(mapped, skipped);
    munmap(mapped + skipped + length, huge_page - skipped);
#ifdef MADV_HUGEPAGE
    madvise(mapped + skipped, length, MADV_HUGEPAGE);
#endif
    return mapped + skipped;
}

KILN_INLINE void kiln_unmap_pages(void *pages, size_t bytes) { munmap(pages, bytes); }

KILN_INLINE int64_t kiln_nanoseconds(bool roughly) {
    struct timespec now;
#ifdef CLOCK_MONOTONIC_COARSE
    clock_gettime(roughly ? CLOCK_MONOTONIC_COARSE : CLOCK_MONOTONIC, &now);
#else
    (void)roughly;
    clock_gettime(CLOCK_MONOTONIC, &now);
#endif
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

#endif
