"""The verifier's own scores: near the CPU's, and on our kernels the same bits in any block, tree or batch."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain, cycle, islice
from typing import Any

import numpy as np

from seqdraft.evaluation.gpu.job import (
    CheckSettings,
    Finding,
    Setup,
    decode,
    endless,
    is_speech,
    single_inputs,
    with_length,
)
from seqdraft.generator import Generator, session_of
from seqdraft.runtime.draft import Draft
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.output import ModelOutput
from seqdraft.runtime.row import Features, Source

WATCHED, TOKENS = 4, 16  # sources whose scores are kept, and tokens in their outputs
LONG = 300  # tokens in a source that cross-attention takes in several segments
BLOCK = 12
# The root mean square of the scores' errors, as a share of their spread. Rounding gives a tenth of this, and a fault 1.
TOLERANCES = {"fp32": 1e-3, "fp16": 0.03, "bf16": 0.2}


def source_key(source: Source | Sequence[int]) -> Hashable:
    return source.values.tobytes() if isinstance(source, Features) else tuple(source)


class Recorder:
    """Keeps the scores after every output that a generator meets, and counts those that differ when they come again."""

    def __init__(self, generator: Generator) -> None:
        self.scores: dict[tuple[Any, Ids], np.ndarray] = {}
        self.repeated = self.changed = 0
        self.keeping = True  # otherwise it only compares, and takes no more memory
        session_of(generator).runner.observer = self._observe

    def _observe(self, model_outputs: Sequence[ModelOutput]) -> None:
        for model_output in model_outputs:
            source = source_key(model_output.block.row.source)
            for node, output in model_output.block.outputs():
                if (key := (source, tuple(output))) in self.scores:
                    self.repeated += 1
                    self.changed += self.scores[key].tobytes() != model_output.logits(node).tobytes()
                elif self.keeping:
                    self.scores[key] = model_output.logits(node).copy()

    def outputs(self) -> dict[Hashable, Ids]:
        """For each source, in the order first met, the longest output that was scored."""
        found: dict[Hashable, Ids] = {}
        for source, output in self.scores:
            found[source] = max(found.get(source, ()), output, key=len)
        return found

    def along(self, source: Sequence[int], output: Sequence[int]) -> np.ndarray:
        """-> [tokens, vocabulary]"""
        return np.stack([self.scores[tuple(source), tuple(output[:end])] for end in range(len(output))])


class Known:
    """Drafts the right tokens."""

    def __init__(self, outputs: Mapping[Hashable, Sequence[int]]) -> None:
        """`outputs` are by `source_key`. Any other source gets another's tokens, which are then rejected."""
        self._outputs, self._other = outputs, next(iter(outputs.values()))

    def draft(self, rows: Sequence[Any], block_size: int) -> list[Draft]:
        right = [self._outputs.get(source_key(row.source), self._other)[len(row.output) :] for row in rows]
        return [self._laid_out(tokens, block_size) for tokens in right]

    def _laid_out(self, right: Sequence[int], block_size: int) -> Draft:
        return Draft(tokens := tuple(right[:block_size]), [0.5] * len(tokens))


class Interleaved(Known):
    """Drafts each right token after a wrong sibling, so that they lie out of line in the cache."""

    def _laid_out(self, right: Sequence[int], block_size: int) -> Draft:
        tokens = tuple(each for token in right[: block_size // 2] for each in (4 + (token == 4), token))
        return Draft(tokens, [0.5] * len(tokens), tuple(node // 2 * 2 - 1 for node in range(len(tokens))))


def near_the_cpu(job: CheckSettings, setup: Setup) -> Finding:
    """The CPU reads the GPU's outputs, so that the two are compared at every place, even after a tie."""
    with setup.open() as generator:
        sources, options = _inputs(job, setup, generator, WATCHED)
        ours, precision, keys = Recorder(generator), generator.precision, []
        for source in sources:  # to learn which of the recorder's keys is each source's
            decode(generator, [source], **with_length(options, 1))
            keys.append(next(iter(ours.outputs())))
            ours.scores.clear()
        decode(generator, sources, **options)
    with Generator(job.full or job.half, "cpu") as reference:
        theirs, standard, errors = Recorder(reference), f"the CPU's in {reference.precision}", []
        shorter = with_length(options, options["max_new_tokens"] - 1)  # since the GPU's last token was never scored
        for source, key in zip(sources, keys, strict=True):
            theirs.scores.clear()
            decode(reference, [source], **shorter, prefix_allowed_tokens_fn=_following(ours.outputs()[key]))
            got, expected = (np.stack([each.scores[place] for place in theirs.scores]) for each in (ours, theirs))
            errors.append(_spread(got - expected) / _spread(expected))
    worst, most = float(np.max(errors)), TOLERANCES[precision]
    return Finding(f"{worst:.2%} of their spread from {standard}, where {most:.1%} may be", worst <= most)


def same_bits(job: CheckSettings, setup: Setup) -> Finding:
    with setup.open() as generator:
        sources, options = _inputs(job, setup, generator, max(WATCHED, *job.batch_sizes))
        return compare_bits(generator, sources, options)


def compare_bits(generator: Generator, sources: list[Any], options: dict[str, Any]) -> Finding:
    """Scores that the first few sources get alone, a token at a time, must come again in every other search."""
    recorder, watched, together = Recorder(generator), sources[:WATCHED], {"batch_size": len(sources)}
    decode(generator, watched, **options | {"batch_size": 1})
    if len({scores.tobytes() for scores in recorder.scores.values()}) == 1:
        return Finding("every token got the very same scores, so nothing was computed", False)
    recorder.keeping = False
    unequal: list[str] = []

    def search(name: str, given: list[Any], more: dict[str, Any]) -> None:
        repeated, changed = recorder.repeated, recorder.changed
        decode(generator, given, **options | more)
        repeated, changed = recorder.repeated - repeated, recorder.changed - changed
        if changed or not repeated:
            unequal.append(f"{changed} of {repeated} in {name}")

    outputs = recorder.outputs()
    search(f"a batch of {len(sources)}", sources, together)
    block = {"block_size": min(BLOCK, session_of(generator).batch.max_block)}
    trees = block | {"drafter": Interleaved(outputs)}
    search("blocks", watched, block | {"drafter": Known(outputs), "batch_size": 1})
    search("trees", watched, trees | {"batch_size": 1})
    search("a batch of trees", sources, trees | together)
    search("beams", watched, {"num_beams": 4})
    if unequal:
        return Finding(f"tokens' scores changed: {', '.join(unequal)}", False)
    return Finding(f"{recorder.repeated:,} tokens' scores were the same in blocks, trees, batches and beams", True)


def _inputs(job: CheckSettings, setup: Setup, generator: Generator, count: int) -> tuple[list[Any], dict[str, Any]]:
    """-> sources, of which the second text is long, and the options of a plain search"""
    session, workload = session_of(generator), job.workload(setup.bundle, count, max_new_tokens=min(TOKENS, job.tokens))
    if is_speech(workload.bundle):
        return single_inputs(workload), endless(workload)
    sources = workload.sources(session.text)
    sources[1] = list(islice(cycle(chain(*sources)), min(LONG, session.batch.max_source)))
    return sources, endless(workload) | {"prefix": None}


def _spread(scores: np.ndarray) -> float:
    """Of [tokens, vocabulary]. Adding one number to all of a token's scores changes no choice, so it does not count."""
    return float(np.sqrt(scores.var(axis=1).mean()))


def _following(output: Sequence[int]) -> Callable[[int, Sequence[int]], list[int]]:
    return lambda _, read: [output[len(read) - 1]]  # what was read has the start token
