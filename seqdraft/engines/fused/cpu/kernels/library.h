// What library.py calls.
#pragma once
#include <stdbool.h>

#include "program.h"

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif

typedef struct Context Context;  // threads and working memory, for one caller at a time

// The instruction sets that this processor has, best first. NULL past the last.
EXPORTED const char *seqdraft_set(int index);
Perform *perform_of(int index);

EXPORTED Context *seqdraft_open(int set, int threads);  // NULL if the threads cannot be started
EXPORTED void seqdraft_close(Context *context);

// `table` has the weights' addresses, and the run fills in the other addresses. -> DONE, or why the run stopped
EXPORTED int seqdraft_run(Context *context, const CompiledPlan *plan, void **table, const Binding *binding);

// While `cancelled` is set, which any thread may do, a run skips its remaining tasks.
EXPORTED void seqdraft_cancel(Context *context, bool cancelled);

EXPORTED void seqdraft_trim(Context *context);  // frees the working memory, which the next run takes again

// stored [rows, columns] -> panels [padded columns / PANEL, rows / 4, PANEL, 4], and each column's sum.
// A row is one input in 8 bits, and two in 4. Both results start as zeros.
EXPORTED void seqdraft_pack(const int8_t *stored, int64_t rows, int64_t columns, int64_t bits, bool gated,
                            int8_t *panels, int32_t *sums);

// stored [columns, inputs] -> blocks [padded columns / PADDING, padded inputs / BLOCK, PADDING / PANEL, BLOCK, PANEL].
// `blocks` must start as zeros.
EXPORTED void seqdraft_pack_floats(const void *stored, int64_t inputs, int64_t columns, int64_t bits, bool gated,
                                   void *blocks);

// Converts floats to FP16 or BF16. -> whether every value is exactly the same
EXPORTED bool seqdraft_narrow(const float *values, int64_t count, int64_t format, uint16_t *narrowed);
