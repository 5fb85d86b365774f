/* All that the runtime asks of an operating system. Kernels never include this.
 *
 * To port it to another system, define KILN_PORT as the name of a header that gives what is listed here.
 *
 * Time
 *   int64_t kiln_nanoseconds(bool roughly)     Since any fixed moment. A rough reading may be a few milliseconds old.
 *
 * Memory, unless it is static. Small blocks come from malloc, and large ones from these, so that they go back at once.
 *   void *kiln_map_pages(size_t bytes)         NULL if there is no such memory.
 *   void kiln_unmap_pages(void *pages, size_t bytes)
 *
 * Threads, unless KILN_SINGLE_THREADED is defined.
 *   int kiln_usable_cpus(void)
 *   bool kiln_start_thread(kiln_thread_handle *handle, void *(*run)(void *), void *argument)
 *   void kiln_join_thread(kiln_thread_handle handle)
 *   uintptr_t kiln_thread_id(void), long kiln_process_id(void)
 *   void kiln_yield(void), kiln_nap(void)      Offer the CPU to other threads; a nap also sleeps for a moment.
 *   kiln_bell_open, _close, _ring and _wait    A thread sleeps on a kiln_bell. A ring that comes first is remembered.
 *   void kiln_after_fork(void (*in_child)(void))
 *   KILN_ONE_IN_A_PROGRAM                      Marks a variable of which the linker keeps one copy.
 */
#ifndef KILN_PORT_H
#define KILN_PORT_H

#include "common.h"

#if defined(KILN_PORT)
#include KILN_PORT

#elif defined(KILN_FREESTANDING)
/* With no clock, each reading is a millisecond after the last. A long call then asks whether to stop every few polls. */
KILN_INLINE int64_t kiln_nanoseconds(bool roughly) {
    static int64_t readings;
    (void)roughly;
    return 1000000 * ++readings;
}

#elif defined(__wasi__)
#include <stdlib.h>
#include <time.h>

KILN_INLINE int64_t kiln_nanoseconds(bool roughly) {
    struct timespec now;
    (void)roughly;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* WebAssembly's memory never shrinks. */
KILN_INLINE void *kiln_map_pages(size_t bytes) { return malloc(bytes); }
KILN_INLINE void kiln_unmap_pages(void *pages, size_t bytes) { (void)bytes, free(pages); }

#elif defined(_WIN32)
#include "port_windows.h"

#else
#include "port_posix.h"
#endif

#endif
