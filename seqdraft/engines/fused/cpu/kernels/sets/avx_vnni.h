#pragma once
#define SET_HAS_DOT2
#include "x86.h"

enum { TILE_ROWS = 6, TILE_VECTORS = 2, ONE_ROW_VECTORS = 8 };
typedef int32_t Sums __attribute__((vector_size(32)));

INLINE Sums dot2(Sums sums, Sums a, Sums b) {
    return (Sums)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
}

INLINE Sums dot_bytes(Sums sums, Sums inputs, Sums weights) {
    return (Sums)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)inputs, (__m256i)weights);
}

#include "whole_sums.h"
