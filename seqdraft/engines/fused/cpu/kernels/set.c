// Every kernel, compiled once for each instruction set. The build defines SET_HEADER and SET_PERFORM.
#include "alternatives.h"
#include "convolution.h"
#include "integer_attention.h"
#include "linear.h"
#include "scores.h"

Perform SET_PERFORM;

// What attention reads: every query's keys and values.
static int64_t attention_bytes(const Run *run, const Call *call) {
    const int64_t *counts = run->table[call->attention.counts], source = run->sizes.source;
    int64_t keys = 0;
    for (int64_t node = 0; node < run->sizes.nodes; node++)
        if (call->kind == SELF_ATTENTION) keys += run->visible_counts[node];
        else keys += counts ? clamped(counts[run->rows[node]], source + 1) : source;
    return keys * call->attention.heads * call->attention.head_dim * 2 * (int64_t)sizeof(float);
}

// A kernel that takes one node at a time, and reads `floats` for each.
static void for_each_node(const Work *work, Task *task, int64_t floats) {
    const int64_t nodes = work->run->sizes.nodes;
    parallel_for(work->run->pool, task, work, nodes, nodes * floats * (int64_t)sizeof(float));
}

void SET_PERFORM(const Run *run, const Call *call) {
    const Work work = {run, call};
    const Sizes sizes = run->sizes;
    Pool *pool = run->pool;
    switch (call->kind) {
        case EMBED: embed(run, &call->embed); break;
        case EMBED_POSITIONS: embed_positions(run, &call->embed_positions); break;
        case NORM:
            parallel_for(pool, norm_task, &work, ceil_div(sizes.nodes, NODES_PER_TASK), norm_bytes(run, &call->norm));
            break;
        case LINEAR: linear(&work); break;
        case ARGMAX: for_each_node(&work, argmax_task, call->argmax.vocabulary); break;
        case RANK: for_each_node(&work, rank_task, call->rescore.vocabulary); break;
        case PROVE: for_each_node(&work, prove_task, call->rescore.vocabulary); break;
        case SCORES: for_each_node(&work, scores_task, call->scores.vocabulary); break;
        case ALTERNATIVES: for_each_node(&work, alternatives_task, call->alternatives.listed); break;
        case CONVOLVE: {
            const int64_t tasks = sizes.batch * ceil_div(frames_per_row(run, &call->convolve), FRAMES_PER_TASK);
            const int64_t weights = TAPS * call->convolve.channels * call->convolve.outputs;
            parallel_for(pool, convolve_task, &work, tasks, tasks * weights * (int64_t)sizeof(float));
            break;
        }
        case ENCODER_ATTENTION: {
            const bool integers = call->attention.format == INTEGER;
            const int64_t heads = sizes.batch * call->attention.heads, bytes = attention_bytes(run, call);
            if (integers) parallel_for(pool, quantise_head_task, &work, heads, 2 * bytes / sizes.source);
            parallel_for(pool, integers ? integer_attention_task : encoder_attention_task, &work,
                         heads * ceil_div(sizes.block, QUERY_BLOCK), bytes);
            break;
        }
        default: {
            const int64_t tasks = sizes.batch * call->attention.heads * ceil_div(sizes.block, QUERIES);
            parallel_for(pool, attention_task, &work, tasks, attention_bytes(run, call));
        }
    }
}
