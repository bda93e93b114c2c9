// There are no barriers. A thread claims one task at a time, and the caller waits only for tasks that were claimed.
// So a descheduled worker that has claimed no task blocks nobody, and the caller runs all unclaimed tasks itself.
#include "pool.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

enum { SPIN_NANOSECONDS = 100000, SPINS_PER_LOOK = 64, CACHE_LINE = 128 };

typedef struct {
    Pool *pool;
    pthread_t handle;
    int index;
} Worker;

typedef struct {
    pthread_cond_t signal;
    atomic_int sleepers;
} Bell;

// The three counters are never reset between kernels, so a late thread cannot mistake one kernel's task for another's.
struct Pool {
    atomic_int_least64_t offered, claimed;
    Task *task;
    const void *work;
    int64_t first;
    atomic_bool busy, closing, cancelled;
    char apart[CACHE_LINE];
    atomic_int_least64_t finished;
    char further[CACHE_LINE];
    pthread_mutex_t lock;
    Bell for_work, for_results;
    int threads;
    Worker workers[];
};

typedef bool Condition(Pool *pool);

static bool has_work(Pool *pool) { return pool->claimed < pool->offered || pool->closing; }
static bool has_results(Pool *pool) { return pool->finished == pool->offered; }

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

static bool spin_until(Pool *pool, Condition *ready) {
    for (int64_t deadline = 0; pool->busy;) {
        for (int spin = 0; spin < SPINS_PER_LOOK; spin++) {
            if (ready(pool)) return true;
            relax();
        }
        if (!deadline) deadline = nanoseconds() + SPIN_NANOSECONDS;
        else if (nanoseconds() > deadline) break;
    }
    return false;
}

static void wait_until(Pool *pool, Condition *ready, Bell *bell) {
    if (spin_until(pool, ready)) return;
    pthread_mutex_lock(&pool->lock);
    bell->sleepers++;
    if (!ready(pool)) pthread_cond_wait(&bell->signal, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}

// The waking thread clears the count, so a sleeper that is slow to wake costs one system call and not one per kernel.
static void ring(Pool *pool, Bell *bell) {
    if (!bell->sleepers) return;
    pthread_mutex_lock(&pool->lock);
    bell->sleepers = 0;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&bell->signal);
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
    const Worker *worker = argument;
    Pool *pool = worker->pool;
    while (!pool->closing) {
        take_tasks(pool, worker->index);
        ring(pool, &pool->for_results);
        wait_until(pool, has_work, &pool->for_work);
    }
    return NULL;
}

void parallel_for(Pool *pool, Task *task, const void *work, int64_t count) {
    if (count == 1 || pool->threads == 1) {
        for (int64_t index = 0; index < count && !pool->cancelled; index++) task(work, index, 0);
        return;
    }
    pool->task = task;
    pool->work = work;
    pool->first = pool->offered;
    if (!pool->busy) pool->busy = true;
    pool->offered += count;
    ring(pool, &pool->for_work);
    take_tasks(pool, 0);
    while (!has_results(pool)) wait_until(pool, has_results, &pool->for_results);
}

void pool_rest(Pool *pool) { pool->busy = false; }

void pool_cancel(Pool *pool, bool cancelled) { pool->cancelled = cancelled; }

bool pool_cancelled(Pool *pool) { return pool->cancelled; }

int pool_threads(const Pool *pool) { return pool->threads; }

Pool *pool_open(int threads) {
    Pool *pool = calloc(1, sizeof(Pool) + (size_t)threads * sizeof(Worker));
    if (!pool) return NULL;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->for_work.signal, NULL);
    pthread_cond_init(&pool->for_results.signal, NULL);
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        Worker *worker = &pool->workers[pool->threads];
        *worker = (Worker){.pool = pool, .index = pool->threads};
        if (pthread_create(&worker->handle, NULL, serve, worker)) {
            pool_close(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_close(Pool *pool) {
    pool->closing = true;
    ring(pool, &pool->for_work);
    for (int index = 1; index < pool->threads; index++) pthread_join(pool->workers[index].handle, NULL);
    pthread_cond_destroy(&pool->for_work.signal);
    pthread_cond_destroy(&pool->for_results.signal);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
