"""Acceptance rules: how much of a draft is kept. Each returns the kept tokens and one of the verifier's."""

from seqdraft.runtime.model.decoder import Verdict
from seqdraft.runtime.request.options import Acceptance
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.rules import Ids


def exact(row: Row, draft: Ids, verdict: Verdict) -> Ids:
    """Keep what greedy decoding would have written."""
    kept = 0
    while kept < len(draft) and draft[kept] == verdict.ids[kept]:
        kept += 1
    return (*draft[:kept], verdict.ids[kept])


def relaxed(rule: Acceptance, row: Row, draft: Ids, verdict: Verdict) -> Ids:
    """Also keep a token that any of the lossy rules allows. Drafts arrive free of banned tokens."""

    def good_enough(place: int) -> bool:
        token, best = draft[place], verdict.ids[place]
        if token == best or place < rule.accept_min_block - 1:
            return True
        # An end token is not on the scale, whichever ids it lies beside.
        if abs(token - best) <= rule.accept_distance and row.rules.ends.isdisjoint((token, best)):
            return True
        if rule.accept_top == 1:
            return False
        top = verdict.arrays["top_ids"][verdict.read + place, : rule.accept_top].tolist()
        scores = verdict.arrays["top_scores"][verdict.read + place]
        tolerance = rule.accept_tolerance
        return token in top and (tolerance is None or scores[0] - scores[top.index(token)] <= tolerance)

    kept = 0
    while kept < len(draft) and good_enough(kept):
        kept += 1
    return (*draft[:kept], verdict.ids[kept])
