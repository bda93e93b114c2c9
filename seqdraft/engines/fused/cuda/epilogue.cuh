// A linear layer's GEMM epilogue: the bias, and then the residual, the activation or the write to the KV cache.
//
// The GEMM's result has a column for each row of weights. In a gated layer, columns 2n and 2n + 1 are output n's
// gate and value.

// SPLIT splits a fused QKV projection into the queries and the KV cache. ADD adds the result to the fp32 residual.
// ACTIVATE applies the activation, and GATE multiplies each activated gate by its value, as in SwiGLU.
enum EpilogueKind { SPLIT, ADD, ACTIVATE, GATE };
enum Activation { RELU, GELU, GELU_TANH, SILU };

struct Linear {
    Norm norm;  // makes the input, in a kernel with a fused norm
    Span<half> input, weight;
    Span<float> bias;
    Span<float> residual;     // [count, residual_width], added to the product. A narrower residual repeats
    Span<float> sum;          // ADD's result
    Span<half> result;        // ACTIVATE's and GATE's result, or SPLIT's queries
    Span<half> keys, values;  // SPLIT's caches
    Span<Int> starts;         // by row: where SPLIT writes the first key, or the first token that ADD adds anything to
    int count, length, inputs, columns, residual_width, epilogue, activation, capacity, query_width, key_width;
    int tokens_first;  // whether the grid's x counts tiles of tokens and its y tiles of columns, or the reverse
    float scale;
};

DEVICE Floats activate(Floats x, int kind) {
    const auto each = [&](auto function) {
        UNROLL for (int i = 0; i < 4; i++) x.at[i] = function(x.at[i]);
    };
    const auto times_sigmoid = [](float value, float logit) { return __fdividef(value, 1 + fast_exp(-logit)); };
    if (kind == RELU) each([](float v) { return v < 0 ? 0.f : v; });  // a NaN stays a NaN
    else if (kind == SILU) each([&](float v) { return times_sigmoid(v, v); });
    else if (kind == GELU) each([](float v) { return 0.5f * v * (1 + erff(v * 0.70710678f)); });
    else each([&](float v) { return times_sigmoid(v, v * fmaf(v * v, 0.07135481f, 1.59576912f)); });
    return x;
}

// For SPLIT, the token's place among all the rows' keys. For ADD, whether anything is added to the token's residual.
// This takes a division and a load, so a block works it out once for each token.
DEVICE int placement_of(const Linear& a, int token) {
    const int row = token / a.length, in_row = token - row * a.length, start = a.starts ? a.starts.load(row) : 0;
    return a.epilogue == ADD ? in_row >= start : row * a.capacity + start + in_row;
}

// A thread finishes the same four columns for each of its tokens: `first`, `first + stride` and so on. The stride is 1
// except in a head whose vocabulary is no multiple of 4, where rows of logits are not aligned for vector stores.
struct Epilogue {
    const Linear& a;
    const int first, stride, first_in_residual;
    Floats bias = {};

    DEVICE Epilogue(const Linear& a, int first, int stride)
        : a(a), first(first), stride(stride), first_in_residual(a.residual ? first % a.residual_width : 0) {
        if (a.bias && first < a.columns) bias = load_columns(a.bias, 0, first);
    }

    DEVICE bool aligned() const { return a.columns % 4 == 0; }

    // A gated layer's bias and residual have all the gates, and then all the values.
    DEVICE Floats load_columns(Span<float> rows, Int row_start, int column) const {
        if (a.epilogue == GATE) {
            const auto gates = rows.load<FloatPair>(row_start + column / 2);
            const auto values = rows.load<FloatPair>(row_start + (a.columns + column) / 2);
            return {{gates.at[0], values.at[0], gates.at[1], values.at[1]}};
        }
        if (aligned()) return rows.load<Floats>(row_start + column);
        Floats loaded;
        UNROLL for (int i = 0; i < 4; i++)
            loaded.at[i] = rows.load(row_start + smaller(column + i * stride, a.columns - 1));
        return loaded;
    }

    DEVICE Floats load_residual(int token) const {
        return a.residual ? load_columns(a.residual, (Int)token * a.residual_width, first_in_residual) : Floats{};
    }

    template <int KIND> DEVICE void store(int token, int placement, Floats y, Floats residual) const {
        UNROLL for (int i = 0; i < 4 && KIND != ADD; i++)
            y.at[i] += KIND == SPLIT ? bias.at[i] : bias.at[i] + residual.at[i];
        if (KIND == ADD) {
            UNROLL for (int i = 0; i < 4; i++)
                y.at[i] = residual.at[i] + (placement ? fmaf(y.at[i], a.scale, bias.at[i]) : 0.f);
            const Int at = (Int)token * a.columns + first;
            if (aligned()) return a.sum.store(at, y);
            UNROLL for (int i = 0; i < 4; i++)
                if (first + i * stride < a.columns) a.sum.store(at + i * stride, y.at[i]);
        } else if (KIND == SPLIT) {
            const int key = first - a.query_width;
            const Int cached = (Int)placement * a.key_width + key;
            if (key < 0) a.result.store((Int)token * a.query_width + first, scale_to_half(y, 1));
            else if (key < a.key_width) a.keys.store(cached, scale_to_half(y, 1));
            else a.values.store(cached - a.key_width, scale_to_half(y, 1));
        } else if (KIND == ACTIVATE) {
            a.result.store((Int)token * a.columns + first, scale_to_half(activate(y, a.activation), a.scale));
        } else {
            const Floats gates = activate({{y.at[0], y.at[2]}}, a.activation);
            const Halves<2> gated = {{pack(gates.at[0] * a.scale * y.at[1], gates.at[1] * a.scale * y.at[3])}};
            a.result.store(((Int)token * a.columns + first) / 2, gated);
        }
    }
};

// Call `visit(Constant<kind>)`, so that a loop over tokens is compiled for each kind of epilogue by itself.
template <class Visit> DEVICE void with_epilogue_kind(const Linear& a, Visit visit) {
    if (a.epilogue == ADD) visit(Constant<ADD>{});
    else if (a.epilogue == SPLIT) visit(Constant<SPLIT>{});
    else if (a.epilogue == ACTIVATE) visit(Constant<ACTIVATE>{});
    else visit(Constant<GATE>{});
}

// Write a warp's accumulators for 16 columns and 8 tokens into a [tokens, PITCH] array, at `corner`. A PITCH of 4 more
// than a multiple of 16 avoids bank conflicts.
template <int PITCH> DEVICE void store_accumulators(Span<float> array, int corner, const float (&sums)[4]) {
    UNROLL for (int i = 0; i < 2; i++)
        array.store(corner + (quarter() * 2 + i) * PITCH + group() * 2, FloatPair{{sums[i], sums[2 + i]}});
}
