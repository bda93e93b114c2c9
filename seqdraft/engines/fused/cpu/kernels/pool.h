// Threads that share out a kernel's tasks.
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef struct Pool Pool;
typedef void Task(const void *work, int64_t index, int thread);

Pool *pool_open(int threads);  // the caller counts as one. NULL if they cannot be started
void pool_close(Pool *pool);
// Returns when all `count` tasks are done. `bytes` estimates what the tasks read in all, counting each repeated read,
// and decides how many threads take part.
void parallel_for(Pool *pool, Task *task, const void *work, int64_t count, int64_t bytes);
int64_t threads_for(const Pool *pool, int64_t bytes);  // the threads that so much reading can keep busy
void pool_rest(Pool *pool);  // nothing more is coming for now, so nobody should spin
int pool_threads(const Pool *pool);
void pool_cancel(Pool *pool, bool cancelled);  // while `cancelled` is set, tasks are skipped
bool pool_cancelled(Pool *pool);
