// For a set with one instruction, `dot_bytes`, that adds four products straight into 32 bits.
#pragma once

typedef Sums Partial;

INLINE int64_t most_dots(UNUSED int bits) { return NO_DOT_LIMIT; }
INLINE Sums to_int32(Partial sums, UNUSED int bits) { return sums; }

INLINE Partial dot4(Partial sums, Sums inputs, Sums weights, UNUSED int bits) {
    return dot_bytes(sums, inputs, weights);
}
