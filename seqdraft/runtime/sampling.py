"""Sampling by the Gumbel-max trick, with noise that depends only on the seed, the place and the token.

The sample at each place is then a fixed function of the verifier's scores there. A draft is kept
where it equals the sample, so drafting changes neither the distribution nor a seed's text.
"""

import hashlib

import numpy as np

from seqdraft.runtime.decoder import Verdict
from seqdraft.runtime.options import Sampling
from seqdraft.runtime.row import Row
from seqdraft.runtime.rules import Ids, Rules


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
            ids, scores = _candidates(options, row.rules, output, verdict.arrays["logits"][verdict.read + kept])
            token = int(ids[np.argmax(scores + _gumbel(key, len(output), ids))])
        if kept == len(draft) or token != draft[kept]:
            return (*draft[:kept], token)
        kept += 1


def _candidates(options: Sampling, rules: Rules, output: Ids, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Logits [vocabulary] -> the ids that may be drawn and their scores, in transformers' order of steps."""
    scores = logits.astype(np.float64)
    if seen := list(rules.penalised(output)):
        scores[seen] *= np.where(scores[seen] < 0, rules.penalty, 1 / rules.penalty)
    scores[list(rules.banned(output))] = -np.inf
    ids = np.arange(len(scores))
    if 0 < options.top_k < len(scores):
        ids = np.flatnonzero(scores >= np.partition(scores, -options.top_k)[-options.top_k])
    scores = scores[ids] / options.temperature
    if options.top_p < 1 and scores.max() > -np.inf:  # the settings can ban every token
        order = np.argsort(-scores, kind="stable")
        mass = np.cumsum(np.exp(scores[order] - scores[order[0]]))
        order = order[: np.searchsorted(mass, options.top_p * mass[-1]) + 1]
        ids, scores = ids[order], scores[order]
    return ids, scores


def _gumbel(key: int, place: int, ids: np.ndarray) -> np.ndarray:
    """Standard Gumbel noise for these tokens, from the SplitMix64 generator read at their own counters."""
    bits = np.uint64(key) + (ids.astype(np.uint64) + np.uint64(place << 32)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return -np.log(-np.log(((bits >> np.uint64(12)) + 0.5) / 2.0**52))
