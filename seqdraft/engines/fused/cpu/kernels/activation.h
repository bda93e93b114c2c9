// The feed-forward layers' activations, each within a few parts in ten million of its definition.
#pragma once
#include "program.h"
#include "vectors.h"

INLINE Floats sigmoid(Floats x) {
    Floats small = exp_nonpositive(-absolute(x));
    return blend(x < 0.0f, small, broadcast(1)) / (1.0f + small);
}

// The standard normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
INLINE Floats normal_cdf(Floats x) {
    Floats t = 1.0f / multiply_add(absolute(x), broadcast(0.3275911f * 0.70710678f), broadcast(1));
    Floats series =
        multiply_add(multiply_add(t, broadcast(1.061405429f), broadcast(-1.453152027f)), t, broadcast(1.421413741f));
    series = multiply_add(multiply_add(series, t, broadcast(-0.284496736f)), t, broadcast(0.254829592f));
    Floats tail = 0.5f * t * series * exp_nonpositive(-0.5f * x * x);
    return blend(x < 0.0f, tail, 1.0f - tail);
}

INLINE Floats activated(Floats x, int64_t activation) {
    switch (activation) {
        case RELU: return maximum(broadcast(0), x);
        case GELU: return x * normal_cdf(x);
        case GELU_TANH: return x * sigmoid(1.59576912f * x * multiply_add(x * x, broadcast(0.044715f), broadcast(1)));
        default: return x * sigmoid(x);
    }
}
