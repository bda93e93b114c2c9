// AVX2 adds neighbouring products in 16 bits. No sum saturates, since bundle/int8.py keeps pairs of weights within 128.
#pragma once
#include "x86.h"

#define SET_HAS_GROUPED_PRODUCT

enum { TILE_ROWS = 4, TILE_VECTORS = 2, ONE_ROW_VECTORS = 8 };
typedef int32_t Sums __attribute__((vector_size(32)));
typedef __m256i Partial;

// The products of small weights can stay in 16 bits for a while.
INLINE int64_t most_dots(int bits) { return bits == 4 ? 8 : NO_DOT_LIMIT; }

INLINE Partial dot4(Partial sums, Sums inputs, Sums weights, int bits) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)inputs, (__m256i)weights);
    if (bits == 4) return _mm256_add_epi16(sums, pairs);
    return _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

INLINE Sums to_int32(Partial sums, int bits) {
    return (Sums)(bits == 4 ? _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) : sums);
}
