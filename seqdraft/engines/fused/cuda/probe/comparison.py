"""Whether the kernels' outputs lie within rounding of a graph's. Every output is compared, token by token."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from seqdraft.engines.fused.cuda.probe.trials import Arrays, Case


class Tolerance(NamedTuple):
    """Limits on one token's errors, in standard deviations of that token's values."""

    largest: float
    root_mean_square: float


# Rounding alone reaches a fifth of these in fp16 and two fifths in bf16, in the logits of `bart-large-cnn`.
TOLERANCES = {"fp16": Tolerance(0.15, 0.03), "bf16": Tolerance(1.2, 0.2)}
HEAD_TOLERANCE = 2e-3  # for the graphs that follow the logits, which run in fp32 on the same inputs


def disagreements(case: Case, ours: Arrays, theirs: Arrays, precision: str) -> Iterator[str]:
    """The names of the outputs that are too far apart."""
    if case.graph.role == "draft":
        yield from _drafted(ours, theirs, TOLERANCES[precision].largest)
    for name, expected in theirs.items():
        if case.graph.role not in ("encoder", "verify", "draft"):
            if not _head_agrees(name, case, ours, theirs):
                yield name
        elif expected.dtype.kind not in "ib" and name != "confidence":
            got, real = ours[name], _real_tokens(case, expected.shape)
            if not _tokens_agree(got[real], expected[real], TOLERANCES[precision]):
                yield name
    if "logits" in ours:
        yield from _chosen(ours, theirs["logits"], TOLERANCES[precision].largest)


def _real_tokens(case: Case, shape: tuple[int, ...]) -> np.ndarray:
    """A mask for all but the last axis, which leaves out the padding after each source."""
    if case.graph.role != "encoder":
        return np.ones(shape[:-1], bool)
    return np.broadcast_to(np.arange(shape[2]) < case.inputs["source_lengths"][:, None, None], shape[:-1])


def _tokens_agree(ours: np.ndarray, theirs: np.ndarray, tolerance: Tolerance) -> bool:
    """Both are [tokens, values]. Tokens that overflow in the graph are skipped, but at least one must be finite."""
    ours, theirs = ours.astype(np.float32, copy=False), theirs.astype(np.float32, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        errors, deviations = np.abs(ours - theirs), theirs.std(axis=1)
        within = errors.max(axis=1) <= tolerance.largest * deviations
        within &= np.sqrt(np.square(errors).mean(axis=1)) <= tolerance.root_mean_square * deviations
    finite = np.isfinite(deviations)
    return bool(finite.any() and within[finite].all())


def _chosen(ours: Arrays, reference: np.ndarray, tolerance: float) -> Iterator[str]:
    """Our id must be the argmax of our logits, and near the best in the reference's logits."""
    logits, ids, finite = ours["logits"], ours["ids"], np.isfinite(ours["logits"]).all(axis=-1)
    if (ours["not_finite"].view(np.uint8) != ~finite).any():
        yield "not_finite"
    elif (ids != logits.argmax(axis=-1))[finite].any():
        yield "ids"
    else:
        compared = finite & np.isfinite(reference).all(axis=-1)
        scores = reference[compared]
        behind = scores.max(axis=1) - scores[np.arange(len(scores)), ids[compared]]
        if (behind > tolerance * scores.std(axis=1)).any():
            yield "ids"


def _drafted(ours: Arrays, theirs: Arrays, tolerance: float) -> Iterator[str]:
    """Ids with close probabilities may swap ranks, so each of our ids is judged by its probability in the graph."""
    got, expected = (np.log(np.maximum(each["confidence"], 1e-6)) for each in (ours, theirs))
    if not (np.abs(got - expected) <= tolerance).all():
        yield "confidence"
    matches = ours["ids"][..., :, None] == theirs["ids"][..., None, :]  # [batch, predictions, ours, theirs]
    listed, possible = matches.any(axis=-1), ours["confidence"] > 1e-6
    at_most = np.where(matches, expected[..., None, :], expected[..., None, -1:]).max(axis=-1)
    if (got > at_most + tolerance).any() or 2 * (listed & possible).sum() < possible.sum():
        yield "ids"


def _head_agrees(name: str, case: Case, ours: Arrays, theirs: Arrays) -> bool:
    got, expected = ours[name], theirs[name]
    if name in ("top_ids", "top_logprobs"):
        # Banned ids come in no fixed order, and ids whose scores tie may change places.
        allowed, logits = np.isfinite(theirs["top_scores"]), case.inputs["logits"]
        if name == "top_ids":
            if got.min() < 0 or got.max() >= logits.shape[-1] or (np.diff(np.sort(got)) == 0).any():
                return False
            got, expected = (np.take_along_axis(logits, ids, axis=-1) for ids in (got, expected))
        tied = np.abs(np.diff(np.where(allowed, theirs["top_scores"], 0), prepend=np.inf, append=np.inf)) < 1e-5
        compared = allowed & ~tied[..., 1:] & ~tied[..., :-1]
        got, expected = got[compared], expected[compared]
    if expected.dtype.kind != "f":
        return got.tobytes() == expected.tobytes()
    return np.allclose(got, expected, rtol=HEAD_TOLERANCE / 10, atol=HEAD_TOLERANCE)
