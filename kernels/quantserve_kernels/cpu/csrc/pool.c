#include "pool.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum {
    CACHE_LINE = 64,
    SPIN_NANOSECONDS = 100000, // longer than the gap between two ops, shorter than that between two steps
    SMALLEST_SHARED_COST = 8000,
    LARGEST_CLAIM_COST = 65000,
};

// One word holds the job's number, whether workers may still join it, and how many are inside. So the caller
// never waits for a worker that is asleep, or that lost its core before it took a task.
static const uint64_t NEXT_JOB = 1ull << 32, OPEN = 1ull << 31, INSIDE = (1ull << 31) - 1;

// Each thread starts on its own run of tasks, so that it reads memory in order, and then helps the others.
typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t next;
    int64_t end;
    Pool *pool;
    pthread_t thread;
} Worker;

struct Pool {
    _Alignas(CACHE_LINE) _Atomic uint64_t state;
    Task *task;
    const void *job;
    int64_t largest_claim;
    _Alignas(CACHE_LINE) _Atomic int sleepers;
    _Atomic bool closing;
    int threads, started;
    pid_t process;
    pthread_mutex_t caller, sleep;
    pthread_cond_t wake;
    void *scratch;
    size_t scratch_bytes;
    _Alignas(CACHE_LINE) Upcoming upcoming;
    Worker workers[];
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

// Wait a moment, or return false once this wait has lasted too long.
static bool spin(int64_t since) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    return nanoseconds() - since < SPIN_NANOSECONDS;
}

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// Short tasks are claimed several at a time, since a claim waits for all of the thread's earlier loads and stores.
// Claims shrink toward the end of a run, so that the threads finish together.
static void take_tasks(Pool *pool, int thread) {
    for (int i = 0; i < pool->started; i++) {
        Worker *owner = &pool->workers[(thread + i) % pool->started];
        for (int64_t left; (left = owner->end - owner->next) > 0;) {
            const int64_t claim = 1 + smaller(left / 4, pool->largest_claim - 1);
            const int64_t first = atomic_fetch_add(&owner->next, claim), end = smaller(first + claim, owner->end);
            for (int64_t index = first; index < end; index++) pool->task(pool->job, index, thread);
        }
    }
}

static bool has_news(Pool *pool, uint64_t last_job) { return pool->state / NEXT_JOB != last_job || pool->closing; }

static void wait_for_news(Pool *pool, uint64_t last_job) {
    for (int64_t since = nanoseconds(); spin(since);)
        if (has_news(pool, last_job)) return;
    pthread_mutex_lock(&pool->sleep);
    pool->sleepers++;
    while (!has_news(pool, last_job)) pthread_cond_wait(&pool->wake, &pool->sleep);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->sleep);
}

static void wake_sleepers(Pool *pool) {
    if (!pool->sleepers) return;
    pthread_mutex_lock(&pool->sleep);
    pthread_mutex_unlock(&pool->sleep);
    pthread_cond_broadcast(&pool->wake);
}

static void *work(void *argument) {
    Worker *self = argument;
    Pool *pool = self->pool;
    while (!pool->closing) {
        uint64_t state = pool->state;
        if (state & OPEN) {
            if (!atomic_compare_exchange_strong(&pool->state, &state, state + 1)) continue;
            take_tasks(pool, (int)(self - pool->workers));
            pool->state--;
        }
        wait_for_news(pool, state / NEXT_JOB);
    }
    return NULL;
}

// If the system refuses a thread, the pool goes on with those it has.
static void start_workers(Pool *pool) {
    pool->process = getpid();
    pool->state = pool->sleepers = 0;
    pool->scratch = NULL; // after a fork it may have been in the middle of growing
    pool->scratch_bytes = 0;
    pthread_mutex_init(&pool->caller, NULL);
    pthread_mutex_init(&pool->sleep, NULL);
    pthread_cond_init(&pool->wake, NULL);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); // signals are for the program's own threads
    for (pool->started = 1; pool->started < pool->threads; pool->started++) {
        Worker *worker = &pool->workers[pool->started];
        worker->pool = pool;
        if (pthread_create(&worker->thread, NULL, work, worker)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

Pool *pool_create(int threads) {
    Pool *pool = aligned_alloc(CACHE_LINE, sizeof(Pool) + threads * sizeof(Worker));
    if (!pool) return NULL;
    pool->threads = threads;
    pool->closing = false;
    start_workers(pool);
    return pool;
}

void pool_destroy(Pool *pool) {
    if (pool->process == getpid()) {
        pool->closing = true;
        wake_sleepers(pool);
        for (int i = 1; i < pool->started; i++) pthread_join(pool->workers[i].thread, NULL);
        free(pool->scratch);
    }
    free(pool);
}

int pool_threads(const Pool *pool) { return pool->started; }

void pool_survive_fork(Pool *pool) {
    if (pool->process != getpid()) start_workers(pool);
}

void pool_lock(Pool *pool) { pthread_mutex_lock(&pool->caller); }

void pool_unlock(Pool *pool) { pthread_mutex_unlock(&pool->caller); }

void pool_run(Pool *pool, Task *task, const void *job, int64_t count, int64_t cost) {
    if (pool->started == 1 || count == 1 || count * cost < SMALLEST_SHARED_COST) {
        for (int64_t index = 0; index < count; index++) task(job, index, 0);
        return;
    }
    pool->task = task;
    pool->job = job;
    pool->largest_claim = cost < LARGEST_CLAIM_COST ? LARGEST_CLAIM_COST / cost : 1;
    for (int i = 0; i < pool->started; i++) {
        atomic_store_explicit(&pool->workers[i].next, count * i / pool->started, memory_order_relaxed);
        pool->workers[i].end = count * (i + 1) / pool->started;
    }
    pool->state += NEXT_JOB + OPEN;
    wake_sleepers(pool);
    take_tasks(pool, 0);
    pool->state -= OPEN;
    // A worker that takes long may have lost its core: offer it this one.
    for (int64_t since = nanoseconds(); pool->state & INSIDE;)
        if (!spin(since)) nanosleep(&(struct timespec){.tv_nsec = 1000}, NULL);
}

Upcoming *pool_upcoming(Pool *pool) { return &pool->upcoming; }

void *pool_scratch(Pool *pool, size_t bytes) {
    if (!pool->scratch || bytes > pool->scratch_bytes) {
        free(pool->scratch);
        pool->scratch_bytes = (bytes / CACHE_LINE + 1) * CACHE_LINE;
        pool->scratch = aligned_alloc(CACHE_LINE, pool->scratch_bytes);
    }
    return pool->scratch;
}
