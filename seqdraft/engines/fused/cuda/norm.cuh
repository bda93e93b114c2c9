// Embeddings and norms. A warp takes one token, and each lane four neighbouring channels at a time.

constexpr int NORM_WARPS = 4;

struct Embed {
    Span<Int> tokens, positions;  // without `positions` or `parents`, each row counts from 0
    Span<half> table;             // in fragment order, so that a tied head can share the table
    Span<float> position_table, residual;
    Span<Int> starts;     // [batch]
    Span<int> parents;    // [batch, keys]: for each place in the KV cache, the place of the token before it
    Span<int> attention_mask;  // [batch, length, keys]: the attention mask, as self_attention takes it
    int count, length, width, last_position, keys;
    float scale;
};

// A warp writes a token's row of the attention mask, by walking back through the token's ancestors. The warp takes 32
// cache places at a time, and handles in one iteration each run of places whose parents are the places just before
// them. -> the token's position
DEVICE int write_mask(const Embed& a, int token) {
    const int row = token / a.length;
    int next = smaller((int)a.starts.load(row) + token % a.length, a.keys - 1), visited = 0;
    const auto load_parent = [&](int place) {
        return 0 <= place && place < a.keys ? a.parents.load((Int)row * a.keys + place) : -1;
    };
    int first = (a.keys - 1) / 32 * 32;
    for (int prefetched = load_parent(first + lane()); first >= 0; first -= 32) {
        const int place = first + lane(), parent = prefetched;
        prefetched = load_parent(place - 32);
        const unsigned run_starts = ballot(parent != place - 1) | 1;
        int distance = 0;
        while (next >= first) {
            const int top = next - first, bottom = 31 - __clz(run_starts & 0xffffffff >> (31 - top));
            if (bottom <= lane() && lane() <= top) distance = visited + top - lane() + 1;
            visited += top - bottom + 1;
            next = smaller(shuffle_xor(parent, lane() ^ bottom), first + bottom - 1);
        }
        if (place < a.keys) a.attention_mask.store((Int)token * a.keys + place, distance);
    }
    return visited - 1;
}

PLAIN_KERNEL(32 * NORM_WARPS) embed(Embed a) {
    launch_dependents();
    wait_for_dependencies();
    const int token = blockIdx.x * NORM_WARPS + warp();
    if (token >= a.count) return;
    const int id = a.tokens.load(token);
    const Int first_fragment = (Int)(id / TILE_ROWS) * halves_in_tile(a.width) + id % TILE_ROWS / 2 * 32;
    int position = a.parents ? write_mask(a, token) : a.positions ? (int)a.positions.load(token) : token % a.length;
    position = smaller(position, a.last_position);

    constexpr int AT_ONCE = 8;  // all the loads come before any store, so that the loads are in flight together
    for (int first = lane() * 4; first < a.width; first += 128 * AT_ONCE) {
        Fragment two_rows[AT_ONCE];
        Floats sums[AT_ONCE] = {};
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const int channel = smaller(first + 128 * i, a.width - 4), step = channel / 32 * 2 + channel % 8 / 4;
            two_rows[i] = a.table.load<Fragment>(first_fragment + step * STEP_HALVES + channel % 32 / 8 * 8);
            if (a.position_table) sums[i] = a.position_table.load<Floats>((Int)position * a.width + channel);
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            UNROLL for (int j = 0; j < 4; j++) {
                const unsigned pair = id % 2 ? two_rows[i].pair[j / 2 * 2 + 1] : two_rows[i].pair[j / 2 * 2];
                sums[i].at[j] += to_float(pair >> 16 * (j % 2)) * a.scale;
            }
            if (first + 128 * i < a.width) a.residual.store((Int)token * a.width + first + 128 * i, sums[i]);
        }
    }
}

// LayerNorm or RMSNorm of the fp32 residual, on its way into a linear layer. Without a `weight` the values are only
// rounded to half precision.
struct Norm {
    Span<float> input, weight, bias;
    Span<float> fp32_output;  // where the result also goes in fp32, before `scale`
    // [batch, listed], optional: the input's rows to gather. The indices of batch row b count from b * `pitch`.
    Span<Int> row_indices;
    int width, subtract_mean, length, listed, pitch;
    float epsilon, scale;
};

DEVICE Int row_to_read(const Norm& n, int token) {
    if (!n.row_indices) return token;
    const int row = token / n.length;
    return (Int)row * n.pitch + n.row_indices.load(row * n.listed + token % n.length % n.listed);
}

// Copy the norm's weight and then its bias into shared memory. A kernel does this before it waits for its input.
DEVICE Span<float> stage_parameters(const Norm& n, int first_byte, int threads) {
    const auto parameters = shared<float>(first_byte, 2 * n.width);
    if (!n.weight) return parameters;
    for (int channel = thread() * 4; channel < n.width; channel += threads * 4) {
        parameters.store(channel, n.weight.load<Floats>(channel));
        parameters.store(n.width + channel, n.bias ? n.bias.load<Floats>(channel) : Floats{});
    }
    __syncthreads();
    return parameters;
}

// `result` is the token's own row, if a result in half precision is wanted. `keep` asks for `fp32_output` too.
DEVICE void normalise(const Norm& n, Span<float> parameters, int token, bool keep, Span<half> result) {
    constexpr int HELD = 8;  // the first 1,024 channels stay in registers through all three passes
    const Int row = row_to_read(n, token) * n.width;
    Floats held[HELD];
    UNROLL for (int i = 0; i < HELD; i++)
        if (lane() * 4 + 128 * i < n.width) held[i] = n.input.load<Floats>(row + lane() * 4 + 128 * i);
    const auto each_four = [&](auto visit) {
        UNROLL for (int i = 0; i < HELD; i++)
            if (lane() * 4 + 128 * i < n.width) visit(lane() * 4 + 128 * i, held[i]);
        _Pragma("unroll 2") for (int channel = lane() * 4 + 128 * HELD; channel < n.width; channel += 128)
            visit(channel, n.input.load<Floats>(row + channel));
    };

    float mean = 0, inverse_deviation = 1;
    if (n.weight && n.subtract_mean) {
        each_four([&](int, Floats x) { mean += (x.at[0] + x.at[1]) + (x.at[2] + x.at[3]); });
        mean = __fdividef(sum_over<32>(mean), n.width);
    }
    if (n.weight) {
        float squares = 0;
        each_four([&](int, Floats x) {
            UNROLL for (int j = 0; j < 4; j++) squares = fmaf(x.at[j] - mean, x.at[j] - mean, squares);
        });
        inverse_deviation = rsqrtf(__fdividef(sum_over<32>(squares), n.width) + n.epsilon);
    }
    each_four([&](int channel, Floats x) {
        if (n.weight) {
            const Floats weight = parameters.load<Floats>(channel), bias = parameters.load<Floats>(n.width + channel);
            UNROLL for (int j = 0; j < 4; j++)
                x.at[j] = fmaf((x.at[j] - mean) * inverse_deviation, weight.at[j], bias.at[j]);
        }
        if (keep && n.fp32_output) n.fp32_output.store((Int)token * n.width + channel, x);
        if (result) result.store(channel, scale_to_half(x, n.scale));
    });
}

struct NormAlone {
    Norm norm;
    Span<half> result;
    int count;
};

PLAIN_KERNEL(32 * NORM_WARPS) norm_alone(NormAlone a) {
    launch_dependents();
    const auto parameters = stage_parameters(a.norm, 0, 32 * NORM_WARPS);
    wait_for_dependencies();
    const int token = blockIdx.x * NORM_WARPS + warp();
    if (token >= a.count) return;
    normalise(a.norm, parameters, token, true, a.result ? a.result.from((Int)token * a.norm.width) : a.result);
}
