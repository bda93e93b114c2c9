"""Drafting with a cheaper model, which runs ahead of the verifier by draft-verify steps of its own."""

from collections.abc import Callable, Sequence

from seqdraft.runtime.drafters.base import Draft
from seqdraft.runtime.model.decoder import Decoder, Verdict
from seqdraft.runtime.planning.planner import Planner
from seqdraft.runtime.row import Row
from seqdraft.runtime.search import acceptance as accept
from seqdraft.runtime.search.rules import Ids


def run_ahead(
    decoder: Decoder,
    planner: Planner,
    seated: Sequence[Row],
    runners: Sequence[Row],
    block_size: int,
    confidence: Callable[[Row, Verdict, int], Sequence[float]],
    least: float,
) -> list[Draft]:
    """Extend each of `runners` by up to `block_size` tokens, and return those as drafts.

    `seated` has a row for every slot of the decoder's batch, the runners among them. `confidence` rates
    the first so many choices of a verdict, and a runner stops once the chance that its whole draft is right
    falls below `least`.
    """
    starts = {row: len(row.output) for row in runners}
    sure: dict[Row, list[float]] = {row: [] for row in runners}
    chances = dict.fromkeys(runners, 1.0)
    going = list(runners)
    while going:
        drafts: list[Ids] = [()] * len(seated)
        if decoder.max_block:
            # With a fixed block the helper's drafts are fixed too, so that nothing depends on timing.
            size = min(block_size, decoder.max_block) if going[0].fixed_block else None
            for row, draft in zip(going, planner.draft(going, size), strict=True):
                drafts[row.slot] = draft[: block_size - len(sure[row]) - 1]
        verdicts = decoder.run(seated, drafts)
        for row in going:
            if not (verdict := verdicts[row.slot]).ids:
                row.cached += verdict.read
                continue
            tokens = accept.exact(row, drafts[row.slot], verdict)
            for value in confidence(row, verdict, len(tokens)):
                sure[row].append(value)
                chances[row] *= value
            verdict.extend(row, drafts[row.slot], tokens)
            # A full output stays seated while others go on, and the cache has no room for a block after it.
            row.cached = min(row.cached, decoder.batch.bundle.manifest.capacity.output - 1)
        planner.learn()
        going = [
            row
            for row in going
            if len(sure[row]) < block_size
            and not row.rules.finished(row.output)
            and (row.fixed_block or chances[row] >= least)
        ]
        if 2 * len(going) <= len(runners) and not runners[0].fixed_block:
            break  # a call costs the same for the rows that have stopped
    return [Draft(row.output[starts[row] :], sure[row]) for row in runners]
