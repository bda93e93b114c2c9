// What follows the logits: the argmax, the logits processors, and the top k.
// `processed_argmax` and `scores` do what the graphs of those names in export/graphs/heads.py do.
//
// The grid is [tokens, segments of the vocabulary]. Each block summarises its segment, and the last of a token's blocks
// to arrive merges the summaries.

constexpr int SEGMENT_IDS = 8192;  // fixed, so that the order of a sum does not depend on the batch

// A token's logits, split into segments of the vocabulary, and the buffers for the segments' summaries.
struct SegmentedLogits {
    Span<float> logits;      // [tokens, size]
    Span<Rank> candidates;   // [tokens, wanted, segments]: each segment's best ids
    Span<float> log_totals;  // [tokens, 2, segments]: log-sum-exps of each segment
    Span<unsigned> arrivals;
    int size, wanted;

    DEVICE Int token() const { return blockIdx.x; }
    DEVICE int segments() const { return ceil_div(size, SEGMENT_IDS); }
    DEVICE int first_id() const { return blockIdx.y * SEGMENT_IDS; }
    DEVICE float logit(int id) const { return logits.load(token() * size + id); }
    DEVICE bool is_last_block() const { return last_to_arrive(arrivals, token(), segments()); }

    // `visit(id, logit)`, for each id in this block's segment.
    template <class Visit> DEVICE void each_in_segment(Visit visit) const {
        each_value(logits, token() * size + first_id(), smaller(SEGMENT_IDS, size - first_id()),
                   [&](int index, float logit) { visit(first_id() + index, logit); });
    }

    DEVICE void set_candidate(int place, Rank rank) const {
        candidates.store((token() * wanted + place) * segments() + blockIdx.y, rank);
    }

    // The segments' best candidates come first, which gives `best_ranks` a high threshold.
    template <class Visit> DEVICE void each_candidate(Visit visit) const {
        const int count = wanted * segments();
        NO_UNROLL for (int i = thread(); i < count; i += HEAD_THREADS)
            if (const Rank rank = candidates.load(token() * count + i)) visit(rank);
    }

    DEVICE void set_log_total(int which, const LogSumExp& own) const {
        const float log_total = own.in_block();
        if (thread() == 0) log_totals.store((token() * 2 + which) * segments() + blockIdx.y, log_total);
    }

    // This thread's part of the segments' log-sum-exps, each minus `offset`.
    DEVICE LogSumExp merge_log_totals(int which, float offset) const {
        LogSumExp merged;
        NO_UNROLL for (int segment = thread(); segment < segments(); segment += HEAD_THREADS)
            merged.add(log_totals.load((token() * 2 + which) * segments() + segment) - offset);
        return merged;
    }
};

struct Argmax {
    SegmentedLogits vocabulary;
    Span<Int> ids;
    Span<bool> not_finite;
};

PLAIN_KERNEL(HEAD_THREADS) argmax(Argmax a) {
    constexpr Rank NOT_FINITE = ~Rank{0};  // above every other, with the index 0
    const SegmentedLogits& v = a.vocabulary;
    launch_dependents();
    wait_for_dependencies();
    Rank best = 0;
    v.each_in_segment([&](int id, float logit) {
        best = larger(best, fabsf(logit) < 3e38f ? rank_of(logit, id) : NOT_FINITE);
    });
    best = largest_in_block(best);
    if (thread() == 0) v.set_candidate(0, best);
    if (!v.is_last_block() || warp() > 0) return;

    for (int segment = lane(); segment < v.segments(); segment += 32)
        best = larger(best, v.candidates.load(v.token() * v.segments() + segment));
    best = largest_over<32>(best);
    if (thread() == 0) a.ids.store(v.token(), Int{index_of(best)}), a.not_finite.store(v.token(), best == NOT_FINITE);
}

// The biases and repetition penalties that the host has listed for each token, and Whisper's timestamp state.
struct LogitEditLists {
    Span<Int> ids;  // [tokens, count]
    Span<float> biases, penalties;
    Span<Int> timestamps;  // for speech: [tokens, TIMESTAMP_FIELDS]
    int count;
};

// The state of Whisper's timestamp rules, as bundle/graphs.py describes it.
enum Phase { OPENING, IN_TEXT, CLOSED, OPENED };
enum TimestampField { PHASE, LATEST, TEXT_END, FIRST_TIME, OPENING_END, TIMES_END, TIMESTAMP_FIELDS };
constexpr int NEVER = 1 << 30;
enum LogTotalOf { PLAIN_IDS, ALL_IDS };

// One token's scores after the logits processors. The logits themselves stay as they are.
//
// Most ids are plain: neither edited nor allowed timestamps. Each segment ranks its own plain ids. The scores of the
// few other ids can depend on the whole vocabulary, so the last block computes those scores.
struct Processors {
    const SegmentedLogits& v;
    const LogitEditLists& edits;
    int text_start = 0, text_end = NEVER, time_start = 0, time_end = 0, added_start = NEVER;  // the allowed ids
    float log_total = 0;       // subtracted from every logit, to give log-probabilities
    bool on_logprobs = false;  // whether penalties apply to log-probabilities, as in beam search

    DEVICE Processors(const SegmentedLogits& v, const LogitEditLists& edits) : v(v), edits(edits) {
        if (!edits.timestamps) return;
        const int phase = timestamp(PHASE), first = timestamp(FIRST_TIME), end = timestamp(TIMES_END);
        text_start = phase == CLOSED ? timestamp(TEXT_END) : 0, text_end = phase == OPENING ? 0 : first - 1;
        time_start = phase == OPENING ? first : phase == OPENED ? end : timestamp(LATEST) + (phase == IN_TEXT);
        time_end = larger(time_start, smaller(v.size, phase == OPENING ? timestamp(OPENING_END) : end));
        added_start = phase == IN_TEXT || phase == OPENED ? end : NEVER;
    }

    DEVICE int timestamp(int field) const { return edits.timestamps.load(v.token() * TIMESTAMP_FIELDS + field); }
    DEVICE Int first_edit() const { return v.token() * edits.count; }
    DEVICE float logprob(int id) const { return v.logit(id) - log_total; }
    DEVICE bool is_time(int id) const { return time_start <= id && id < time_end; }
    DEVICE bool allows_text() const { return text_start < text_end || added_start < NEVER; }

    DEVICE float masked(int id, float score) const {
        return (text_start <= id && id < text_end) || is_time(id) || id >= added_start ? score : minus_infinity();
    }

    // A bit for each of `count` ids from `first`, set if the id is edited.
    DEVICE Bitset edited_among(int first, int count) const {
        const Bitset edited(RANKING_BYTES, count);
        NO_UNROLL for (int i = thread(); i < edits.count; i += HEAD_THREADS) {
            const int index = edits.ids.load(first_edit() + i) - first;
            if (0 <= index && index < count) edited.set(index);
        }
        __syncthreads();
        return edited;
    }

    // `visit(id, score)` for each plain id of this block's segment. `edited` is the segment's bitset.
    template <class Visit> DEVICE void each_plain(const Bitset& edited, Visit visit) const {
        v.each_in_segment([&](int id, float logit) {
            if (!edited.has(id - v.first_id()) && !is_time(id)) visit(id, masked(id, logit));
        });
    }

    // The remaining methods are for the last block, where `edited` is the bitset of the allowed timestamps.
    template <class Visit> DEVICE void each_edited_or_time(const Bitset& edited, Visit visit) const {
        NO_UNROLL for (int id = time_start + thread(); id < time_end; id += HEAD_THREADS)
            if (!edited.has(id - time_start)) visit(id, logprob(id));
        NO_UNROLL for (Int i = first_edit() + thread(); i < first_edit() + edits.count; i += HEAD_THREADS) {
            const int id = edits.ids.load(i);
            if (i > first_edit() && edits.ids.load(i - 1) == id) continue;  // padding
            const float basis = on_logprobs ? logprob(id) : v.logit(id);
            const float biased = basis + edits.biases.load(i), penalty = edits.penalties.load(i);
            const float penalised = biased < 0 ? biased * penalty : __fdividef(biased, penalty);
            visit(id, masked(id, penalised + (logprob(id) - basis)));
        }
    }

    // Every id that could be among the best.
    template <class Visit> DEVICE void each_contender(const Bitset& edited, Visit visit) const {
        v.each_candidate([&](Rank rank) { visit(index_of(rank), masked(index_of(rank), score_of(rank) - log_total)); });
        each_edited_or_time(edited, visit);
    }

    // If the timestamps together are likelier than any text, only timestamps remain. -> the timestamps' bitset
    DEVICE Bitset apply_timestamp_rule() {
        if (time_start == time_end) return {};
        const Bitset edited = edited_among(time_start, time_end - time_start);
        LogSumExp times;
        float best_text = minus_infinity();
        each_contender(edited, [&](int id, float score) {
            if (is_time(id)) times.add(score);
            else best_text = fmaxf(best_text, score);
        });
        if (times.in_block() > largest_in_block(best_text)) text_end = 0, added_start = NEVER;
        return edited;
    }

    // The log-sum-exp of all the scores.
    DEVICE float log_allowed(const Bitset& edited) const {
        LogSumExp allowed = allows_text() ? v.merge_log_totals(PLAIN_IDS, log_total) : LogSumExp{};
        each_edited_or_time(edited, [&](int, float score) { allowed.add(score); });
        return allowed.in_block();
    }
};

// The two best of the ranks that a thread, or with `in_block` the whole block, has seen.
struct TopTwo {
    Rank best = 0, second = 0;

    DEVICE void add(Rank rank) { second = larger(second, smaller(best, rank)), best = larger(best, rank); }

    DEVICE TopTwo in_block(bool with_second) const {
        const Rank overall = largest_in_block(best);
        return {overall, with_second ? largest_in_block(best == overall ? second : best) : 0};
    }
};

struct ProcessedArgmax {
    SegmentedLogits vocabulary;  // with `wanted` equal to 2
    LogitEditLists edits;
    Span<Int> ids, next_timestamps;
    Span<float> logprobs, margins;  // the best id's log-probability among those allowed, and its lead over the next
};

PLAIN_KERNEL(HEAD_THREADS) processed_argmax(ProcessedArgmax a) {
    const SegmentedLogits& v = a.vocabulary;
    launch_dependents();
    wait_for_dependencies();
    Processors processors(v, a.edits);
    TopTwo top;
    LogSumExp plain;
    processors.each_plain(processors.edited_among(v.first_id(), SEGMENT_IDS), [&](int id, float score) {
        top.add(rank_of(score, id));
        if (a.logprobs) plain.add(score);
    });
    top = top.in_block(bool(a.logprobs));
    if (thread() == 0) v.set_candidate(0, top.best), v.set_candidate(1, top.second);
    if (a.logprobs) v.set_log_total(PLAIN_IDS, plain);
    if (!v.is_last_block()) return;

    const Bitset edited = processors.apply_timestamp_rule();
    top = {};
    processors.each_contender(edited, [&](int id, float score) { top.add(rank_of(score, id)); });
    top = top.in_block(bool(a.logprobs));
    const int id = index_of(top.best);
    if (thread() == 0) a.ids.store(v.token(), Int{id});
    if (!a.logprobs) return;

    const float log_allowed = processors.log_allowed(edited);
    if (thread() == 0) a.logprobs.store(v.token(), score_of(top.best) - log_allowed);
    if (thread() == 0) a.margins.store(v.token(), score_of(top.best) - score_of(top.second));
    if (!a.next_timestamps || thread() >= TIMESTAMP_FIELDS) return;
    const bool is_time = processors.timestamp(FIRST_TIME) <= id && id < processors.timestamp(TIMES_END);
    int field = processors.timestamp(thread());
    if (thread() == PHASE) field = !is_time ? IN_TEXT : field == IN_TEXT ? CLOSED : OPENED;
    if (thread() == LATEST && is_time) field = id;
    a.next_timestamps.store(v.token() * TIMESTAMP_FIELDS + thread(), Int{field});
}

struct Scores {
    SegmentedLogits vocabulary;
    LogitEditLists edits;
    Span<Int> targets, top_k_index;
    Span<bool> beams, tied;
    Span<int> top_ids;
    Span<float> top_scores, top_logprobs, target_logprobs, mass;
};

PLAIN_KERNEL(HEAD_THREADS) scores(Scores a) {
    const SegmentedLogits& v = a.vocabulary;
    launch_dependents();
    wait_for_dependencies();
    Processors processors(v, a.edits);
    const Bitset edited_here = processors.edited_among(v.first_id(), SEGMENT_IDS);
    LogSumExp all, plain;
    v.each_in_segment([&](int, float logit) { all.add(logit); });
    processors.each_plain(edited_here, [&](int, float score) { plain.add(score); });
    v.set_log_total(ALL_IDS, all), v.set_log_total(PLAIN_IDS, plain);
    auto best = best_ranks(v.wanted, [&](auto visit) {
        processors.each_plain(edited_here, [&](int id, float score) { visit(rank_of(score, id)); });
    });
    if (thread() < v.wanted) v.set_candidate(thread(), best.load(thread()));
    if (!v.is_last_block()) return;

    const int token = blockIdx.x;
    processors.log_total = v.merge_log_totals(ALL_IDS, 0).in_block(), processors.on_logprobs = a.beams.load(token);
    const Bitset edited = processors.apply_timestamp_rule();
    const float mass = fast_exp(processors.log_allowed(edited));
    if (thread() == 0) a.mass.store(token, mass);
    best = best_ranks(v.wanted, [&](auto visit) {
        processors.each_contender(edited, [&](int id, float score) { visit(rank_of(score, id)); });
    });
    if (thread() < v.wanted) {
        const Rank rank = best.load(thread());
        a.top_ids.store(v.token() * v.wanted + thread(), index_of(rank));
        a.top_scores.store(v.token() * v.wanted + thread(), score_of(rank));
        a.top_logprobs.store(v.token() * v.wanted + thread(), processors.logprob(index_of(rank)));
    }
    if (thread() > 0) return;
    a.target_logprobs.store(token, processors.logprob(a.targets.load(token)));
    a.tied.store(token, score_of(best.load(a.top_k_index.load(token))) == score_of(best.load(v.wanted - 1)));
}
