"""The search that a call's settings ask for."""

from seqdraft.bundle.graphs import CANDIDATES
from seqdraft.runtime.request.options import Settings
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.acceptance import Exact, Relaxed
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.beams import BeamSearch
from seqdraft.runtime.search.sampling import Sampled
from seqdraft.runtime.search.single import SingleSearch


def open_search(
    row: Row,
    settings: Settings,
    noise_key: int = 0,
    single: type[SingleSearch] = SingleSearch,
    beams: type[BeamSearch] = BeamSearch,
) -> Search:
    """`noise_key` is for sampling. This sets what the row needs of the verifier."""
    report, sampling, on_host = settings.report, settings.sampling, row.rules.on_host
    if settings.beams.num_beams > 1:
        row.needs = "logits" if on_host else "beams"
        return beams(row, settings.beams)
    rule = Exact()
    if sampling.do_sample:
        rule, listed = Sampled(sampling, noise_key), 0 < sampling.top_k < CANDIDATES
        row.sampled = True
        row.needs, row.top_k = ("samples", sampling.top_k) if listed else ("logits", 0)
    elif settings.acceptance.lossy:
        rule, row.lossy = Relaxed(settings.acceptance), True
        row.needs = "ranks" if settings.acceptance.accept_top > 1 else "ids"
    if on_host:
        row.needs = "logits"
    elif report.logprobs and row.needs != "logits":
        row.needs = "scored samples" if row.needs == "samples" else "scores"
    return single(row, rule, logprobs=report.logprobs, trace=report.trace)
