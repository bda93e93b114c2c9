// An encoder's attention, where every query of a row sees the same keys.
// The lanes hold different queries, so no sum runs across lanes, and their number changes no bit.
#pragma once
#include "attention.h"

enum {
    QUERY_VECTORS = 3,
    ABREAST = QUERY_VECTORS * WIDE_LANES,  // queries
    DEPTH = 4,                             // keys, or channels of the values, whose sums are in registers
};
_Static_assert((int)ABREAST <= (int)MOST_QUERIES, "run.c reserves a thread's memory");

// For DEPTH results of [ABREAST]: `result[i] += the sum over s of factors[i][s * stride] * columns[s]`.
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
                *sum = fused_wide(factor, load_wide(columns + step * ABREAST + vector * WIDE_LANES), *sum);
            }
        }
    UNROLLED for (int at = 0; at < DEPTH * QUERY_VECTORS; at++) store_wide(result + at * WIDE_LANES, sums[at]);
}

// queries [dim, ABREAST] -> scores [keys, ABREAST]
static void score_abreast(const Head *head, const float *queries, float *scores) {
    for (int64_t first = 0; first < head->count; first += DEPTH) {
        const float *keys[DEPTH];
        UNROLLED for (int each = 0; each < DEPTH; each++)
            keys[each] = (const float *)head->keys + smaller(first + each, head->count - 1) * head->dim;
        fetch_after(keys[0], DEPTH * head->dim * 4);
        accumulate(keys, 1, queries, head->dim, scores + first * ABREAST, false);
    }
}

// Turns the scores into shares, and gives each query's total. The first query lies at `position`.
static void soften_abreast(const Head *head, float *scores, int64_t position, float totals_of[ABREAST]) {
    enum { GROUPS = ABREAST / LANES };
    Floats peaks[GROUPS], sums[GROUPS] = {0};
    for (int group = 0; group < GROUPS; group++) peaks[group] = all(-INFINITY);
    for (int64_t key = 0; key < head->count; key++)
        UNROLLED for (int group = 0; group < GROUPS; group++) {
            float *place = scores + key * ABREAST + group * LANES;
            if (head->bias) {  // later queries lie further after the key, so its lanes run backwards
                Floats bias = position_bias(head, key - position - (group + 1) * LANES + 1);
                store(place, load(place) + __builtin_shufflevector(bias, bias, 7, 6, 5, 4, 3, 2, 1, 0));
            }
            peaks[group] = greater(load(place), peaks[group]);
        }
    for (int64_t key = 0; key < head->count; key++)
        UNROLLED for (int group = 0; group < GROUPS; group++) {
            float *place = scores + key * ABREAST + group * LANES;
            Floats shares = decay(load(place) - peaks[group]);
            store(place, shares);
            sums[group] += shares;
        }
    for (int group = 0; group < GROUPS; group++) store(totals_of + group * LANES, sums[group]);
}

// shares [keys, ABREAST] -> mixed [dim, ABREAST]
static void mix_abreast(const Head *head, const float *shares, float *mixed) {
    for (int64_t first = 0; first < head->count; first += VALUE_RUN) {
        const float *values = (const float *)head->values + first * head->dim;
        const int64_t steps = smaller(VALUE_RUN, head->count - first);
        for (int64_t at = 0; at < head->dim; at += DEPTH) {
            const float *columns[DEPTH];
            UNROLLED for (int each = 0; each < DEPTH; each++) columns[each] = values + at + each;
            fetch((uintptr_t)values + (uintptr_t)(4 * VALUE_RUN * (head->dim + at)), 4 * VALUE_RUN * DEPTH);
            accumulate(columns, head->dim, shares + first * ABREAST, steps, mixed + at * ABREAST, first > 0);
        }
    }
}

static void within_task(const void *work, int64_t index, int thread) {
    Head head;
    Queries block;
    if (!locate(work, index, ABREAST, &head, &block)) return;
    float *columns = spare_of(((const Work *)work)->run, thread), *scores = columns + head.dim * ABREAST;
    float totals_of[ABREAST];
    for (int64_t query = 0; query < ABREAST; query++)
        for (int64_t at = 0; at < head.dim; at++)
            columns[at * ABREAST + query] =
                query < block.count ? block.queries[query * block.pitch + at] * block.scale : 0;
    score_abreast(&head, columns, scores);
    soften_abreast(&head, scores, block.position, totals_of);
    mix_abreast(&head, scores, columns);
    for (int64_t query = 0; query < block.count; query++) {
        const float factor = 1 / totals_of[query];
        for (int64_t at = 0; at < head.dim; at++)
            block.results[query * block.pitch + at] = columns[at * ABREAST + query] * factor;
    }
}
