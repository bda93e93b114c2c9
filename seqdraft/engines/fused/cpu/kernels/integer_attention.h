// An int8 model's encoder attention, with both products in 16-bit integers for twice the multiplications a lane.
//
// Keys and values have a scale for each channel of a head, and queries for each token. Sums of integers are exact, and
// the lanes hold different queries, so every instruction set gives the same bits.
#pragma once
#include "encoder_attention.h"

// The largest magnitudes, which keep each sum within 32 bits: over a head's channels, and over VALUE_RUN keys.
enum { KEY_LEVELS = 4095, VALUE_LEVELS = 1023, WEIGHT_LEVELS = 32767 };
_Static_assert((int64_t)VALUE_RUN * VALUE_LEVELS * WEIGHT_LEVELS <= INT32_MAX, "a run of values could overflow");
INLINE float query_levels(int64_t dim) { return (float)smaller(INT16_MAX, INT32_MAX / KEY_LEVELS / dim); }

typedef int32_t __attribute__((may_alias)) Pair;  // of 16-bit integers, which take the place of floats
typedef WideInts __attribute__((may_alias)) AliasedInts;

// The low 16 bits of each lane are `x * factor`, rounded.
INLINE Bits rounded(Floats x, Floats factor) { return (Bits)multiply_add(x, factor, broadcast(ROUNDER)); }
INLINE Floats paired(Bits first, Bits second) { return (Floats)((first & 0xffff) | second << 16); }

// [2, dim]: the scales of one head's keys and of its values
INLINE float *scales_of(const Run *run, int64_t row_head, int64_t dim) {
    return (float *)run->inputs + row_head * 2 * dim;
}

// For each channel of `rows` [count, dim]. A value that is not finite makes its channel's scale NaN.
static void find_scales(const float *rows, int64_t count, int64_t dim, float levels, float *scales, float *factors) {
    for (int64_t at = 0; at < dim; at += LANES) {
        Floats maxima = broadcast(1e-30f), non_finite = broadcast(0);
        for (int64_t row = 0; row < count; row++) {
            const Floats x = load(rows + row * dim + at);
            maxima = maximum(absolute(x), maxima), non_finite = flag_non_finite(non_finite, x);
        }
        store(scales + at, maxima / levels + non_finite), store(factors + at, levels / maxima);
    }
}

// In place: keys become pairs of channels [count, dim / 2], and values become pairs of keys [count / 2, dim].
static void quantise_head_task(const void *work, int64_t row_head, int thread) {
    typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
    const Run *run = ((const Work *)work)->run;
    Head head;
    Queries block;
    if (!locate(work, row_head, run->sizes.block, &head, &block)) return;
    const int64_t dim = head.dim, count = head.count;
    float *keys = (float *)head.keys, *values = (float *)head.values;
    float *scales = scales_of(run, row_head, dim), *factors = scratch_of(run, thread);
    find_scales(keys, count, dim, KEY_LEVELS, scales, factors);
    for (int64_t key = 0; key < count; key++)
        for (int64_t at = 0; at < dim; at += LANES) {
            const Bits whole = rounded(load(keys + key * dim + at), load(factors + at));
            const Shorts shorts = __builtin_convertvector(whole, Shorts);
            memcpy((char *)keys + 2 * (key * dim + at), &shorts, sizeof shorts);
        }
    find_scales(values, count, dim, VALUE_LEVELS, scales + dim, factors);
    for (int64_t key = 0; key < count; key += 2)
        for (int64_t at = 0; at < dim; at += LANES) {
            const Floats first = load(values + key * dim + at), factor = load(factors + at);
            const Floats second = key + 1 < count ? load(values + (key + 1) * dim + at) : broadcast(0);
            store(values + key / 2 * dim + at, paired(rounded(first, factor), rounded(second, factor)));
        }
}

// As `accumulate`, over pairs. The exact sums are converted to floats, and added to `result` if `started`.
INLINE void accumulate_pairs(const Pair *const factors[DEPTH], int64_t stride, const float *columns, int64_t steps,
                             float *result, bool started) {
    WideInts sums[DEPTH * QUERY_VECTORS];
    UNROLLED for (int at = 0; at < DEPTH * QUERY_VECTORS; at++) sums[at] = (WideInts){0};
    for (int64_t step = 0; step < steps; step++)
        UNROLLED for (int each = 0; each < DEPTH; each++) {
            const WideInts factor = factors[each][step * stride] + (WideInts){0};
            UNROLLED for (int vector = 0; vector < QUERY_VECTORS; vector++) {
                WideInts *sum = &sums[each * QUERY_VECTORS + vector];
                const AliasedInts *column = (const AliasedInts *)(columns + step * QUERY_BLOCK) + vector;
                // AVX2 is one register short of holding every column, so the last is loaded again for each use.
                // Otherwise the compiler spills a sum, which makes each step wait for the previous step's store.
                const bool reloads = sizeof(Wide) == sizeof(Floats) && vector == QUERY_VECTORS - 1;
                *sum = dot2(*sum, factor, reloads ? *(const volatile AliasedInts *)column : *column);
            }
        }
    UNROLLED for (int at = 0; at < DEPTH * QUERY_VECTORS; at++) {
        const Wide sum = __builtin_convertvector(sums[at], Wide);
        store_wide(result + at * WIDE_LANES, started ? load_wide(result + at * WIDE_LANES) + sum : sum);
    }
}

// In place: queries [dim, QUERY_BLOCK] -> pairs of channels [dim / 2, QUERY_BLOCK], and each query's scale
static void quantise_queries(float *queries, int64_t dim, float scales[QUERY_BLOCK]) {
    for (int first = 0; first < QUERY_BLOCK; first += LANES) {
        float *column = queries + first;
        Floats maxima = broadcast(1e-30f), non_finite = broadcast(0);
        for (int64_t at = 0; at < dim; at++) {
            const Floats x = load(column + at * QUERY_BLOCK);
            maxima = maximum(absolute(x), maxima), non_finite = flag_non_finite(non_finite, x);
        }
        const Floats factor = query_levels(dim) / maxima;
        store(scales + first, maxima / query_levels(dim) + non_finite);
        for (int64_t at = 0; at < dim; at += 2)
            store(column + at / 2 * QUERY_BLOCK, paired(rounded(load(column + at * QUERY_BLOCK), factor),
                                                        rounded(load(column + (at + 1) * QUERY_BLOCK), factor)));
    }
}

// WEIGHT_LEVELS * 2 ** x for x <= 0. The relative error is 1e-4, which is finer than the keys' quantisation.
INLINE Floats scaled_exp2(Floats x) {
    x = maximum(broadcast(-40), x);
    const Floats shifted = x + ROUNDER, rest = x - (shifted - ROUNDER);
    const float levels = WEIGHT_LEVELS;
    Floats series = multiply_add(rest, broadcast(0.05500893f * levels), broadcast(0.24221097f * levels));
    series = multiply_add(multiply_add(series, rest, broadcast(0.69328293f * levels)), rest, broadcast(levels));
    return series * (Floats)(((Bits)shifted + 127) << 23);
}

// In place: dot products [keys, QUERY_BLOCK] -> scores times log2(e), and each query's largest score
INLINE void scale_scores(const Head head, float *scores, int64_t position, const float scales[QUERY_BLOCK],
                         Floats maxima[QUERY_GROUPS], const bool biased) {
    const float log2_e = 1.44269504f;
    Floats factors[QUERY_GROUPS];
    UNROLLED for (int group = 0; group < QUERY_GROUPS; group++)
        maxima[group] = broadcast(-INFINITY), factors[group] = load(scales + group * LANES) * log2_e;
    for (int64_t key = 0; key < head.count; key++)
        UNROLLED for (int group = 0; group < QUERY_GROUPS; group++) {
            float *place = scores + key * QUERY_BLOCK + group * LANES;
            Floats score = load(place) * factors[group];
            if (biased) score += bias_of_queries(&head, key, position + group * LANES) * log2_e;
            store(place, score);
            maxima[group] = maximum(score, maxima[group]);
        }
}

// In place: dot products [keys, QUERY_BLOCK] -> pairs of attention weights [keys / 2, QUERY_BLOCK], and their sums
static __attribute__((noinline)) void softmax_to_pairs(const Head *head, float *scores, int64_t position,
                                                       const float scales[QUERY_BLOCK], float totals_of[QUERY_BLOCK]) {
    const int64_t count = head->count;
    Floats maxima[QUERY_GROUPS];
    if (head->bias) scale_scores(*head, scores, position, scales, maxima, true);
    else scale_scores(*head, scores, position, scales, maxima, false);
    Floats sums[QUERY_GROUPS] = {0};
    for (int64_t key = 0; key < count; key += 2)
        UNROLLED for (int group = 0; group < QUERY_GROUPS; group++) {
            const float *place = scores + key * QUERY_BLOCK + group * LANES;
            const Floats first = scaled_exp2(load(place) - maxima[group]);
            const Floats second =
                key + 1 < count ? scaled_exp2(load(place + QUERY_BLOCK) - maxima[group]) : broadcast(0);
            sums[group] += first + second;
            const Floats pairs = paired((Bits)(first + ROUNDER), (Bits)(second + ROUNDER));
            store(scores + key / 2 * QUERY_BLOCK + group * LANES, pairs);
        }
    for (int group = 0; group < QUERY_GROUPS; group++) store(totals_of + group * LANES, sums[group]);
}

static void integer_attention_task(const void *work, int64_t index, int thread) {
    const Run *run = ((const Work *)work)->run;
    Head head;
    Queries block;
    if (!locate(work, index, QUERY_BLOCK, &head, &block)) return;
    const int64_t dim = head.dim, count = head.count;
    const float *key_scales = scales_of(run, index / ceil_div(run->sizes.block, QUERY_BLOCK), dim);
    const float *value_scales = key_scales + dim;
    float *columns = scratch_of(run, thread), *scores = columns + dim * QUERY_BLOCK;
    float query_scales[QUERY_BLOCK], totals_of[QUERY_BLOCK];
    load_query_columns(&block, dim, key_scales, columns);
    quantise_queries(columns, dim, query_scales);

    const Pair *factors[DEPTH];
    for (int64_t first = 0; first < count; first += DEPTH) {
        UNROLLED for (int each = 0; each < DEPTH; each++)
            factors[each] = (const Pair *)head.keys + smaller(first + each, count - 1) * dim / 2;
        accumulate_pairs(factors, 1, columns, dim / 2, scores + first * QUERY_BLOCK, false);
    }
    softmax_to_pairs(&head, scores, block.position, query_scales, totals_of);
    for (int64_t first = 0; first < count; first += VALUE_RUN)
        for (int64_t at = 0; at < dim; at += DEPTH) {
            UNROLLED for (int each = 0; each < DEPTH; each++)
                factors[each] = (const Pair *)head.values + first / 2 * dim + at + each;
            accumulate_pairs(factors, dim, scores + first / 2 * QUERY_BLOCK,
                             ceil_div(smaller(VALUE_RUN, count - first), 2), columns + at * QUERY_BLOCK, first > 0);
        }
    store_result_columns(&block, dim, value_scales, columns, totals_of);
}
