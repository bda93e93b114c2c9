// What the kernels of attention share: a running softmax of 16 queries over chunks of 16 keys, on tensor cores.

constexpr int ATTENTION_WARPS = 4, ATTENTION_THREADS = 32 * ATTENTION_WARPS;

struct Attention {
    Span<half> queries, result;  // [batch, length, heads * DIM]
    Span<half> keys, values;     // [batch, capacity, heads * DIM]
    Span<float> bias;            // [heads, 2 * reach + 1], by the key's position less the query's
    Span<Int> counts;            // [batch]: how many keys each row has
    Span<int> distances;         // [batch, length, places], as the decoder's graph takes them
    Span<float> partials;        // each segment's result, where a source has several
    Span<unsigned> arrivals;
    int length, capacity, heads, reach;
    int tile;                      // the queries that a block takes
    int places, ahead, positions;  // for the past: the size of `distances`, its offset, and the most keys that one sees
    float scale;
};

DEVICE float position_bias(const Attention& a, int head, int key_less_query) {
    if (!a.bias) return 0;
    return a.bias.load(head * (2 * a.reach + 1) + a.reach + larger(-a.reach, smaller(key_less_query, a.reach)));
}

// Which of a chunk's 16 keys is this lane's i-th, of the 4 that it scores for each of its queries.
DEVICE int scored_key(int i) { return i / 2 * 8 + quarter() * 2 + i % 2; }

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

// A query's softmax so far is DIM sums of values, then the largest score and the sum of the shares.
template <int DIM> constexpr int STATE = DIM + 4;

// Each lane has a part in two queries: `group` and `group + 8`.
template <int DIM> struct Softmax {
    Halves<8> queries[2][DIM / 32] = {};
    float largest[2] = {LOWEST, LOWEST}, total[2] = {}, mixed[DIM / 8][4] = {};

    DEVICE void read_queries(const Attention& a, int row, int head, int first, int count) {
        UNROLL for (int i = 0; i < 2 * (DIM / 32); i++) {
            const int query = i % 2 * 8 + group(), part = i / 2;
            const Int start = (((Int)row * a.length + first + query) * a.heads + head) * DIM;
            if (query < count) queries[i % 2][part] = a.queries.load<Halves<8>>(start + part * 32 + quarter() * 8);
        }
    }

    // `bias_of(query, key)` is added to a score, or is LOWEST to hide the key. Hidden keys change no bit of the result.
    template <class Bias> DEVICE void absorb(const Chunk<DIM>& chunk, float scale, Bias bias_of) {
        float products[2][4] = {};
        UNROLL for (int i = 0; i < 2 * (DIM / 32); i++)
            multiply_32(products[i % 2], queries[0][i / 2], queries[1][i / 2], chunk.keys[i % 2][i / 2]);

        unsigned shares[2][2];
        UNROLL for (int q = 0; q < 2; q++) {
            float scores[4], best = largest[q];
            UNROLL for (int i = 0; i < 4; i++) {
                const float bias = bias_of(q * 8 + group(), scored_key(i));
                scores[i] = bias == LOWEST ? LOWEST : fmaf(products[i / 2][q * 2 + i % 2], scale, bias);
                best = fmaxf(best, scores[i]);
            }
            best = largest_over<4>(best);
            const float kept = exponential(largest[q] - best);
            largest[q] = best, total[q] *= kept;
            UNROLL for (int i = 0; i < 4; i++) {
                scores[i] = scores[i] == LOWEST ? 0.f : exponential(scores[i] - best);
                total[q] += scores[i];
            }
            shares[q][0] = pack(scores[0], scores[1]), shares[q][1] = pack(scores[2], scores[3]);
            UNROLL for (int i = 0; i < DIM / 4; i++) mixed[i / 2][q * 2 + i % 2] *= kept;
        }

        UNROLL for (int d = 0; d < DIM / 8; d++) {  // column n of this product is channel n * DIM / 8 + d
            const auto two_keys = [&](int i) {
                return __byte_perm(chunk.values[i].pair[d / 2], chunk.values[i + 1].pair[d / 2],
                                   d % 2 ? 0x7632 : 0x5410);
            };
            multiply(mixed[d], shares[0][0], shares[1][0], shares[0][1], shares[1][1], two_keys(0), two_keys(2));
        }
    }

    // Write the first `count` queries' states, from state number `first`.
    DEVICE void save(Span<float> states, int first, int count) {
        UNROLL for (int q = 0; q < 2; q++) {
            const float sum = sum_over<4>(total[q]);
            const int query = q * 8 + group(), start = (first + query) * STATE<DIM>;
            if (query >= count) continue;
            UNROLL for (int i = 0; i < DIM / 4; i += 4) {
                const int c = q * 2 + i / (DIM / 8), d = i % (DIM / 8);
                states.store(start + quarter() * (DIM / 4) + i,
                             Floats{{mixed[d][c], mixed[d + 1][c], mixed[d + 2][c], mixed[d + 3][c]}});
            }
            if (quarter() == 0) states.store(start + DIM, Floats{{largest[q], sum}});
        }
    }
};

// Four channels of one query's softmax.
struct Merged {
    Floats mixed;
    float largest, total;
};

// Join `count` states of one query, in order. They are the states numbered `first`, `first + stride` and so on.
template <int DIM> DEVICE Merged merge(Span<float> states, Int first, int stride, int count, int channel) {
    const auto start = [&](int i) { return (first + (Int)i * stride) * STATE<DIM>; };
    Merged merged = {{}, LOWEST, 0};
    _Pragma("unroll 4") for (int i = 0; i < count; i++)
        merged.largest = fmaxf(merged.largest, states.load(start(i) + DIM));
    _Pragma("unroll 4") for (int i = 0; i < count; i++) {
        const Floats mixed = states.load<Floats>(start(i) + channel), summary = states.load<Floats>(start(i) + DIM);
        const float kept = exponential(summary.at[0] - merged.largest);
        merged.total = fmaf(summary.at[1], kept, merged.total);
        UNROLL for (int j = 0; j < 4; j++) merged.mixed.at[j] = fmaf(mixed.at[j], kept, merged.mixed.at[j]);
    }
    return merged;
}

// The block's threads share out `count` queries, four channels at a time.
template <int DIM, class Visit> DEVICE void each_four_channels(int count, Visit visit) {
    for (int item = thread(); item < count * (DIM / 4); item += ATTENTION_THREADS)
        visit(item / (DIM / 4), item % (DIM / 4) * 4);
}

template <int DIM>
DEVICE void write_result(const Attention& a, int row, int head, int query, int channel, Merged merged) {
    const Int start = (((Int)row * a.length + query) * a.heads + head) * DIM;
    a.result.store(start + channel, narrow_four(merged.mixed, merged.total == 0 ? 0.f : 1 / merged.total));
}
