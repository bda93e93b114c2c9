"""The search that a call's settings ask for."""

from functools import partial

from seqdraft.runtime.request.options import Settings
from seqdraft.runtime.row import Row
from seqdraft.runtime.search import acceptance, sampling
from seqdraft.runtime.search.base import Accept, Search, SingleSearch
from seqdraft.runtime.search.beams import BeamSearch


def open_search(row: Row, settings: Settings, noise_key: int = 0) -> Search:
    """`noise_key` is for sampling. This sets what the row needs of the verifier."""
    if settings.beams.num_beams > 1:
        row.needs = "beam scores"
        return BeamSearch(row, settings.beams)
    accept: Accept = partial(acceptance.relaxed, settings.acceptance) if settings.acceptance.lossy else acceptance.exact
    row.needs = "scores" if settings.report.logprobs or settings.acceptance.accept_top > 1 else "ids"
    if settings.sampling.do_sample:
        row.needs, accept = "logits", partial(sampling.sampled, settings.sampling, noise_key)
    return SingleSearch(row, accept, settings.report)
