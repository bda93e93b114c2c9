"""The search that a call's settings ask for."""

from seqdraft.bundle.graphs import CANDIDATES
from seqdraft.runtime.model.block import LOGITS, Wanted
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.acceptance import Exact, Relaxed
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.beams import FOR_BEAMS, BeamSearch
from seqdraft.runtime.search.sampling import Sampled
from seqdraft.runtime.search.single import SingleSearch
from seqdraft.runtime.settings.groups import Settings


def open_search(
    row: Row,
    settings: Settings,
    noise_key: int = 0,
    single: type[SingleSearch] = SingleSearch,
    beams: type[BeamSearch] = BeamSearch,
) -> Search:
    """`noise_key` is for sampling."""
    report, sampling, rules = settings.report, settings.sampling, row.rules
    if settings.beams.num_beams > 1:
        return beams(row, LOGITS if rules.on_host else FOR_BEAMS, settings.beams)
    rule, wanted = Exact(), Wanted(best=True, confidence=rules.exact)
    if sampling.do_sample:
        rule, row.sampled = Sampled(sampling, noise_key), True
        wanted = Wanted(top_k=sampling.top_k, mass=rules.exact) if 0 < sampling.top_k < CANDIDATES else LOGITS
    elif settings.acceptance.lossy:
        rule, row.lossy = Relaxed(settings.acceptance), True
        wanted = wanted._replace(ranked=settings.acceptance.accept_top > 1)
    wanted = LOGITS if rules.on_host or wanted.logits else wanted._replace(logprobs=report.logprobs)
    return single(row, wanted, rule, logprobs=report.logprobs, trace=report.trace)
