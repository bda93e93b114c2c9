// A decoder's cross-attention and self-attention. A block takes one head and up to 16 queries of one row. Its warps
// share out the keys, and their states are merged at the end, as in flash decoding.

constexpr int SEGMENT_KEYS = 256;  // keys of a source for one block. Fixed, so that the bits do not depend on the batch

// Cross-attention. Each segment of the source has a thread block, and the last block to finish
// merges the segments' partial softmaxes.
template <int DIM> KERNEL(ATTENTION_THREADS, 2) cross_attention(Attention a) {
    const int segments = ceil_div(a.capacity, SEGMENT_KEYS);
    const int segment = blockIdx.x % segments, tile = blockIdx.x / segments;
    const int head = blockIdx.y, row = blockIdx.z, first_query = tile * a.tile,
              queries = smaller(a.tile, a.length - first_query);
    const int count = keys_in_row(a, row), begin = segment * SEGMENT_KEYS, end = smaller(begin + SEGMENT_KEYS, count);
    const auto read = [&](int first) {
        return read_chunk<DIM>(a, row, head, [&](int key) { return first + key < end ? first + key : -1; });
    };

    launch_dependents();
    Chunk<DIM> chunk = read(begin + warp() * 16);
    for (int key = begin + ATTENTION_WARPS * 16 + thread(); key < end; key += ATTENTION_THREADS) {
        UNROLL for (int channel = 0; channel < DIM; channel += 32) {
            const Int at = (((Int)row * a.capacity + key) * a.heads + head) * DIM + channel;
            a.keys.prefetch(at), a.values.prefetch(at);
        }
    }
    wait_for_dependencies();
    if (begin >= count) return;

    OnlineSoftmax<DIM> softmax(a, row, head, first_query, queries);
    for (int first = begin + warp() * 16; first < end; first += ATTENTION_WARPS * 16) {
        softmax.accumulate(chunk, a.scale, [&](int, int key) { return first + key < end ? 0.f : minus_infinity(); });
        chunk = read(first + ATTENTION_WARPS * 16);
    }
    const auto states = shared<float>(0, ATTENTION_WARPS * a.tile * STATE<DIM>);
    softmax.save(states, warp() * a.tile, queries);
    __syncthreads();

    const int used = ceil_div(count, SEGMENT_KEYS);
    const auto first_partial = [&](int query) {
        return (((Int)row * a.length + first_query + query) * a.heads + head) * segments;
    };
    each_four_channels<DIM>(queries, [&](int query, int channel) {
        const PartialSoftmax merged = merge<DIM>(states, query, a.tile, ATTENTION_WARPS, channel);
        if (used == 1) return write_result<DIM>(a, row, head, first_query + query, channel, merged);
        merged.store<DIM>(a.partials, first_partial(query) + segment, channel);
    });
    if (used == 1 || !last_to_arrive(a.arrivals, ((Int)row * a.heads + head) * ceil_div(a.length, a.tile) + tile, used))
        return;
    each_four_channels<DIM>(queries, [&](int query, int channel) {
        write_result<DIM>(a, row, head, first_query + query, channel,
                          merge<DIM>(a.partials, first_partial(query), 1, used, channel));
    });
}

// Where each of a block's queries finds its keys in the cache, by their position in its own output.
struct VisibleKeys {
    Span<int> furthest;  // [16]: each query's distance to its first key, which is the most keys that it can see
    Span<int> table;     // [queries, positions], by distance
    int positions;

    DEVICE int at(int query, int position) const {
        const int distance = furthest.load(query) - position;
        return distance > 0 ? table.load(query * positions + distance - 1) : -1;
    }

    DEVICE void fill(const Attention& a, Int first_token, int queries) const {
        for (int i = thread(); i < queries * positions; i += ATTENTION_THREADS) table.store(i, -1);
        __syncthreads();
        for (int query = warp(); query < 16; query += ATTENTION_WARPS) {
            int most = 0;
            for (int first = lane() * 4; query < queries && first < a.places; first += 128) {
                const Ints mask = a.attention_mask.load<Ints>((first_token + query) * a.places + first);
                UNROLL for (int i = 0; i < 4; i++) {
                    if (mask.at[i] <= 0 || mask.at[i] > positions) continue;
                    table.store(query * positions + mask.at[i] - 1, first + i);
                    most = larger(most, mask.at[i]);
                }
            }
            most = largest_over<32>(most);
            if (lane() == 0) furthest.store(query, most);
        }
        __syncthreads();
    }

    // A bit for each query that can share `leader`'s chunk of keys: at each of the 16 positions from `first`, the query
    // sees either the same key as `leader` or none.
    DEVICE unsigned agreeing_with(int leader, int first) const {
        bool agrees = true;
        for (int position = first + lane() / 16; position < first + 16; position += 2) {
            const int place = at(lane() % 16, position);
            agrees &= place < 0 || place == at(leader, position);
        }
        const unsigned halves = ballot(agrees);
        return halves & halves >> 16;
    }
};

// A decoder's masked self-attention. Keys are taken in the order of their positions, wherever a tree or a beam
// has put them in the cache. Queries share a chunk as far as their ancestors agree, and are otherwise serialised.
template <int DIM> KERNEL(ATTENTION_THREADS, 2) self_attention(Attention a) {
    const int head = blockIdx.y, row = blockIdx.z, first_query = blockIdx.x * a.tile;
    const int queries = smaller(a.tile, a.length - first_query);
    const VisibleKeys places = {shared<int>(0, 16), shared<int>(64, a.tile * a.positions), a.positions};
    launch_dependents();
    places.fill(a, (Int)row * a.length + first_query, queries);
    wait_for_dependencies();

    OnlineSoftmax<DIM> softmax(a, row, head, first_query, queries);
    const int furthest = lane() < 16 ? places.furthest.load(lane()) : 0;
    for (int first = warp() * 16; unsigned waiting = ballot(furthest > first); first += ATTENTION_WARPS * 16) {
        while (waiting) {
            const int leader = 31 - __clz(waiting);  // in a chain the last query sees the most
            const unsigned served = waiting == 1u << leader ? waiting : waiting & places.agreeing_with(leader, first);
            const auto chunk = read_chunk<DIM>(a, row, head, [&](int key) { return places.at(leader, first + key); });
            softmax.accumulate(chunk, a.scale, [&](int query, int key) {
                if (!(served >> query & 1) || places.at(query, first + key) < 0) return minus_infinity();
                const int own_position = places.furthest.load(query) - 1 - a.ahead;
                return position_bias(a, head, first + key - own_position);
            });
            waiting &= ~served;
        }
    }

    __syncthreads();  // the softmax states reuse the table's shared memory
    const auto states = shared<float>(0, ATTENTION_WARPS * a.tile * STATE<DIM>);
    softmax.save(states, warp() * a.tile, queries);
    __syncthreads();
    each_four_channels<DIM>(queries, [&](int query, int channel) {
        write_result<DIM>(a, row, head, first_query + query, channel,
                          merge<DIM>(states, query, a.tile, ATTENTION_WARPS, channel));
    });
}
