// Embeddings and norms. A warp takes one token, and each lane four neighbouring channels at a time.

constexpr int NORM_WARPS = 4;

struct Embed {
    Span<Int> tokens, positions;  // without `positions`, each row counts from 0
    Span<half> table;
    Span<float> position_table, stream;
    int count, length, width, last_position;
    float scale;
};

PLAIN_KERNEL(32 * NORM_WARPS) embed(Embed a) {
    let_next_start();
    wait_for_previous();
    const int token = blockIdx.x * NORM_WARPS + warp();
    if (token >= a.count) return;
    const Int row = a.tokens.load(token) * a.width;
    const int position = smaller(a.positions ? (int)a.positions.load(token) : token % a.length, a.last_position);

    constexpr int AT_ONCE = 8;  // all the loads come before any store, so that they are in flight together
    for (int first = lane() * 4; first < a.width; first += 128 * AT_ONCE) {
        Halves<4> embedded[AT_ONCE];
        Floats placed[AT_ONCE] = {};
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const int channel = smaller(first + 128 * i, a.width - 4);
            embedded[i] = a.table.load<Halves<4>>(row + channel);
            if (a.position_table) placed[i] = a.position_table.load<Floats>((Int)position * a.width + channel);
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            UNROLL for (int j = 0; j < 4; j++)
                placed[i].at[j] += widen(embedded[i].pair[j / 2] >> 16 * (j % 2)) * a.scale;
            if (first + 128 * i < a.width) a.stream.store((Int)token * a.width + first + 128 * i, placed[i]);
        }
    }
}

// The fp32 stream on its way into a linear layer. Without a `weight` it is only rounded.
struct Norm {
    Span<float> stream, weight, bias;
    Span<float> kept;  // where the result also goes in fp32, before `scale`
    Span<Int> picks;   // [batch, listed]: the rows of the stream to read, counted from `pitch` times the batch row
    int width, centred, length, listed, pitch;
    float epsilon, scale;
};

DEVICE Int row_to_read(const Norm& n, int token) {
    if (!n.picks) return token;
    const int row = token / n.length;
    return (Int)row * n.pitch + n.picks.load(row * n.listed + token % n.length % n.listed);
}

// `weight` and `bias` are the norm's own, or copies in shared memory.
DEVICE void normalise(
    const Norm& n, Span<float> weight, Span<float> bias, int token, bool keep, Span<half> result, Int result_start
) {
    constexpr int AT_ONCE = 4;
    const Int row = row_to_read(n, token) * n.width;
    const auto each_four = [&](auto visit) {
        for (int first = lane() * 4; first < n.width; first += 128 * AT_ONCE) {
            Floats x[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                if (first + 128 * i < n.width) x[i] = n.stream.load<Floats>(row + first + 128 * i);
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                if (first + 128 * i < n.width) visit(first + 128 * i, x[i]);
        }
    };

    float mean = 0, inverse = 1;
    if (n.weight && n.centred) {
        each_four([&](int, Floats x) { mean += (x.at[0] + x.at[1]) + (x.at[2] + x.at[3]); });
        mean = sum_over<32>(mean) / n.width;
    }
    if (n.weight) {
        float squares = 0;
        each_four([&](int, Floats x) {
            UNROLL for (int j = 0; j < 4; j++) squares = fmaf(x.at[j] - mean, x.at[j] - mean, squares);
        });
        inverse = rsqrtf(sum_over<32>(squares) / n.width + n.epsilon);
    }
    each_four([&](int channel, Floats x) {
        if (n.weight) {
            const Floats gain = weight.load<Floats>(channel), shift = n.bias ? bias.load<Floats>(channel) : Floats{};
            UNROLL for (int j = 0; j < 4; j++) x.at[j] = fmaf((x.at[j] - mean) * inverse, gain.at[j], shift.at[j]);
        }
        if (keep && n.kept) n.kept.store((Int)token * n.width + channel, x);
        if (result) result.store(result_start + channel, narrow_four(x, n.scale));
    });
}

struct NormAlone {
    Norm norm;
    Span<half> result;
    int count;
};

PLAIN_KERNEL(32 * NORM_WARPS) norm_alone(NormAlone a) {
    const Norm& n = a.norm;
    let_next_start();
    for (int channel = thread() * 32; channel < n.width; channel += 32 * NORM_WARPS * 32) {
        if (n.weight) n.weight.prefetch(channel);
        if (n.bias) n.bias.prefetch(channel);
    }
    wait_for_previous();
    const int token = blockIdx.x * NORM_WARPS + warp();
    if (token < a.count) normalise(n, n.weight, n.bias, token, true, a.result, (Int)token * n.width);
}
