// Runs recorded programs, so that the kernels can be tried with no Python around them: `replay SET THREADS < in > out`.
// A record is a count and that many regions, each with its size first: the plan, the sizes, the tensors and the
// weights. The tensors are written back. With no arguments it lists the sets.
#include <stdio.h>
#include <stdlib.h>

#include "library.h"

static bool read_number(int64_t *number) { return fread(number, sizeof *number, 1, stdin) == 1; }

static void *read_region(int64_t *size) {
    if (!read_number(size)) abort();
    void *region = malloc((size_t)*size);
    if (fread(region, 1, (size_t)*size, stdin) != (size_t)*size) abort();
    return region;
}

static void replay(Context *context, int64_t count) {
    int64_t size, *sizes = calloc((size_t)count, sizeof *sizes);
    CompiledPlan *plan = read_region(&size);
    Binding *binding = read_region(&size);
    binding = realloc(binding, sizeof *binding + (size_t)plan->tensors * sizeof(void *));
    void **table = calloc((size_t)(1 + MOST_BUFFERS + count), sizeof *table), **regions = table + 1 + MOST_BUFFERS;
    for (int64_t at = 0; at < count - 2; at++) regions[at] = read_region(&sizes[at]);
    for (int64_t at = 0; at < plan->tensors; at++) binding->tensors[at] = regions[at];
    if (seqdraft_run(context, plan, table, binding) != DONE) abort();
    for (int64_t at = 0; at < plan->tensors; at++) fwrite(regions[at], 1, (size_t)sizes[at], stdout);
    for (int64_t at = 0; at < count - 2; at++) free(regions[at]);
    free(table), free(binding), free(plan), free(sizes);
}

// Nothing else here packs weights. This is for the sanitizers, with columns that end within a group.
static void pack_something(int64_t columns, bool gated) {
    const size_t rows = 264, padded = (size_t)(ceil_div(columns, PADDING) * PADDING);
    int8_t *stored = calloc(rows, (size_t)columns), *panels = calloc(rows, padded);
    int32_t *sums = calloc(padded, sizeof *sums);
    seqdraft_pack(stored, (int64_t)rows, columns, 8, gated, panels, sums);
    free(stored), free(panels), free(sums);
}

int main(int count, char **arguments) {
    if (count < 3) {
        for (int set = 0; seqdraft_set(set); set++) puts(seqdraft_set(set));
        return 0;
    }
    pack_something(77, false);
    pack_something(128, true);
    Context *context = seqdraft_open(atoi(arguments[1]), atoi(arguments[2]));
    for (int64_t regions; read_number(&regions);) replay(context, regions);
    seqdraft_close(context);
}
