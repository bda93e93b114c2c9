// Every kernel, compiled once for each instruction set. The build defines SET_HEADER and SET_PERFORM.
#include "convolution.h"
#include "linear.h"
#include "scores.h"
#include "within.h"

Perform SET_PERFORM;

void SET_PERFORM(const Run *run, const Call *call) {
    const Work work = {run, call};
    const Sizes sizes = run->sizes;
    Pool *pool = run->pool;
    switch (call->kind) {
        case EMBED: embed(run, &call->embed); break;
        case NORM: pool_share(pool, norm_task, &work, parts(sizes.nodes, NODES_PER_TASK)); break;
        case LINEAR: linear(&work); break;
        case CHOOSE: pool_share(pool, choose_task, &work, sizes.nodes); break;
        case RANK: pool_share(pool, rank_task, &work, sizes.nodes); break;
        case PROVE: pool_share(pool, prove_task, &work, sizes.nodes); break;
        case SCORES: pool_share(pool, scores_task, &work, sizes.nodes); break;
        case CONVOLVE:
            pool_share(pool, convolve_task, &work,
                       sizes.batch * parts(frames_per_row(run, &call->convolve), FRAMES_PER_TASK));
            break;
        case ATTEND_WITHIN:
            pool_share(pool, within_task, &work, sizes.batch * call->attention.heads * parts(sizes.block, ABREAST));
            break;
        default:
            pool_share(pool, attention_task, &work, sizes.batch * call->attention.heads * parts(sizes.block, QUERIES));
    }
}
