// A pool of threads that spin briefly between jobs and then sleep. The caller works too.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct Pool Pool;
typedef void Task(const void *job, int64_t index, int thread);

// Memory that the next kernel will read. It is only ever prefetched, so it need not be exact.
enum { MOST_SPANS = 64 };
typedef struct { const char *start; int64_t bytes; } Span;
typedef struct { int64_t count; Span spans[MOST_SPANS]; } Upcoming;

Pool *pool_create(int threads);
void pool_destroy(Pool *pool);
int pool_threads(const Pool *pool);

// A forked child has none of its parent's threads. Call this before pool_lock, one caller at a time.
void pool_survive_fork(Pool *pool);

// Everything below is for the one thread that holds the lock.
void pool_lock(Pool *pool);
void pool_unlock(Pool *pool);

// Run task(job, i, thread) for each i < count. `cost`, a task's rough cycle count, keeps small jobs on one thread.
void pool_run(Pool *pool, Task *task, const void *job, int64_t count, int64_t cost);

// For the program to write before each kernel, and for that kernel to read.
Upcoming *pool_upcoming(Pool *pool);

// Working memory, good until the next call. NULL if there is none to be had.
void *pool_scratch(Pool *pool, size_t bytes);
