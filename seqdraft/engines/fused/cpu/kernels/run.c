// Running a program: find its working memory, work out where each node lies and what it sees, and make its calls.
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <io.h>
#include <windows.h>
#else
#include <unistd.h>
#endif

#include "library.h"

enum { ROWS = MOST_BUFFERS, FIRSTS, PAST, SEEN, INPUTS, ROUNDINGS, SPARE, AREAS };
enum { ALIGNMENT = 64 };

typedef struct {
    char *memory;
    int64_t bytes;
} Area;

struct Context {
    Pool *pool;
    Perform *perform;
    Area areas[AREAS];
    bool exhausted;
};

// Nothing in an area lasts from one run to the next.
static void *reserve(Context *context, int index, int64_t bytes) {
    Area *area = &context->areas[index];
    if (bytes > area->bytes) {
        free(area->memory);
        area->memory = malloc((size_t)bytes + ALIGNMENT - 1);
        area->bytes = area->memory ? bytes : 0;
        context->exhausted |= !area->memory;
    }
    return area->memory ? area->memory + -(uintptr_t)area->memory % ALIGNMENT : NULL;
}

// `places` has each node's place in [batch, block]. Without it there is a node at every place.
static void find_rows(Run *run, const int64_t *places) {
    for (int64_t row = 0, node = 0; row <= run->sizes.batch; row++) {
        run->firsts[row] = (int32_t)node;
        for (; node < run->sizes.nodes && (places ? places[node] : node) < (row + 1) * run->sizes.block; node++)
            run->rows[node] = (int32_t)row;
    }
}

// `distances` [batch, block, keys] is 0 for a hidden key, or 1 + how far back it lies.
static void find_pasts(Run *run, const int32_t *distances) {
    const int64_t keys = run->sizes.keys;
    for (int64_t node = 0; node < run->sizes.nodes; node++) {
        const int64_t row = run->rows[node];
        const int32_t *own = distances + (row * run->sizes.block + node - run->firsts[row]) * keys;
        int32_t *past = run->past + node * keys;
        int64_t seen = 1;
        for (int64_t place = 0; place < keys; place++) seen = larger(seen, smaller(own[place], keys));
        memset(past, 0, (size_t)seen * sizeof *past);
        for (int64_t place = 0; place < keys; place++)
            if (own[place] > 0 && own[place] <= seen) past[seen - own[place]] = (int32_t)place;
        run->seen[node] = (int32_t)seen;
    }
}

#ifdef _WIN32
static int64_t read_at(int64_t descriptor, void *into, int64_t bytes, int64_t offset) {
    OVERLAPPED place = {.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
    DWORD count;
    return ReadFile((HANDLE)_get_osfhandle((int)descriptor), into, (DWORD)bytes, &count, &place) ? count : 0;
}
#else
static int64_t read_at(int64_t descriptor, void *into, int64_t bytes, int64_t offset) {
    int64_t count;
    do count = pread((int)descriptor, into, (size_t)bytes, offset);
    while (count < 0 && errno == EINTR);
    return count;
}
#endif

void read_row(const Run *run, StoredRows table, int64_t row, int64_t bytes, void *into) {
    if (read_at(table.descriptor, into, bytes, table.offset + row * bytes) == bytes) return;
    memset(into, 0, (size_t)bytes);
    *run->unread = true;
}

int seqdraft_run(Context *context, const Program *program, void **table, const Binding *binding) {
    const Sizes sizes = binding->sizes;
    atomic_bool unread = false;
    Run run = {.pool = context->pool, .unread = &unread, .table = table, .sizes = sizes};
    // A thread's own memory holds a few nodes' inputs, some queries and their scores, or a node's log-probabilities.
    run.spare_floats = MOST_QUERIES * (program->widest + parts(larger(sizes.source, sizes.keys), 8) * 8);
    run.spare_floats = larger(run.spare_floats, program->scored);
    context->exhausted = false;
    for (int index = 0; index < MOST_BUFFERS; index++)
        table[1 + index] = reserve(context, index, sizes.nodes * program->buffer_bytes[index]);
    run.rows = reserve(context, ROWS, 4 * sizes.nodes);
    run.firsts = reserve(context, FIRSTS, 4 * (sizes.batch + 1));
    run.past = reserve(context, PAST, 4 * sizes.nodes * sizes.keys);
    run.seen = reserve(context, SEEN, 4 * sizes.nodes);
    run.inputs = reserve(context, INPUTS, 4 * sizes.nodes * parts(program->widest, BLOCK) * BLOCK);
    run.roundings = reserve(context, ROUNDINGS, sizes.nodes * (int64_t)sizeof(Rounding));
    run.spare = reserve(context, SPARE, 4 * run.spare_floats * pool_threads(context->pool));
    if (context->exhausted) return NO_MEMORY;

    memcpy(table + 1 + MOST_BUFFERS, binding->tensors, (size_t)program->tensors * sizeof *table);
    find_rows(&run, table[program->places]);
    if (program->distances) find_pasts(&run, table[program->distances]);
    for (int64_t index = 0; index < program->count && !unread && !pool_cancelled(context->pool); index++)
        context->perform(&run, &program->calls[index]);
    pool_rest(context->pool);
    return pool_cancelled(context->pool) ? CANCELLED : unread ? UNREAD : DONE;
}

void seqdraft_cancel(Context *context, bool cancelled) { pool_cancel(context->pool, cancelled); }

void seqdraft_trim(Context *context) {
    for (int index = 0; index < AREAS; index++) free(context->areas[index].memory);
    memset(context->areas, 0, sizeof context->areas);
}

Context *seqdraft_open(int set, int threads) {
    Context *context = calloc(1, sizeof *context);
    if (context && (context->pool = pool_open(threads))) {
        context->perform = perform_of(set);
        return context;
    }
    free(context);
    return NULL;
}

void seqdraft_close(Context *context) {
    pool_close(context->pool);
    seqdraft_trim(context);
    free(context);
}
