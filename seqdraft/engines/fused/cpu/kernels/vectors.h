// Arithmetic on eight floats. Every instruction set works in eight lanes and in one order, so all give the same bits.
//
// SET_HEADER names the set's own layer, which has:
//   multiply_add, maximum, widened   on floats
//   Wide, multiply_add_wide   the set's widest float vector, for sums that do not run across lanes
//   dot2                      each 32-bit lane of a Wide's size adds the products of two pairs of 16-bit integers
//   dot4                      each lane of a Partial adds the products of four bytes of inputs and four of weights
//   to_int32                  a Partial as exact Sums of 32 bits, after at most `most_dots` calls of dot4
//   SIGNED_INPUTS             whether dot4 takes the inputs' bytes as signed. The weights' always are
//   TILE_ROWS, TILE_VECTORS   the register tile's shape, in Partials. ONE_ROW_VECTORS is its width for a single row
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNUSED __attribute__((unused))
#define UNROLLED _Pragma("GCC unroll 16")

enum { LANES = 8, NO_DOT_LIMIT = 1 << 20 };
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

static const float ROUNDER = 0x1.8p23f;  // adding this leaves the nearest whole number in a float's low bits
static const Ints LANE_NUMBERS = {0, 1, 2, 3, 4, 5, 6, 7};

INLINE Floats blend(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }

#include SET_HEADER

#ifndef SET_HAS_WIDE
typedef Floats Wide;
INLINE Wide multiply_add_wide(Wide a, Wide b, Wide c) { return multiply_add(a, b, c); }
#endif

enum { WIDE_LANES = sizeof(Wide) / 4 };
typedef int32_t WideInts __attribute__((vector_size(sizeof(Wide))));
typedef uint32_t WideBits __attribute__((vector_size(sizeof(Wide))));

INLINE Floats broadcast(float x) { return (Floats){x, x, x, x, x, x, x, x}; }
INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & INT32_MAX); }
INLINE void store(float *place, Floats x) { memcpy(place, &x, sizeof x); }

INLINE Floats load(const float *place) {
    Floats x;
    memcpy(&x, place, sizeof x);
    return x;
}

INLINE void store_wide(float *place, Wide x) { memcpy(place, &x, sizeof x); }

INLINE Wide load_wide(const float *place) {
    Wide x;
    memcpy(&x, place, sizeof x);
    return x;
}

INLINE Wide load_fp16_wide(const uint16_t *place) {
    _Float16 __attribute__((vector_size(2 * WIDE_LANES))) halves;
    memcpy(&halves, place, sizeof halves);
    return __builtin_convertvector(halves, Wide);
}

INLINE Wide load_bf16_wide(const uint16_t *place) {
    uint16_t __attribute__((vector_size(2 * WIDE_LANES))) halves;
    memcpy(&halves, place, sizeof halves);
    return (Wide)(__builtin_convertvector(halves, WideBits) << 16);
}

typedef _Float16 Halves __attribute__((vector_size(2 * LANES)));

INLINE Floats load_fp16(const void *place) {
    Halves halves;
    memcpy(&halves, place, sizeof halves);
    return __builtin_convertvector(halves, Floats);
}

INLINE void store_fp16(void *place, Floats x) {
    const Halves halves = __builtin_convertvector(x, Halves);
    memcpy(place, &halves, sizeof halves);
}

// Prefetch these bytes. The address need not be valid.
INLINE void prefetch(uintptr_t address, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch((const void *)(address + (uintptr_t)at));
}

INLINE void prefetch_after(const void *start, int64_t bytes) { prefetch((uintptr_t)start + (uintptr_t)bytes, bytes); }

// The lanes from `at` of an array of `count`, with `filler` past its end.
INLINE Floats load_within(const float *array, int64_t at, int64_t count, float filler) {
    if (at + LANES <= count) return load(array + at);
    Floats x = broadcast(filler);
    for (int lane = 0; at + lane < count; lane++) x[lane] = array[at + lane];
    return x;
}

INLINE void store_within(float *array, int64_t at, int64_t count, Floats x) {
    if (at + LANES <= count) store(array + at, x);
    else for (int lane = 0; at + lane < count; lane++) array[at + lane] = x[lane];
}

// `non_finite` starts as 0, and a lane of it stays NaN once that of any `x` is not finite.
INLINE Floats flag_non_finite(Floats non_finite, Floats x) { return (Floats)((Ints)non_finite | (Ints)(x - x)); }

INLINE float total(Floats x) { return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7])); }

INLINE float reduce_max(Floats x) {
    x = maximum(x, __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3));
    x = maximum(x, __builtin_shufflevector(x, x, 2, 3, 0, 1, 6, 7, 4, 5));
    return x[0] > x[1] ? x[0] : x[1];
}

INLINE Floats neighbours_added(Floats a, Floats b) {
    return __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
           __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

// Lane i is `total(x[i])`.
INLINE Floats totals(const Floats x[LANES]) {
    Floats low = neighbours_added(neighbours_added(x[0], x[1]), neighbours_added(x[2], x[3]));
    Floats high = neighbours_added(neighbours_added(x[4], x[5]), neighbours_added(x[6], x[7]));
    return __builtin_shufflevector(low, high, 0, 1, 2, 3, 8, 9, 10, 11) +
           __builtin_shufflevector(low, high, 4, 5, 6, 7, 12, 13, 14, 15);
}

INLINE float dot(const float *a, const float *b, int64_t count) {
    Floats sum = broadcast(0);
    for (int64_t at = 0; at < count; at += LANES) sum = multiply_add(load(a + at), load(b + at), sum);
    return total(sum);
}

// exp(x) for x <= 0. Small results are flushed to 0, since subnormals are slow to multiply.
INLINE Floats exp_nonpositive(Floats x) {
    Floats shifted = multiply_add(x, broadcast(1.44269504f), broadcast(ROUNDER)), twos = shifted - ROUNDER;
    Floats rest = multiply_add(twos, broadcast(2.12194440e-4f), multiply_add(twos, broadcast(-0.693359375f), x));
    Floats series = multiply_add(rest, broadcast(1.0f / 720), broadcast(1.0f / 120));
    series = multiply_add(multiply_add(multiply_add(series, rest, broadcast(1.0f / 24)), rest, broadcast(1.0f / 6)),
                          rest, broadcast(0.5f));
    series = multiply_add(multiply_add(series, rest, broadcast(1)), rest, broadcast(1));
    Floats power = (Floats)(((Bits)shifted + 127) << 23);
    return blend(x < -60.0f, broadcast(0), series * power);
}
