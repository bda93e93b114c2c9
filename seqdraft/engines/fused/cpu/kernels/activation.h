// The feed-forward layers' activations, each within a few parts in ten million of its definition.
#pragma once
#include "program.h"
#include "vectors.h"

INLINE Floats sigmoid(Floats x) {
    Floats small = decay(-magnitude(x));
    return chosen(x < 0.0f, small, all(1)) / (1.0f + small);
}

// The normal distribution's share below x, by formula 7.1.26 of Abramowitz and Stegun.
INLINE Floats normal_share(Floats x) {
    Floats t = 1.0f / fused(magnitude(x), all(0.3275911f * 0.70710678f), all(1));
    Floats series = fused(fused(t, all(1.061405429f), all(-1.453152027f)), t, all(1.421413741f));
    series = fused(fused(series, t, all(-0.284496736f)), t, all(0.254829592f));
    Floats tail = 0.5f * t * series * decay(-0.5f * x * x);
    return chosen(x < 0.0f, tail, 1.0f - tail);
}

INLINE Floats activated(Floats x, int64_t activation) {
    switch (activation) {
        case RELU: return greater(all(0), x);
        case GELU: return x * normal_share(x);
        case GELU_TANH: return x * sigmoid(1.59576912f * x * fused(x * x, all(0.044715f), all(1)));
        default: return x * sigmoid(x);
    }
}
