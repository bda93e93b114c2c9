// Running a plan: find its working memory, work out which keys each node attends to, and make the calls.
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <io.h>
#include <windows.h>
#else
#include <unistd.h>
#endif

#include "chain.h"
#include "library.h"

enum {
    ROWS = MOST_BUFFERS, FIRSTS, VISIBLE_KEYS, VISIBLE_COUNTS, POSITIONS,
    INPUTS, QUANTISATIONS, SCRATCH, CHAIN_STATE, AREAS,
};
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

// `counts` has each row's number of nodes, of which the largest is then the block.
// Without `counts`, every row has a whole block.
static void find_rows(Run *run, const int32_t *counts) {
    const int64_t whole_block = run->sizes.block;
    int64_t node = 0;
    if (counts) run->sizes.block = 1;
    for (int64_t row = 0; row < run->sizes.batch; row++) {
        const int64_t left = run->sizes.nodes - node, given = counts ? counts[row] : whole_block;
        const int64_t count = row == run->sizes.batch - 1 ? left : larger(0, smaller(given, left));
        run->firsts[row] = (int32_t)node;
        run->sizes.block = larger(run->sizes.block, count);
        for (const int64_t end = node + count; node < end; node++) run->rows[node] = (int32_t)row;
    }
    run->firsts[run->sizes.batch] = (int32_t)node;
}

// The attention mask: each node attends to itself and its ancestors. `parents` is [batch, keys].
static void build_mask(Run *run, const int64_t *starts, const int32_t *parents) {
    const int64_t keys = run->sizes.keys;
    for (int64_t node = 0; node < run->sizes.nodes; node++) {
        const int64_t row = run->rows[node], own_place = clamped(starts[row] + node - run->firsts[row], keys);
        int32_t *visible = run->visible_keys + node * keys;
        int64_t first = keys;  // the walk goes from the newest token back, so the list is filled from its end
        for (int64_t place = own_place; place >= 0; place = smaller(parents[row * keys + place], place - 1))
            visible[--first] = (int32_t)place;
        memmove(visible, visible + first, (size_t)(keys - first) * sizeof *visible);
        run->visible_counts[node] = (int32_t)(keys - first);
        run->positions[node] = run->visible_counts[node] - 1;
    }
}

// The visible keys from a drafter's `mask` [nodes, keys], in which a node may also attend to `lookahead` later nodes.
static void read_mask(Run *run, const int32_t *mask, int64_t lookahead) {
    const int64_t keys = run->sizes.keys;
    for (int64_t node = 0; node < run->sizes.nodes; node++, mask += keys) {
        int32_t *visible = run->visible_keys + node * keys;
        int64_t furthest = 1, count = 1;
        for (int64_t place = 0; place < keys; place++) furthest = larger(furthest, mask[place]);
        memset(visible, 0, (size_t)keys * sizeof *visible);
        for (int64_t place = 0; place < keys; place++) {
            const int64_t index = furthest - mask[place];
            if (mask[place] > 0 && index < keys) visible[index] = (int32_t)place, count = larger(count, index + 1);
        }
        run->visible_counts[node] = (int32_t)count;
        run->positions[node] = (int32_t)(furthest - 1 - lookahead);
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
    *run->read_failed = true;
}

static bool has_stopped(const Run *run) { return *run->read_failed || pool_cancelled(run->pool); }

static void forward_pass(const Context *context, const CompiledPlan *plan, Run run) {
    void **table = run.table;
    find_rows(&run, table[plan->counts]);
    if (plan->parents) build_mask(&run, table[plan->starts], table[plan->parents]);
    if (plan->attention_mask) read_mask(&run, table[plan->attention_mask], plan->mask_lookahead);
    Run predicting = run;
    predicting.predicting = true, predicting.sizes.block = run.sizes.predictions;
    predicting.sizes.nodes = run.sizes.batch * run.sizes.predictions;
    for (int64_t index = 0; index < plan->count && !has_stopped(&run); index++)
        context->perform(plan->calls[index].on_predictions ? &predicting : &run, &plan->calls[index]);
}

static void draft_chain(const Context *context, const CompiledPlan *plan, Run run, ChainState state) {
    for (int64_t step = 0; !has_stopped(&run); step++) {
        forward_pass(context, plan, run);
        if (!record_step(&run, &plan->chain, step, state.probabilities)) return;
        feed_back(&run, plan, &state);
    }
}

int seqdraft_run(Context *context, const CompiledPlan *plan, void **table, const Binding *binding) {
    memcpy(table + 1 + MOST_BUFFERS, binding->tensors, (size_t)plan->tensors * sizeof *table);
    atomic_bool read_failed = false;
    Run run = {.pool = context->pool, .read_failed = &read_failed, .table = table, .sizes = binding->sizes};
    if (plan->chain.chain_length) run.sizes.nodes = count_nodes(&run, plan);
    const Sizes sizes = run.sizes;
    // A thread's own memory holds a few nodes' inputs, some queries and their scores, or a node's log-probabilities.
    run.scratch_floats = MOST_QUERIES * (plan->widest + ceil_div(larger(sizes.source, sizes.keys), 8) * 8);
    run.scratch_floats = ceil_div(larger(run.scratch_floats, plan->scored), ALIGNMENT) * ALIGNMENT;
    context->exhausted = false;
    const int64_t most_nodes = larger(sizes.nodes, sizes.batch * sizes.predictions);
    for (int index = 0; index < MOST_BUFFERS; index++)
        table[1 + index] = reserve(context, index, most_nodes * plan->buffer_bytes[index]);
    run.rows = reserve(context, ROWS, 4 * sizes.nodes);
    run.firsts = reserve(context, FIRSTS, 4 * (sizes.batch + 1));
    run.visible_keys = reserve(context, VISIBLE_KEYS, 4 * sizes.nodes * sizes.keys);
    run.visible_counts = reserve(context, VISIBLE_COUNTS, 4 * sizes.nodes);
    run.positions = reserve(context, POSITIONS, 4 * sizes.nodes);
    run.inputs = reserve(context, INPUTS, 4 * (most_nodes + sizes.batch) * ceil_div(plan->widest, BLOCK) * BLOCK);
    run.quantisations = reserve(context, QUANTISATIONS, most_nodes * (int64_t)sizeof(Quantisation));
    run.scratch = reserve(context, SCRATCH, 4 * run.scratch_floats * pool_threads(context->pool));
    void *chain_state = reserve(context, CHAIN_STATE, CHAIN_STATE_BYTES * sizes.batch);
    if (context->exhausted) return NO_MEMORY;

    if (plan->chain.chain_length) draft_chain(context, plan, run, start_chain(chain_state, sizes.batch));
    else forward_pass(context, plan, run);
    pool_rest(context->pool);
    return pool_cancelled(context->pool) ? CANCELLED : read_failed ? READ_FAILED : DONE;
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
