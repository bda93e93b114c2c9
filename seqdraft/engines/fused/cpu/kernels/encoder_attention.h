// An encoder's attention, where every query of a row sees the same keys.
// The lanes hold different queries, so no sum runs across lanes, and their number changes no bit.
#pragma once
#include "attention.h"

enum {
    QUERY_VECTORS = 3,
    QUERY_BLOCK = QUERY_VECTORS * WIDE_LANES,  // queries
    QUERY_GROUPS = QUERY_BLOCK / LANES,        // the same queries in vectors of LANES
    DEPTH = 4,                                 // keys, or channels of the values, whose sums are in registers
};
_Static_assert((int)QUERY_BLOCK <= (int)MOST_QUERIES, "run.c reserves a thread's memory");

// For DEPTH results of [QUERY_BLOCK]: `result[i] += the sum over s of factors[i][s * stride] * columns[s]`.
INLINE void accumulate(const float *const factors[DEPTH], int64_t stride, const float *columns, int64_t steps,
                       float *result, bool started) {
    Wide sums[DEPTH * QUERY_VECTORS];
    UNROLLED for (int at = 0; at < DEPTH * QUERY_VECTORS; at++)
        sums[at] = started ? load_wide(result + at * WIDE_LANES) : (Wide){0};
    for (int64_t step = 0; step < steps; step++)
        UNROLLED for (int each = 0; each < DEPTH; each++) {
            Wide factor = factors[each][step * stride] - (Wide){0};
            UNROLLED for (int vector = 0; vector < QUERY_VECTORS; vector++) {
                Wide *sum = &sums[each * QUERY_VECTORS + vector];
                *sum = multiply_add_wide(factor, load_wide(columns + step * QUERY_BLOCK + vector * WIDE_LANES), *sum);
            }
        }
    UNROLLED for (int at = 0; at < DEPTH * QUERY_VECTORS; at++) store_wide(result + at * WIDE_LANES, sums[at]);
}

// queries [dim, QUERY_BLOCK] -> scores [keys, QUERY_BLOCK]
static void score_block(const Head *head, const float *queries, float *scores) {
    for (int64_t first = 0; first < head->count; first += DEPTH) {
        const float *keys[DEPTH];
        UNROLLED for (int each = 0; each < DEPTH; each++)
            keys[each] = (const float *)head->keys + smaller(first + each, head->count - 1) * head->dim;
        prefetch_after(keys[0], DEPTH * head->dim * 4);
        accumulate(keys, 1, queries, head->dim, scores + first * QUERY_BLOCK, false);
    }
}

// The position bias of one key, for the eight queries from `position`. Later queries have lower offsets to the key.
INLINE Floats bias_of_queries(const Head *head, int64_t key, int64_t position) {
    const Floats bias = position_bias(head, key - position - LANES + 1);
    return __builtin_shufflevector(bias, bias, 7, 6, 5, 4, 3, 2, 1, 0);
}

// Turns the scores into unnormalised attention weights, and gives each query's sum.
// The first query lies at `position`.
static void softmax_of_block(const Head *head, float *scores, int64_t position, float totals_of[QUERY_BLOCK]) {
    Floats maxima[QUERY_GROUPS], sums[QUERY_GROUPS] = {0};
    for (int group = 0; group < QUERY_GROUPS; group++) maxima[group] = broadcast(-INFINITY);
    for (int64_t key = 0; key < head->count; key++)
        UNROLLED for (int group = 0; group < QUERY_GROUPS; group++) {
            float *place = scores + key * QUERY_BLOCK + group * LANES;
            if (head->bias) store(place, load(place) + bias_of_queries(head, key, position + group * LANES));
            maxima[group] = maximum(load(place), maxima[group]);
        }
    for (int64_t key = 0; key < head->count; key++)
        UNROLLED for (int group = 0; group < QUERY_GROUPS; group++) {
            float *place = scores + key * QUERY_BLOCK + group * LANES;
            Floats weights = exp_nonpositive(load(place) - maxima[group]);
            store(place, weights);
            sums[group] += weights;
        }
    for (int group = 0; group < QUERY_GROUPS; group++) store(totals_of + group * LANES, sums[group]);
}

// weights [keys, QUERY_BLOCK] -> outputs [dim, QUERY_BLOCK]
static void weigh_values_of_block(const Head *head, const float *weights, float *outputs) {
    for (int64_t first = 0; first < head->count; first += VALUE_RUN) {
        const float *values = (const float *)head->values + first * head->dim;
        const int64_t steps = smaller(VALUE_RUN, head->count - first);
        for (int64_t at = 0; at < head->dim; at += DEPTH) {
            const float *columns[DEPTH];
            UNROLLED for (int each = 0; each < DEPTH; each++) columns[each] = values + at + each;
            prefetch((uintptr_t)values + (uintptr_t)(4 * VALUE_RUN * (head->dim + at)), 4 * VALUE_RUN * DEPTH);
            accumulate(columns, head->dim, weights + first * QUERY_BLOCK, steps, outputs + at * QUERY_BLOCK, first > 0);
        }
    }
}

// The block's queries, transposed to `columns` [dim, QUERY_BLOCK], and multiplied by any `channel_scales` [dim].
static void load_query_columns(const Queries *block, int64_t dim, const float *channel_scales, float *columns) {
    for (int64_t query = 0; query < block->count; query++) {
        prefetch((uintptr_t)(block->queries + query * block->pitch), 4 * dim);
        prefetch((uintptr_t)(block->results + query * block->pitch), 4 * dim);
    }
    for (int64_t query = 0; query < QUERY_BLOCK; query++)
        for (int64_t at = 0; at < dim; at++) {
            const float x = query < block->count ? block->queries[query * block->pitch + at] * block->scale : 0;
            columns[at * QUERY_BLOCK + query] = channel_scales ? x * channel_scales[at] : x;
        }
}

// The reverse, for the weighted sums of values, which are divided by each query's sum of weights.
static void store_result_columns(const Queries *block, int64_t dim, const float *channel_scales, const float *columns,
                                 const float totals_of[QUERY_BLOCK]) {
    for (int64_t query = 0; query < block->count; query++) {
        const float factor = 1 / totals_of[query];
        for (int64_t at = 0; at < dim; at++) {
            const float x = columns[at * QUERY_BLOCK + query];
            block->results[query * block->pitch + at] = (channel_scales ? x * channel_scales[at] : x) * factor;
        }
    }
}

static void encoder_attention_task(const void *work, int64_t index, int thread) {
    Head head;
    Queries block;
    if (!locate(work, index, QUERY_BLOCK, &head, &block)) return;
    float *columns = scratch_of(((const Work *)work)->run, thread), *scores = columns + head.dim * QUERY_BLOCK;
    float totals_of[QUERY_BLOCK];
    load_query_columns(&block, head.dim, NULL, columns);
    score_block(&head, columns, scores);
    softmax_of_block(&head, scores, block.position, totals_of);
    weigh_values_of_block(&head, scores, columns);
    store_result_columns(&block, head.dim, NULL, columns, totals_of);
}
