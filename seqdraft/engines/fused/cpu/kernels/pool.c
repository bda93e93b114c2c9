// There are no barriers. A thread claims one task at a time, and the caller waits only for tasks that were claimed.
// So a descheduled worker that has claimed no task blocks nobody, and the caller runs all unclaimed tasks itself.
#include "pool.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

enum {
    SPIN_NANOSECONDS = 100000,
    SPINS_PER_CLOCK_READ = 64,
    CACHE_LINE = 128,
    THREAD_BYTES = 32 << 10,  // reading this much takes about as long as handing work to another core and back
};

// A thread that can sleep. Each has a cache line of its own, so a spinning worker does not slow the working ones.
typedef struct {
    char before[CACHE_LINE];
    Pool *pool;
    pthread_t handle;
    int index;
    atomic_bool called, asleep;  // `called` is set for each kernel that the worker should take part in
    pthread_mutex_t lock;
    pthread_cond_t signal;
} Thread;

// The three counters are never reset between kernels, so a late thread cannot mistake one kernel's task for another's.
struct Pool {
    atomic_int_least64_t offered, claimed;
    Task *task;
    const void *work;
    int64_t first;
    char before_finished[CACHE_LINE];
    atomic_int_least64_t finished;
    char before_flags[CACHE_LINE];
    atomic_bool busy, closing, cancelled;
    int threads;
    Thread members[];  // the caller, and then the workers
};

typedef bool Condition(const Thread *thread);

static bool is_called(const Thread *thread) { return thread->called || thread->pool->closing; }
static bool has_results(const Thread *thread) { return thread->pool->finished == thread->pool->offered; }

static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("isb");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static bool spin_until(const Thread *thread, Condition *ready) {
    for (int64_t deadline = 0; thread->pool->busy;) {
        for (int spin = 0; spin < SPINS_PER_CLOCK_READ; spin++) {
            if (ready(thread)) return true;
            relax();
        }
        if (!deadline) deadline = nanoseconds() + SPIN_NANOSECONDS;
        else if (nanoseconds() > deadline) break;
    }
    return false;
}

static void wait_until(Thread *thread, Condition *ready) {
    if (spin_until(thread, ready)) return;
    pthread_mutex_lock(&thread->lock);
    thread->asleep = true;
    if (!ready(thread)) pthread_cond_wait(&thread->signal, &thread->lock);
    thread->asleep = false;
    pthread_mutex_unlock(&thread->lock);
}

// The waking thread clears the flag, so a sleeper that is slow to wake costs one system call and not one per kernel.
static void wake(Thread *thread) {
    if (!thread->asleep) return;
    pthread_mutex_lock(&thread->lock);
    thread->asleep = false;
    pthread_mutex_unlock(&thread->lock);
    pthread_cond_signal(&thread->signal);
}

static void take_tasks(Pool *pool, int thread) {
    int_least64_t next = pool->claimed, done = 0;
    while (next < pool->offered) {
        if (!atomic_compare_exchange_weak(&pool->claimed, &next, next + 1)) continue;
        if (!pool->cancelled) pool->task(pool->work, next - pool->first, thread);
        done++;
        next = pool->claimed;
    }
    if (done) pool->finished += done;
}

static void *serve(void *argument) {
    Thread *worker = argument;
    Pool *pool = worker->pool;
    while (!pool->closing) {
        wait_until(worker, is_called);
        if (!atomic_exchange(&worker->called, false)) continue;
        take_tasks(pool, worker->index);
        wake(&pool->members[0]);
    }
    return NULL;
}

int64_t threads_for(const Pool *pool, int64_t bytes) {
    const int64_t threads = bytes / THREAD_BYTES;
    return threads < 1 ? 1 : threads > pool->threads ? pool->threads : threads;
}

void parallel_for(Pool *pool, Task *task, const void *work, int64_t count, int64_t bytes) {
    const int64_t threads = threads_for(pool, bytes);
    if (count == 1 || threads == 1) {
        for (int64_t index = 0; index < count && !pool->cancelled; index++) task(work, index, 0);
        return;
    }
    pool->task = task;
    pool->work = work;
    pool->first = pool->offered;
    if (!pool->busy) pool->busy = true;
    pool->offered += count;
    for (int64_t index = 1; index < threads && index < count; index++) {
        pool->members[index].called = true;
        wake(&pool->members[index]);
    }
    take_tasks(pool, 0);
    while (!has_results(&pool->members[0])) wait_until(&pool->members[0], has_results);
}

void pool_rest(Pool *pool) { pool->busy = false; }

void pool_cancel(Pool *pool, bool cancelled) { pool->cancelled = cancelled; }

bool pool_cancelled(Pool *pool) { return pool->cancelled; }

int pool_threads(const Pool *pool) { return pool->threads; }

static Thread *add_member(Pool *pool) {
    Thread *thread = &pool->members[pool->threads];
    thread->pool = pool, thread->index = pool->threads;
    pthread_mutex_init(&thread->lock, NULL);
    pthread_cond_init(&thread->signal, NULL);
    return thread;
}

static void remove_member(Thread *thread) {
    pthread_cond_destroy(&thread->signal);
    pthread_mutex_destroy(&thread->lock);
}

Pool *pool_open(int threads) {
    Pool *pool = calloc(1, sizeof(Pool) + (size_t)threads * sizeof(Thread));
    if (!pool) return NULL;
    add_member(pool);
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        Thread *worker = add_member(pool);
        if (pthread_create(&worker->handle, NULL, serve, worker)) {
            remove_member(worker);
            pool_close(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_close(Pool *pool) {
    pool->closing = true;
    for (int index = 1; index < pool->threads; index++) wake(&pool->members[index]);
    for (int index = 1; index < pool->threads; index++) pthread_join(pool->members[index].handle, NULL);
    for (int index = 0; index < pool->threads; index++) remove_member(&pool->members[index]);
    free(pool);
}
