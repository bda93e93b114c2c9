// AVX2 for Zen 1 and 2, which have one integer multiplier and three idle pipes beside it.
//
// avx2.h widens each pair of products with a second multiplication. Here the pairs are summed twice in 16 bits:
// whole, which wraps around, and by their high bytes alone, which does not. The two sums give the exact sum.
#pragma once
#include "x86.h"

#define SET_HAS_GROUPED_PRODUCT

enum { TILE_ROWS = 3, TILE_VECTORS = 2, ONE_ROW_VECTORS = 4 };
typedef int32_t Sums __attribute__((vector_size(32)));
typedef struct {
    __m256i wrapped, high;
} Partial;

// 128 low bytes, or 8 pairs of products with 4-bit weights, add up to less than 2 ** 15.
INLINE int64_t most_dots(int bits) { return bits == 4 ? 8 : 128; }

INLINE Partial dot4(Partial sums, Sums inputs, Sums weights, int bits) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)inputs, (__m256i)weights);
    sums.wrapped = _mm256_add_epi16(sums.wrapped, pairs);
    if (bits == 8) sums.high = _mm256_add_epi16(sums.high, _mm256_srai_epi16(pairs, 8));
    return sums;
}

INLINE Sums to_int32(Partial sums, int bits) {
    if (bits == 4) return (Sums)_mm256_madd_epi16(sums.wrapped, _mm256_set1_epi16(1));
    __m256i low = _mm256_sub_epi16(sums.wrapped, _mm256_slli_epi16(sums.high, 8));
    return (Sums)_mm256_madd_epi16(sums.high, _mm256_set1_epi16(256)) +
           (Sums)_mm256_madd_epi16(low, _mm256_set1_epi16(1));
}
