/* port.h for Windows. */
#ifndef KILN_PORT_WINDOWS_H
#define KILN_PORT_WINDOWS_H

#if defined(__AVX__) && !defined(__clang__)
#error "GCC for Windows does not align the stack for AVX: use Clang or Zig, or build with ARCH=-march=x86-64"
#endif

#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#include <windows.h>

/* Left over from 16-bit Windows, and ordinary names to all other code. */
#undef near
#undef far
#undef min
#undef max

#include "common.h"

#define KILN_ONE_IN_A_PROGRAM __attribute__((selectany))

typedef struct {
    HANDLE thread;
    void *(*run)(void *);
    void *argument;
} kiln_thread_handle;

static inline DWORD WINAPI kiln_enter_thread(void *handle) {
    const kiln_thread_handle *self = handle;
    self->run(self->argument);
    return 0;
}

KILN_INLINE bool kiln_start_thread(kiln_thread_handle *handle, void *(*run)(void *), void *argument) {
    handle->run = run;
    handle->argument = argument;
    handle->thread = CreateThread(NULL, 0, kiln_enter_thread, handle, 0, NULL);
    return handle->thread != NULL;
}

KILN_INLINE void kiln_join_thread(kiln_thread_handle handle) {
    WaitForSingleObject(handle.thread, INFINITE);
    CloseHandle(handle.thread);
}

KILN_INLINE uintptr_t kiln_thread_id(void) { return GetCurrentThreadId(); }
KILN_INLINE long kiln_process_id(void) { return (long)GetCurrentProcessId(); }
KILN_INLINE void kiln_after_fork(void (*in_child)(void)) { (void)in_child; }
KILN_INLINE void kiln_yield(void) { SwitchToThread(); }
KILN_INLINE void kiln_nap(void) { Sleep(0); /* The shortest real sleep may last 15 ms. */ }

typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE changed;
    bool has_rung;
} kiln_bell;

KILN_INLINE void kiln_bell_open(kiln_bell *bell) { *bell = (kiln_bell){SRWLOCK_INIT, CONDITION_VARIABLE_INIT, false}; }
KILN_INLINE void kiln_bell_close(kiln_bell *bell) { (void)bell; }

KILN_INLINE void kiln_bell_ring(kiln_bell *bell) {
    AcquireSRWLockExclusive(&bell->lock);
    bell->has_rung = true;
    ReleaseSRWLockExclusive(&bell->lock);
    WakeConditionVariable(&bell->changed);
}

KILN_INLINE void kiln_bell_wait(kiln_bell *bell) {
    AcquireSRWLockExclusive(&bell->lock);
    while (!bell->has_rung)
        SleepConditionVariableSRW(&bell->changed, &bell->lock, INFINITE, 0);
    bell->has_rung = false;
    ReleaseSRWLockExclusive(&bell->lock);
}

KILN_INLINE int kiln_usable_cpus(void) {
    DWORD_PTR allowed, present;
    return GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present) ? __builtin_popcountll(allowed) : 1;
}

KILN_INLINE void *kiln_map_pages(size_t bytes) {
    return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

KILN_INLINE void kiln_unmap_pages(void *pages, size_t bytes) { (void)bytes, VirtualFree(pages, 0, MEM_RELEASE); }

KILN_INLINE int64_t kiln_nanoseconds(bool roughly) {
    LARGE_INTEGER ticks, per_second;
    (void)roughly;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return (int64_t)(1e9 * (double)ticks.QuadPart / (double)per_second.QuadPart);
}

#endif
