"""Sampling by the Gumbel-max trick, with noise that depends only on the seed, the place and the token.

The sample at each place is then a fixed function of the verifier's scores there. A draft is kept
where it equals the sample, so drafting changes neither the distribution nor a seed's text.
"""

import hashlib

import numpy as np

from seqdraft.runtime.model.decoder import Verdict
from seqdraft.runtime.request.options import Sampling
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.filters import candidates
from seqdraft.runtime.search.rules import Ids


def noise_key(seed: int, source: Ids, repeat: int) -> int:
    """Each source has its own noise wherever it stands in a call, and so has each repeat of it."""
    return int.from_bytes(hashlib.sha256(repr((seed, source, repeat)).encode()).digest()[:8])


def sampled(options: Sampling, key: int, row: Row, draft: Ids, verdict: Verdict) -> Ids:
    """An acceptance rule: sample place by place, until a sample differs from the draft."""
    kept = 0
    while True:
        output = row.output + draft[:kept]
        token = row.rules.forced.get(len(output))
        if token is None:
            scores = row.rules.process(output, verdict.arrays["logits"][verdict.read + kept].astype(np.float64))
            ids, scores = candidates(options, np.arange(len(scores)), scores)
            token = int(ids[np.argmax(scores + _gumbel(key, len(output), ids))])
        if kept == len(draft) or token != draft[kept]:
            return (*draft[:kept], token)
        kept += 1


def _gumbel(key: int, place: int, ids: np.ndarray) -> np.ndarray:
    """Standard Gumbel noise for these tokens, from the SplitMix64 generator read at their own counters."""
    bits = np.uint64(key) + (ids.astype(np.uint64) + np.uint64(place << 32)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return -np.log(-np.log(((bits >> np.uint64(12)) + 0.5) / 2.0**52))
