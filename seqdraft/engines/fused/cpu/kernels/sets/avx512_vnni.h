#pragma once
#define SET_HAS_DOT2
#include "x86.h"

enum { TILE_ROWS = 6, TILE_VECTORS = 4, ONE_ROW_VECTORS = 4 };
typedef int32_t Sums __attribute__((vector_size(64)));

#define SET_HAS_WIDE
typedef float Wide __attribute__((vector_size(64)));

INLINE Wide multiply_add_wide(Wide a, Wide b, Wide c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Sums dot2(Sums sums, Sums a, Sums b) { return (Sums)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b); }

INLINE Sums dot_bytes(Sums sums, Sums inputs, Sums weights) {
    return (Sums)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)inputs, (__m512i)weights);
}

#include "whole_sums.h"
