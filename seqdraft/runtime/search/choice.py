"""Choosing the kind of search that a call's settings ask for."""

from functools import cache

from seqdraft.bundle.graphs import CANDIDATES
from seqdraft.runtime.model.block import LOGITS, WantedOutputs
from seqdraft.runtime.row import RowState
from seqdraft.runtime.search.acceptance import GreedyAcceptance, RelaxedAcceptance
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.beams import FOR_BEAMS, BeamSearch
from seqdraft.runtime.search.sampling import SampledAcceptance
from seqdraft.runtime.search.single import SingleSearch
from seqdraft.runtime.settings.groups import Settings


@cache
def _interned(wanted: WantedOutputs) -> WantedOutputs:
    """Rows that want the same outputs share one object, so that every step can compare them by identity."""
    return wanted


def open_search(
    row: RowState,
    settings: Settings,
    noise_key: int = 0,
    single: type[SingleSearch] = SingleSearch,
    beams: type[BeamSearch] = BeamSearch,
) -> Search:
    """`noise_key` seeds sampling. `single` and `beams` are the classes to make."""
    report, sampling, processors = settings.report, settings.sampling, row.processors
    if settings.beams.num_beams > 1:
        return beams(row, LOGITS if processors.on_host else FOR_BEAMS, settings.beams)
    rule, wanted = GreedyAcceptance(), WantedOutputs(best=True, confidence=processors.renormalizes)
    if sampling.do_sample:
        rule, row.sampled = SampledAcceptance(sampling, noise_key), True
        wanted = (
            WantedOutputs(top_k=sampling.top_k, mass=processors.renormalizes)
            if 0 < sampling.top_k < CANDIDATES
            else LOGITS
        )
    elif settings.acceptance.lossy:
        rule, row.lossy = RelaxedAcceptance(settings.acceptance), True
        wanted = wanted._replace(ranked=settings.acceptance.accept_top > 1)
    wanted = LOGITS if processors.on_host or wanted.logits else wanted._replace(logprobs=report.logprobs)
    return single(row, _interned(wanted), rule, logprobs=report.logprobs, trace=report.trace)
