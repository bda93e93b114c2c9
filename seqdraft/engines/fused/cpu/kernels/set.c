// Every kernel, compiled once for each instruction set. The build defines SET_HEADER and SET_PERFORM.
#include "alternatives.h"
#include "convolution.h"
#include "integer_attention.h"
#include "linear.h"
#include "scores.h"

Perform SET_PERFORM;

void SET_PERFORM(const Run *run, const Call *call) {
    const Work work = {run, call};
    const Sizes sizes = run->sizes;
    Pool *pool = run->pool;
    switch (call->kind) {
        case EMBED: embed(run, &call->embed); break;
        case NORM: parallel_for(pool, norm_task, &work, ceil_div(sizes.nodes, NODES_PER_TASK)); break;
        case LINEAR: linear(&work); break;
        case ARGMAX: parallel_for(pool, argmax_task, &work, sizes.nodes); break;
        case RANK: parallel_for(pool, rank_task, &work, sizes.nodes); break;
        case PROVE: parallel_for(pool, prove_task, &work, sizes.nodes); break;
        case SCORES: parallel_for(pool, scores_task, &work, sizes.nodes); break;
        case ALTERNATIVES: parallel_for(pool, alternatives_task, &work, sizes.nodes); break;
        case CONVOLVE:
            parallel_for(pool, convolve_task, &work,
                         sizes.batch * ceil_div(frames_per_row(run, &call->convolve), FRAMES_PER_TASK));
            break;
        case ENCODER_ATTENTION: {
            const bool integers = call->attention.format == INTEGER;
            if (integers) parallel_for(pool, quantise_head_task, &work, sizes.batch * call->attention.heads);
            parallel_for(pool, integers ? integer_attention_task : encoder_attention_task, &work,
                         sizes.batch * call->attention.heads * ceil_div(sizes.block, QUERY_BLOCK));
            break;
        }
        default:
            parallel_for(pool, attention_task, &work,
                         sizes.batch * call->attention.heads * ceil_div(sizes.block, QUERIES));
    }
}
