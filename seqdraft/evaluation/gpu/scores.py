"""The verifier's own scores: near the CPU's, and on our kernels the same bits in any block, tree or batch."""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain, cycle, islice
from typing import Any

import numpy as np

from seqdraft.engines.fused.cuda.probe import TOLERANCES
from seqdraft.evaluation.gpu.job import Finding, Job, Setup, endless
from seqdraft.generator import Generator, session_of
from seqdraft.runtime.draft import Draft
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.decoder import Verdict
from seqdraft.runtime.row import Row

WATCHED, TOKENS = 4, 16  # sources whose scores are kept, and tokens in their outputs
LONG = 300  # tokens in a source that cross-attention takes in several segments
BLOCK = 12
FP32_TOLERANCE = 1e-3


class Recorder:
    """Keeps the scores after every output that a generator meets, and counts those that differ when they come again."""

    def __init__(self, generator: Generator, source_of: Callable[[Row], Hashable] = lambda row: row.source) -> None:
        self.scores: dict[tuple[Any, Ids], np.ndarray] = {}
        self.repeated = self.changed = 0
        self.keeping = True  # otherwise it only compares, and takes no more memory
        self._source_of = source_of
        session_of(generator).loop.verifier.observer = self._observe

    def _observe(self, verdicts: Sequence[Verdict]) -> None:
        for verdict in verdicts:
            source = self._source_of(verdict.block.row)
            for node, output in verdict.block.outputs():
                if (key := (source, tuple(output))) in self.scores:
                    self.repeated += 1
                    self.changed += self.scores[key].tobytes() != verdict.logits(node).tobytes()
                elif self.keeping:
                    self.scores[key] = verdict.logits(node).copy()

    def along(self, source: Sequence[int], output: Sequence[int]) -> np.ndarray:
        """-> [tokens, vocabulary]"""
        return np.stack([self.scores[tuple(source), tuple(output[:end])] for end in range(len(output))])


class Known:
    """Drafts the right tokens."""

    def __init__(self, sources: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]]) -> None:
        self._outputs = dict(zip(map(tuple, sources), outputs, strict=True))

    def draft(self, rows: Sequence[Any], block_size: int) -> list[Draft]:
        return [self._laid_out(self._outputs[tuple(row.source)][len(row.output) :], block_size) for row in rows]

    def _laid_out(self, right: Sequence[int], block_size: int) -> Draft:
        return Draft(tokens := tuple(right[:block_size]), [0.5] * len(tokens))


class Interleaved(Known):
    """Drafts each right token after a wrong sibling, so that they lie out of line in the cache."""

    def _laid_out(self, right: Sequence[int], block_size: int) -> Draft:
        tokens = tuple(each for token in right[: block_size // 2] for each in (4 + (token == 4), token))
        return Draft(tokens, [0.5] * len(tokens), tuple(node // 2 * 2 - 1 for node in range(len(tokens))))


def near_the_cpu(job: Job, setup: Setup) -> Finding:
    """The CPU reads the GPU's outputs, so that the two are compared at every place, even after a tie."""
    with setup.open() as generator:
        sources, options = _inputs(job, setup, generator, WATCHED)
        ours, precision = Recorder(generator), generator.precision
        outputs = [result.token_ids for result in generator.generate(sources, **options)]
    with Generator(job.full or job.half, "cpu") as reference:
        theirs, standard = Recorder(reference), f"the CPU's in {reference.precision}"
        errors = []
        for source, output in zip(sources, outputs, strict=True):
            reference.generate(source, **options, prefix_allowed_tokens_fn=_following(output))
            expected = theirs.along(source, output)
            errors.append(_spread(ours.along(source, output) - expected) / _spread(expected))
    worst, most = float(np.max(errors)), TOLERANCES.get(precision, FP32_TOLERANCE)
    return Finding(f"{worst:.2%} of their spread from {standard}, where {most:.1%} may be", worst <= most)


def same_bits(job: Job, setup: Setup) -> Finding:
    with setup.open() as generator:
        sources, options = _inputs(job, setup, generator, max(WATCHED, *job.batch_sizes))
        return compare_bits(generator, sources, options)


def compare_bits(generator: Generator, sources: list[list[int]], options: dict[str, Any]) -> Finding:
    """Scores that the first few sources get alone, a token at a time, must come again in every other search."""
    recorder, watched, together = Recorder(generator), sources[:WATCHED], {"batch_size": len(sources)}
    generator.generate(watched, **options | {"batch_size": 1})
    if len({scores.tobytes() for scores in recorder.scores.values()}) == 1:
        return Finding("every token got the very same scores, so nothing was computed", False)
    recorder.keeping = False
    unequal: list[str] = []

    def search(name: str, given: list[list[int]], more: dict[str, Any]) -> list[list[int]]:
        repeated, changed = recorder.repeated, recorder.changed
        results = generator.generate(given, **options | more)
        repeated, changed = recorder.repeated - repeated, recorder.changed - changed
        if changed or not repeated:
            unequal.append(f"{changed} of {repeated} in {name}")
        return [result.token_ids for result in results]

    outputs = search(f"a batch of {len(sources)}", sources, together)
    block = {"block_size": min(BLOCK, session_of(generator).batch.max_block)}
    trees = block | {"drafter": Interleaved(sources, outputs)}
    search("blocks", watched, block | {"drafter": Known(sources, outputs), "batch_size": 1})
    search("trees", watched, trees | {"batch_size": 1})
    search("a batch of trees", sources, trees | together)
    search("beams", watched, {"num_beams": 4})
    if unequal:
        return Finding(f"tokens' scores changed: {', '.join(unequal)}", False)
    return Finding(f"{recorder.repeated:,} tokens' scores were the same in blocks, trees, batches and beams", True)


def _inputs(job: Job, setup: Setup, generator: Generator, count: int) -> tuple[list[list[int]], dict[str, Any]]:
    """-> sources, of which the second is long, and the options of a plain search"""
    session, workload = session_of(generator), job.workload(setup.bundle, count, max_new_tokens=min(TOKENS, job.tokens))
    sources = workload.sources(session.text)
    sources[1] = list(islice(cycle(chain(*sources)), min(LONG, session.batch.max_source)))
    return sources, endless(workload) | {"prefix": None}


def _spread(scores: np.ndarray) -> float:
    """Of [tokens, vocabulary]. Adding one number to all of a token's scores changes no choice, so it does not count."""
    return float(np.sqrt(scores.var(axis=1).mean()))


def _following(output: Sequence[int]) -> Callable[[int, Sequence[int]], list[int]]:
    return lambda _, read: [output[len(read) - 1]]  # what was read has the start token
