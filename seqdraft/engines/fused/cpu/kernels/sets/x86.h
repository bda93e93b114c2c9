// What every x86 set shares.
#pragma once
#include <immintrin.h>

enum { SIGNED_INPUTS = 0 };

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }  // `b` if either is NaN

#ifndef SET_HAS_DOT2
INLINE Ints dot2(Ints sums, Ints a, Ints b) { return sums + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#endif

INLINE Floats widened(const int8_t *bytes) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)bytes)));
}
