// What follows the logits: the best id, the generation rules, and the best few scores. A block takes one token.
// Each does what the graph of the same name in export/graphs/heads.py does.

struct Choose {
    Span<float> logits;
    Span<Int> ids;
    Span<bool> not_finite;
    int vocabulary;
};

PLAIN_KERNEL(HEAD_THREADS) choose(Choose a) {
    constexpr Rank NOT_FINITE = ~Rank{0};  // above every other, with the index 0
    let_next_start();
    wait_for_previous();
    Rank best = 0;
    each_value(a.logits, (Int)blockIdx.x * a.vocabulary, a.vocabulary, [&](int id, float logit) {
        best = larger(best, fabsf(logit) < 3e38f ? rank_of(logit, id) : NOT_FINITE);
    });
    best = largest_in_block(best);
    if (thread() == 0) a.ids.store(blockIdx.x, Int{index_of(best)}), a.not_finite.store(blockIdx.x, best == NOT_FINITE);
}

struct Edits {
    Span<float> logits;
    Span<Int> ids;
    Span<float> biases, penalties;
    Span<Int> timestamps;  // for speech: [tokens, TIMESTAMP_FIELDS]
    int vocabulary, count;
};

// As bundle/graphs.py describes them.
enum Phase { OPENING, IN_TEXT, CLOSED, OPENED };
enum TimestampField { PHASE, LATEST, TEXT_END, FIRST_TIME, OPENING_END, TIMES_END, TIMESTAMP_FIELDS };
constexpr int NEVER = 1 << 30;

// One token's scores after the rules. The logits stay as they are, and the edited ids are read from their list.
struct Ruled {
    const Edits& edits;
    const Marks edited;
    const float log_total;  // is taken from every logit
    const bool on_logprobs;  // whether penalties apply after that, as in beam search
    // The ids that are allowed.
    int text_start = 0, text_end = NEVER, time_start = 0, time_end = 0, added_start = NEVER;

    DEVICE Ruled(const Edits& edits, float log_total, bool on_logprobs)
        : edits(edits), edited(RANKING_BYTES, edits.vocabulary), log_total(log_total), on_logprobs(on_logprobs) {
        for (int i = thread(); i < edits.count; i += HEAD_THREADS) edited.set(edits.ids.load(first_edit() + i));
        __syncthreads();
        if (edits.timestamps) keep_to_timestamps();
    }

    DEVICE Int first_edit() const { return (Int)blockIdx.x * edits.count; }
    DEVICE Int first_logit() const { return (Int)blockIdx.x * edits.vocabulary; }
    DEVICE float logprob(int id) const { return edits.logits.load(first_logit() + id) - log_total; }
    DEVICE bool is_time(int id) const { return time_start <= id && id < time_end; }

    // `visit(id, score)`, once for each id.
    template <class Visit> DEVICE void each(Visit visit) const {
        const auto limited = [&](int id, float score) {
            visit(id,
                  (text_start <= id && id < text_end) || is_time(id) || id >= added_start ? score : minus_infinity());
        };
        each_value(edits.logits, first_logit(), edits.vocabulary, [&](int id, float logit) {
            if (!edited.has(id)) limited(id, logit - log_total);
        });
        for (Int i = first_edit() + thread(); i < first_edit() + edits.count; i += HEAD_THREADS) {
            const int id = edits.ids.load(i);
            if (i > first_edit() && edits.ids.load(i - 1) == id) continue;  // padding
            const float basis = on_logprobs ? logprob(id) : edits.logits.load(first_logit() + id);
            const float biased = basis + edits.biases.load(i), penalty = edits.penalties.load(i);
            limited(id, (biased < 0 ? biased * penalty : biased / penalty) + (logprob(id) - basis));
        }
    }

    DEVICE int timestamp(int field) const { return edits.timestamps.load((Int)blockIdx.x * TIMESTAMP_FIELDS + field); }

    DEVICE void keep_to_timestamps() {
        const int phase = timestamp(PHASE), first = timestamp(FIRST_TIME), end = timestamp(TIMES_END);
        text_start = phase == CLOSED ? timestamp(TEXT_END) : 0, text_end = phase == OPENING ? 0 : first - 1;
        time_start = phase == OPENING ? first : phase == OPENED ? end : timestamp(LATEST) + (phase == IN_TEXT);
        time_end = phase == OPENING ? timestamp(OPENING_END) : end;
        added_start = phase == IN_TEXT || phase == OPENED ? end : NEVER;
        if (time_start >= time_end) return;

        LogTotal times;  // if together they are likelier than any text, only they remain
        float best_text = minus_infinity();
        each([&](int id, float score) {
            if (is_time(id)) times.add(score);
            else best_text = fmaxf(best_text, score);
        });
        if (times.in_block() > largest_in_block(best_text)) text_end = 0, added_start = NEVER;
    }
};

struct Rules {
    Edits edits;
    Span<Int> ids, next_timestamps;
    Span<float> logprobs, margins;  // the best id's log-probability among those allowed, and its lead over the next
};

PLAIN_KERNEL(HEAD_THREADS) rules(Rules a) {
    let_next_start();
    wait_for_previous();
    const Ruled ruled(a.edits, 0, false);
    Rank own_best = 0, own_second = 0;
    LogTotal allowed;
    ruled.each([&](int id, float score) {
        const Rank rank = rank_of(score, id);
        own_second = larger(own_second, smaller(own_best, rank)), own_best = larger(own_best, rank);
        if (a.logprobs) allowed.add(score);
    });
    const Rank best = largest_in_block(own_best);
    const int id = index_of(best);
    if (thread() == 0) a.ids.store(blockIdx.x, Int{id});
    if (!a.logprobs) return;

    const Rank second = largest_in_block(own_best == best ? own_second : own_best);
    const float log_total = allowed.in_block();
    if (thread() == 0) a.logprobs.store(blockIdx.x, score_of(best) - log_total);
    if (thread() == 0) a.margins.store(blockIdx.x, score_of(best) - score_of(second));
    if (!a.next_timestamps || thread() >= TIMESTAMP_FIELDS) return;
    const bool is_time = ruled.timestamp(FIRST_TIME) <= id && id < ruled.timestamp(TIMES_END);
    int field = ruled.timestamp(thread());
    if (thread() == PHASE) field = !is_time ? IN_TEXT : field == IN_TEXT ? CLOSED : OPENED;
    if (thread() == LATEST && is_time) field = id;
    a.next_timestamps.store((Int)blockIdx.x * TIMESTAMP_FIELDS + thread(), Int{field});
}

struct Scores {
    Edits edits;
    Span<Int> targets, last_kept;
    Span<bool> beams, tied;
    Span<int> top_ids;
    Span<float> top_scores, top_logprobs, target_logprobs, mass;
    int wanted;
};

PLAIN_KERNEL(HEAD_THREADS) scores(Scores a) {
    let_next_start();
    wait_for_previous();
    const Int token = blockIdx.x;
    LogTotal all;
    each_value(a.edits.logits, token * a.edits.vocabulary, a.edits.vocabulary,
               [&](int, float logit) { all.add(logit); });
    const Ruled ruled(a.edits, all.in_block(), a.beams.load(token));

    float mass = 0;
    const auto best = best_ranks(a.wanted, [&](auto visit) {
        mass = 0;  // every pass finds the same
        ruled.each([&](int id, float score) { mass += exponential(score), visit(rank_of(score, id)); });
    });
    mass = sum_in_block(mass);
    if (thread() < a.wanted) {
        const Rank rank = best.load(thread());
        a.top_ids.store(token * a.wanted + thread(), index_of(rank));
        a.top_scores.store(token * a.wanted + thread(), score_of(rank));
        a.top_logprobs.store(token * a.wanted + thread(), ruled.logprob(index_of(rank)));
    }
    if (thread() > 0) return;
    a.mass.store(token, mass);
    a.target_logprobs.store(token, ruled.logprob(a.targets.load(token)));
    a.tied.store(token, score_of(best.load(a.last_kept.load(token))) == score_of(best.load(a.wanted - 1)));
}
