// What the kernels of attention share: an online softmax of 16 queries over chunks of 16 keys, on tensor cores.
// Scores are in base 2, so that each exponential is one instruction.

constexpr int ATTENTION_WARPS = 4, ATTENTION_THREADS = 32 * ATTENTION_WARPS;

struct Attention {
    Span<half> queries, result;  // [batch, length, heads * DIM]
    Span<half> keys, values;     // [batch, capacity, heads * DIM]
    Span<float> bias;            // [heads, 2 * reach + 1], by the key's position minus the query's
    Span<Int> counts;            // [batch]: how many keys each row has
    Span<int> attention_mask;    // [batch, length, places]: 0 for a masked key, or else 1 + `ahead` + its distance
    Span<float> partials;        // each segment's result, where a source has several
    Span<unsigned> arrivals;     // the counters of `last_to_arrive`
    int length, capacity, heads, reach;
    int tile;                      // the queries that a block takes
    // Self-attention only: the mask's width, the offset in its values, and the most keys that a query sees.
    int places, ahead, positions;
    float scale;                   // of the dot products, times LOG2_E
};

DEVICE float position_bias(const Attention& a, int head, int relative_position) {
    if (!a.bias) return 0;
    const int clamped = larger(-a.reach, smaller(relative_position, a.reach));
    return LOG2_E * a.bias.load(head * (2 * a.reach + 1) + a.reach + clamped);
}

// Which of a chunk's 16 keys is this lane's i-th, of the 4 that it scores for each of its queries.
DEVICE int scored_key(int i) { return i / 2 * 8 + quarter() * 2 + i % 2; }

DEVICE int keys_in_row(const Attention& a, int row) { return larger(1, smaller((int)a.counts.load(row), a.capacity)); }

template <int DIM> struct Chunk {
    Halves<8> keys[2][DIM / 32];
    Halves<DIM / 8> values[4];
};

// `place_of(key)` is where one of the chunk's keys lies in the row's cache, or negative if there is no such key.
template <int DIM, class Place> DEVICE Chunk<DIM> read_chunk(const Attention& a, int row, int head, Place place_of) {
    const auto start = [&](int place) { return (((Int)row * a.capacity + place) * a.heads + head) * DIM; };
    Chunk<DIM> chunk = {};
    UNROLL for (int k = 0; k < 2; k++) {
        const int place = place_of(k * 8 + group());
        UNROLL for (int part = 0; part < DIM / 32; part++)
            if (place >= 0) chunk.keys[k][part] = a.keys.load<Halves<8>>(start(place) + part * 32 + quarter() * 8);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        const int place = place_of(scored_key(i));
        if (place >= 0) chunk.values[i] = a.values.load<Halves<DIM / 8>>(start(place) + group() * (DIM / 8));
    }
    return chunk;
}

// The scores of 16 queries for CHUNKS chunks of keys. Each lane has a part in two queries: `group` and `group + 8`.
template <int CHUNKS> struct ScoreTile {
    float at[2 * CHUNKS][4] = {};

    // Replace each score by `function(score, query, key)`. A key that is masked with minus infinity changes no bit of
    // the result.
    template <class Function> DEVICE void transform(Function function) {
        UNROLL for (int i = 0; i < 8 * CHUNKS; i++)
            at[i / 4][i % 4] = function(at[i / 4][i % 4], i % 4 / 2 * 8 + group(), i / 4 * 8 + quarter() * 2 + i % 2);
    }
};

// A query's online softmax state is DIM weighted sums of values, the running maximum, and the sum of the exponentials.
template <int DIM> constexpr int STATE = DIM + 4;

// Four channels of one query's state.
struct PartialSoftmax {
    Floats output;
    float largest, total;

    template <int DIM> DEVICE void store(Span<float> states, Int index, int channel) const {
        states.store(index * STATE<DIM> + channel, output);
        if (channel == 0) states.store(index * STATE<DIM> + DIM, Floats{{largest, total}});
    }
};

template <int DIM> struct OnlineSoftmax {
    Fragment queries[DIM / 16];
    float largest[2] = {LOWEST, LOWEST}, total[2] = {}, output[DIM / 8][4] = {};

    DEVICE OnlineSoftmax(const Attention& a, int row, int head, int first_query, int count) {
        UNROLL for (int i = 0; i < 2 * (DIM / 32); i++) {
            const int side = i % 2, query = side * 8 + group(), part = i / 2;
            const Int start = (((Int)row * a.length + first_query + query) * a.heads + head) * DIM;
            Halves<8> loaded = {};
            if (query < count) loaded = a.queries.load<Halves<8>>(start + part * 32 + quarter() * 8);
            UNROLL for (int j = 0; j < 4; j++) queries[2 * part + j / 2].pair[j % 2 * 2 + side] = loaded.pair[j];
        }
    }

    // `key_of(i, part)` is the lane's share of 32 channels of key `8 * i + group`.
    template <int CHUNKS, class Keys> DEVICE ScoreTile<CHUNKS> dot_products(Keys key_of) const {
        ScoreTile<CHUNKS> scores;
        UNROLL for (int part = 0; part < DIM / 32; part++) {
            UNROLL for (int i = 0; i < 2 * CHUNKS; i++) {
                const Halves<8> key = key_of(i, part);
                UNROLL for (int step = 0; step < 2; step++) mma_step(scores.at[i], queries[2 * part + step], key, step);
            }
        }
        return scores;
    }

    // `add_values(chunk, weights)` adds the product of a chunk's weights and its values to `output`.
    template <int CHUNKS, class Add> DEVICE void accumulate(ScoreTile<CHUNKS> scores, Add add_values) {
        UNROLL for (int q = 0; q < 2; q++) {
            float best = largest[q];
            UNROLL for (int i = 0; i < 4 * CHUNKS; i++) best = fmaxf(best, scores.at[i / 2][q * 2 + i % 2]);
            best = largest_over<4>(best);
            const float rescale = fast_exp2(largest[q] - best);
            largest[q] = best, total[q] *= rescale;
            UNROLL for (int i = 0; i < 4 * CHUNKS; i++) {
                float& score = scores.at[i / 2][q * 2 + i % 2];
                total[q] += score = fast_exp2(score - best);
            }
            UNROLL for (int i = 0; i < DIM / 4; i++) output[i / 2][q * 2 + i % 2] *= rescale;
        }

        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
            Fragment weights;
            UNROLL for (int i = 0; i < 4; i++) {
                const float* two = &scores.at[2 * chunk + i / 2][i % 2 * 2];
                weights.pair[i] = pack(two[0], two[1]);
            }
            add_values(chunk, weights);
        }
    }

    // One chunk from registers. `bias_of(query, key)` is added to a score.
    template <class Bias> DEVICE void accumulate(const Chunk<DIM>& chunk, float scale, Bias bias_of) {
        auto scores = dot_products<1>([&](int i, int part) { return chunk.keys[i][part]; });
        scores.transform([&](float score, int query, int key) { return fmaf(score, scale, bias_of(query, key)); });
        accumulate(scores, [&](int, const Fragment& weights) {
            UNROLL for (int d = 0; d < DIM / 8; d++) {  // column n of this product is channel n * DIM / 8 + d
                const auto two_keys = [&](int i) {
                    const unsigned halves = d % 2 ? 0x7632 : 0x5410;  // the upper or the lower half of each word
                    return __byte_perm(chunk.values[i].pair[d / 2], chunk.values[i + 1].pair[d / 2], halves);
                };
                mma_step(output[d], weights, {{two_keys(0), two_keys(2)}}, 0);
            }
        });
    }

    // Store the first `count` queries' states from index `first`. `output` must come from the `accumulate` that takes a
    // Chunk.
    DEVICE void save(Span<float> states, int first, int count) const {
        UNROLL for (int q = 0; q < 2; q++) {
            const float sum = sum_over<4>(total[q]);
            if (q * 8 + group() >= count) continue;
            UNROLL for (int i = 0; i < DIM / 4; i += 4) {
                const int c = q * 2 + i / (DIM / 8), d = i % (DIM / 8);
                const Floats four = {{output[d][c], output[d + 1][c], output[d + 2][c], output[d + 3][c]}};
                const PartialSoftmax state = {four, largest[q], sum};
                state.store<DIM>(states, first + q * 8 + group(), quarter() * (DIM / 4) + i);
            }
        }
    }
};

// Join `count` states of one query, in order. They are the states numbered `first`, `first + stride` and so on.
template <int DIM> DEVICE PartialSoftmax merge(Span<float> states, Int first, int stride, int count, int channel) {
    const auto start = [&](int i) { return (first + (Int)i * stride) * STATE<DIM>; };
    PartialSoftmax merged = {{}, LOWEST, 0};
    _Pragma("unroll 4") for (int i = 0; i < count; i++)
        merged.largest = fmaxf(merged.largest, states.load(start(i) + DIM));
    _Pragma("unroll 4") for (int i = 0; i < count; i++) {
        const Floats output = states.load<Floats>(start(i) + channel), summary = states.load<Floats>(start(i) + DIM);
        const float rescale = fast_exp2(summary.at[0] - merged.largest);
        merged.total = fmaf(summary.at[1], rescale, merged.total);
        UNROLL for (int j = 0; j < 4; j++) merged.output.at[j] = fmaf(output.at[j], rescale, merged.output.at[j]);
    }
    return merged;
}

// The block's threads share out `count` queries, four channels at a time.
template <int DIM, class Visit> DEVICE void each_four_channels(int count, Visit visit) {
    for (int item = thread(); item < count * (DIM / 4); item += ATTENTION_THREADS)
        visit(item / (DIM / 4), item % (DIM / 4) * 4);
}

template <int DIM>
DEVICE void write_result(const Attention& a, int row, int head, int query, int channel, PartialSoftmax merged) {
    const Int start = (((Int)row * a.length + query) * a.heads + head) * DIM;
    const float inverse_total = merged.total == 0 ? 0.f : __fdividef(1, merged.total);
    a.result.store(start + channel, scale_to_half(merged.output, inverse_total));
}
