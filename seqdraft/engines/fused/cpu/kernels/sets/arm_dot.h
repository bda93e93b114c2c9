#pragma once
#include <arm_neon.h>

enum { SIGNED_INPUTS = 1, TILE_ROWS = 5, TILE_VECTORS = 4, ONE_ROW_VECTORS = 16 };
typedef int32_t Sums __attribute__((vector_size(16)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return __builtin_elementwise_fma(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return blend(a > b, a, b); }  // `b` if either is NaN

INLINE Floats widened(const int8_t *bytes) {
    return __builtin_convertvector(__builtin_convertvector(vld1_s8(bytes), Ints), Floats);
}

INLINE Ints dot2(Ints sums, Ints a, Ints b) {
    int32x4_t s[2], x[2], y[2];
    memcpy(s, &sums, sizeof s), memcpy(x, &a, sizeof x), memcpy(y, &b, sizeof y);
    UNROLLED for (int half = 0; half < 2; half++) {
        s[half] = vmlal_s16(s[half], vmovn_s32(x[half]), vmovn_s32(y[half]));
        s[half] = vmlal_s16(s[half], vshrn_n_s32(x[half], 16), vshrn_n_s32(y[half], 16));
    }
    memcpy(&sums, s, sizeof s);
    return sums;
}

INLINE Sums dot_bytes(Sums sums, Sums inputs, Sums weights) {
    return (Sums)vdotq_s32((int32x4_t)sums, (int8x16_t)inputs, (int8x16_t)weights);
}

#include "whole_sums.h"
