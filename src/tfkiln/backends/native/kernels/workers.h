/* The worker threads of a process, and how a job is handed to them. Only threads.c includes this. */
#ifndef KILN_WORKERS_H
#define KILN_WORKERS_H

#include "port.h"
#include "threads.h"

/* A set of threads has bit i for worker i. There is no worker 0: that bit stands for the caller. */
typedef uint64_t thread_set;

/* Only its hirer moves a mailbox out of IDLE, and only the worker out of WORKING. Both may race to leave POSTED. */
enum { MAILBOX_IDLE, MAILBOX_POSTED, MAILBOX_WORKING, MAILBOX_CLOSED };

/* All that a job needs is in the first cache line, so posting it moves one line. */
typedef struct mailbox {
    _Alignas(2 * KILN_CACHE_LINE) atomic_int state;
    atomic_bool asleep;
    uint8_t place;         /* Among the job's threads. */
    atomic_ptrdiff_t next; /* The first task of this thread's share that nobody has begun. */
    ptrdiff_t count;       /* Of tasks in the whole job. */
    kiln_task *task;
    const void *job;
    float *scratch;
    thread_set team;
    struct mailbox *caller;
    _Alignas(KILN_CACHE_LINE) kiln_workers *workers;
    kiln_thread_handle handle;
    kiln_bell bell;
} mailbox;

struct kiln_workers {
    int version;
    void *(*serve)(void *mailbox); /* Workers run their owner's code, so any other library may be unloaded. */
    atomic_bool lock;              /* Of `serve` and `pools`. */
    int pools;
    atomic_int callers;
    _Atomic(thread_set) hired, started;
    mailbox mailboxes[KILN_MAX_THREADS];
};

/* Libraries from different releases share workers if this number agrees. Raise it, in the name too, when the structs
 * above or their use change. The linker merges the copies of all the models in one program. */
enum { WORKERS_VERSION = 1 };
KILN_ONE_IN_A_PROGRAM kiln_workers kiln_workers_1 = {0};

/* A waiting thread spins for some tens of microseconds, then offers its CPU between looks, for about a millisecond. */
enum { LOOKS_BEFORE_YIELDING = 1500, LOOKS_BEFORE_SLEEPING = 3500 };

static void wait_a_moment(long looks) {
    if (looks >= LOOKS_BEFORE_YIELDING) {
        looks < LOOKS_BEFORE_SLEEPING ? kiln_yield() : kiln_nap();
        return;
    }
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

KILN_API void kiln_lock(kiln_flag *lock) {
    for (long looks = 0; atomic_exchange_explicit(lock, true, memory_order_acquire); looks++)
        wait_a_moment(looks);
}

static int size_of_set(thread_set set) { return __builtin_popcountll(set); }
static int first_in_set(thread_set set) { return __builtin_ctzll(set); }
static thread_set without_first(thread_set set) { return set & (set - 1); }

static bool move_mailbox(mailbox *box, int from, int to) {
    return atomic_compare_exchange_strong(&box->state, &from, to);
}

/* What every thread of a job does: its own share of the tasks, and then what is left of the others' in turn. */
static void do_tasks(mailbox *self) {
    const kiln_thread thread = {NULL, self->scratch};
    mailbox *const boxes = self->workers->mailboxes;
    const int threads = size_of_set(self->team);
    /* With one task each there is nothing to balance: only the caller looks at other shares, to cover for absentees. */
    const int shares = self->place && self->count == threads ? 1 : threads;
    for (int i = 0, number = self->place ? (int)(self - boxes) : 0; i < shares; i++) {
        const ptrdiff_t end = kiln_share(self->count, threads, (self->place + i) % threads).end;
        atomic_ptrdiff_t *next = number ? &boxes[number].next : &self->caller->next;
        while (atomic_load_explicit(next, memory_order_relaxed) < end) {
            const ptrdiff_t index = atomic_fetch_add_explicit(next, 1, memory_order_relaxed);
            if (index < end) self->task(&thread, self->job, index);
        }
        const thread_set later = self->team >> number >> 1;
        number = later ? number + 1 + first_in_set(later) : 0;
    }
}

/* The worker sets `asleep` and then reads `state`, and this does the reverse, so one side always sees the other. */
static void post(mailbox *box, int state) {
    atomic_store(&box->state, state);
    if (atomic_load(&box->asleep) && atomic_exchange(&box->asleep, false)) kiln_bell_ring(&box->bell);
}

static void *serve_mailbox(void *box) {
    mailbox *self = box;
    for (long looks = 0;; looks++) {
        const int state = atomic_load_explicit(&self->state, memory_order_acquire);
        if (state == MAILBOX_CLOSED) return NULL;
        if (state == MAILBOX_POSTED && move_mailbox(self, MAILBOX_POSTED, MAILBOX_WORKING)) {
            do_tasks(self);
            atomic_store_explicit(&self->state, MAILBOX_IDLE, memory_order_release);
            looks = 0;
        } else if (looks < LOOKS_BEFORE_SLEEPING) {
            wait_a_moment(looks);
        } else {
            atomic_store(&self->asleep, true);
            if (atomic_load(&self->state) == MAILBOX_IDLE) kiln_bell_wait(&self->bell);
            atomic_store(&self->asleep, false);
            looks = 0;
        }
    }
}

/* The life of the workers. */

static bool start_worker(kiln_workers *workers, int number) {
    mailbox *box = &workers->mailboxes[number];
    box->workers = workers;
    atomic_store(&box->state, MAILBOX_IDLE);
    atomic_store(&box->asleep, false);
    kiln_bell_open(&box->bell);
    if (!kiln_start_thread(&box->handle, workers->serve, box)) return false;
    atomic_fetch_or(&workers->started, (thread_set)1 << number);
    return true;
}

static void stop_workers(kiln_workers *workers) {
    for (thread_set rest = atomic_exchange(&workers->started, 0); rest; rest = without_first(rest)) {
        mailbox *box = &workers->mailboxes[first_in_set(rest)];
        post(box, MAILBOX_CLOSED);
        kiln_join_thread(box->handle);
        kiln_bell_close(&box->bell);
    }
    atomic_store(&workers->hired, 0);
}

/* A forked child has no thread but the one that forked. */
static void forget_workers(void) {
    kiln_workers *workers = &kiln_workers_1;
    for (thread_set rest = atomic_exchange(&workers->started, 0); rest; rest = without_first(rest))
        atomic_store(&workers->mailboxes[first_in_set(rest)].state, MAILBOX_IDLE);
    atomic_store(&workers->hired, 0);
    atomic_store(&workers->callers, 0);
    kiln_unlock(&workers->lock);
}

KILN_API kiln_workers *kiln_own_workers(void) {
    kiln_workers *workers = &kiln_workers_1;
    kiln_lock(&workers->lock);
    if (!workers->serve) {
        kiln_after_fork(forget_workers);
        workers->version = WORKERS_VERSION;
        workers->serve = serve_mailbox;
    }
    kiln_unlock(&workers->lock);
    return workers;
}

static void count_pools(kiln_workers *workers, int change) {
    kiln_lock(&workers->lock);
    if ((workers->pools += change) == 0) stop_workers(workers);
    kiln_unlock(&workers->lock);
}

KILN_API void kiln_pool_share(kiln_pool *pool, kiln_workers *workers) {
    if (workers->version != WORKERS_VERSION) return;
    count_pools(workers, 1);
    count_pools(pool->workers, -1);
    pool->workers = workers;
}

static void count_callers(kiln_workers *workers, int change) {
    atomic_fetch_add_explicit(&workers->callers, change, memory_order_relaxed);
}

/* Jobs. */

/* The lowest numbers go first, so a lone caller gets the same workers each time, with their caches. */
static thread_set hire_workers(const kiln_pool *pool, int wanted) {
    kiln_workers *workers = pool->workers;
    const int callers = (int)kiln_most(1, atomic_load_explicit(&workers->callers, memory_order_relaxed));
    thread_set hired = atomic_load_explicit(&workers->hired, memory_order_relaxed), chosen;
    do {
        thread_set free = ~hired & ~(thread_set)1;
        chosen = 0;
        for (ptrdiff_t left = kiln_least(wanted, pool->cpus - callers - size_of_set(hired)); left > 0; left--) {
            chosen |= free ^ without_first(free);
            free = without_first(free);
        }
    } while (chosen && !atomic_compare_exchange_weak(&workers->hired, &hired, hired | chosen));
    /* A worker that the system refuses to start stays hired, so that nobody tries again. */
    for (thread_set rest = chosen & ~atomic_load(&workers->started); rest; rest = without_first(rest))
        if (!start_worker(workers, first_in_set(rest))) chosen ^= rest ^ without_first(rest);
    return chosen;
}

/* Takes the job back from workers that have not begun, and waits for the rest. */
static void collect_job(const kiln_pool *pool, thread_set helpers) {
    for (thread_set rest = helpers; rest; rest = without_first(rest)) {
        mailbox *box = &pool->workers->mailboxes[first_in_set(rest)];
        int state;
        for (long looks = 0; (state = atomic_load(&box->state)) != MAILBOX_IDLE; looks++) {
            if (state == MAILBOX_POSTED && move_mailbox(box, MAILBOX_POSTED, MAILBOX_IDLE)) break;
            if (looks >= LOOKS_BEFORE_SLEEPING) kiln_is_cancelled(pool); /* The worker may be in an endless loop. */
            wait_a_moment(looks);
        }
    }
    atomic_fetch_and(&pool->workers->hired, ~helpers);
}

/* Does nothing, and says so, if no worker is free. */
static bool run_with_helpers(const kiln_thread *thread, kiln_task *task, const void *job, ptrdiff_t count) {
    const kiln_pool *pool = thread->pool;
    const thread_set helpers = hire_workers(pool, (int)kiln_least(pool->threads, count) - 1), team = helpers | 1;
    if (!helpers) return false;
    const int threads = size_of_set(team);
    mailbox own, *const boxes = pool->workers->mailboxes;
    own.workers = pool->workers;
    int place = 0;
    for (thread_set rest = team; rest; rest = without_first(rest), place++) {
        mailbox *box = place ? &boxes[first_in_set(rest)] : &own;
        box->place = (uint8_t)place;
        box->count = count;
        box->task = task;
        box->job = job;
        box->scratch = thread->scratch ? thread->scratch + place * pool->scratch_floats : NULL;
        box->team = team;
        box->caller = &own;
        atomic_store_explicit(&box->next, kiln_share(count, threads, place).begin, memory_order_relaxed);
    }
    for (thread_set rest = helpers; rest; rest = without_first(rest))
        post(&boxes[first_in_set(rest)], MAILBOX_POSTED);
    do_tasks(&own);
    collect_job(pool, helpers);
    return true;
}

#endif
