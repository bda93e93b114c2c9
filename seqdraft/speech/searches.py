"""The searches that go through the loop for a window. Consecutive searches reuse the window's slot and encoding."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from seqdraft.bundle.graphs import NO_TIMESTAMPS
from seqdraft.runtime.draft import Draft
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import Block, WantedOutputs
from seqdraft.runtime.model.branches import Node
from seqdraft.runtime.model.output import Candidates, ModelOutput
from seqdraft.runtime.processors.logarithms import logsumexp
from seqdraft.runtime.processors.logits import LogitsProcessors, SharedProcessors
from seqdraft.runtime.row import RowState
from seqdraft.runtime.search.acceptance import GreedyAcceptance, Kept
from seqdraft.runtime.search.base import Hypothesis, Search
from seqdraft.runtime.search.beams import BeamSearch
from seqdraft.runtime.search.single import SingleSearch
from seqdraft.runtime.settings.groups import Settings
from seqdraft.speech.vocabulary import Vocabulary

Found = TypeVar("Found")


class WindowProcessors(LogitsProcessors):
    """The logits processors after a prompt, and the statistics that the tests for fallback and silence need.

    The tests take each token's log-probability renormalised over the allowed tokens. That needs all the logits, so it
    is computed only where `needs_logprobs` is set, or once `no_speech` has passed its threshold. A GPU always computes
    it, on the device.
    """

    def __init__(
        self,
        settings: Settings,
        capacity: int,
        prompt: Ids,
        forced: Ids,
        shared: SharedProcessors,
        index: int,
        vocabulary: Vocabulary,
        *,
        needs_logprobs: bool,
        no_speech_threshold: float | None,
    ) -> None:
        """`prompt` begins with the settings' start token. `forced` is the start of the text after the prompt."""
        super().__init__(settings, capacity, (), prompt[1:] + forced, shared, index)
        self.begin = len(prompt) - 1  # the place in the output of the first token that is written
        self.times = None if prompt[-1] == vocabulary.no_timestamps else vocabulary.times
        self.needs_logprobs = self.on_host or needs_logprobs or self.times is not None
        if shared.remote and not self.on_host and not settings.acceptance.lossy:
            self.renormalize_on_device()
        self.on_host = self.needs_logprobs and not self.renormalizes
        self.no_speech = math.nan
        self.latest = np.zeros(0)  # the scores that `process` last returned
        self._vocabulary = vocabulary
        self._threshold = math.inf if no_speech_threshold is None else no_speech_threshold
        self._no_speech_place = max(place for place, token in enumerate(prompt) if token == vocabulary.start)

    def process(self, output: Ids, scores: np.ndarray) -> np.ndarray:
        self.latest = super().process(output, scores)
        return self.latest

    def apply_model_processors(self, output: Ids, scores: np.ndarray) -> None:
        if self.times:
            self.times.apply(output[self.begin :], scores)

    def timestamps(self, output: Ids) -> tuple[int, ...]:
        return self.times.state(output[self.begin :]) if self.times else NO_TIMESTAMPS

    def ask_for_no_speech(self, block: Block) -> Block:
        if self.renormalizes and self._has_no_speech_place(block):
            block.wanted = block.wanted._replace(no_speech=self._vocabulary.no_speech)
        return block

    def read_no_speech(self, model_output: ModelOutput) -> None:
        if self._has_no_speech_place(block := model_output.block):
            node = block.positions.index(self._no_speech_place)
            if block.wanted.no_speech:
                self.no_speech = float(model_output.arrays["no_speech"][model_output.first + node])
            else:
                logits = model_output.logits(node)
                self.no_speech = math.exp(float(logits[self._vocabulary.no_speech]) - logsumexp(logits))
            self.needs_logprobs |= self.no_speech > self._threshold

    def _has_no_speech_place(self, block: Block) -> bool:
        """Whether the block has the start-of-transcript token, at which the model gives the no-speech probability."""
        return math.isnan(self.no_speech) and self._no_speech_place in block.positions


class LogprobRecorder(GreedyAcceptance):
    """Wraps an acceptance rule, and records each token's log-probability among the allowed tokens."""

    def __init__(self, rule: GreedyAcceptance, processors: WindowProcessors) -> None:
        self._rule, self._processors = rule, processors
        self.processed_logprobs: dict[int, float] = {}  # by place in the output

    def keep(self, model_output: ModelOutput) -> Kept:
        return self.walk(model_output) if self._processors.needs_logprobs else self._rule.keep(model_output)

    def choose(self, model_output: ModelOutput, node: int, output: Ids) -> int:
        token, processors = self._rule.choose(model_output, node, output), self._processors
        wanted, arrays, place = model_output.block.wanted, model_output.arrays, model_output.first + node
        if wanted.confidence:
            logprob = arrays["processed_logprobs"][place]
        elif wanted.mass and len(listed := np.flatnonzero(arrays["top_ids"][place] == token)):
            logprob = arrays["top_scores"][place, listed[0]] - np.log(arrays["mass"][place])
        else:
            scores = processors.latest if wanted.logits else processors.process(output, model_output.logits(node))
            logprob = float(scores[token]) - logsumexp(scores)
        self.processed_logprobs[len(output)] = float(logprob)
        return token


class WindowSearch(SingleSearch):
    def __init__(self, row: RowState, wanted: WantedOutputs, rule: GreedyAcceptance, **reporting: Any) -> None:
        assert isinstance(row.processors, WindowProcessors)
        self.processors, self._recorder = row.processors, LogprobRecorder(rule, row.processors)
        super().__init__(row, wanted, self._recorder, **reporting)
        # Until the no-speech probability has been read, the search needs more of a forward pass than the argmax.
        self._greedy_after_no_speech, self.plain_greedy = self.plain_greedy, False

    def block(self, batch: Batch, drafts: Sequence[Draft]) -> Block:
        return self.processors.ask_for_no_speech(super().block(batch, drafts))

    def accept(self, model_output: ModelOutput) -> None:
        if not self.plain_greedy:
            self.processors.read_no_speech(model_output)
            self.plain_greedy = self._greedy_after_no_speech and not math.isnan(self.processors.no_speech)
        super().accept(model_output)

    def processed_logprobs(self) -> list[float]:
        """The renormalised log-probability of each token after the prompt, if needed. A forced token has 0."""
        places = range(self.processors.begin, len(self.row.output) if self.processors.needs_logprobs else 0)
        return [self._recorder.processed_logprobs.get(place, 0.0) for place in places]


class WindowBeams(BeamSearch):
    def __init__(self, row: RowState, *arguments: Any) -> None:
        assert isinstance(row.processors, WindowProcessors)
        self.processors = row.processors
        self._masses: dict[Ids, float] = {}  # by output: the log of the total probability of the allowed tokens
        super().__init__(row, *arguments)

    def block(self, batch: Batch, drafts: Sequence[Draft]) -> Block:
        return self.processors.ask_for_no_speech(super().block(batch, drafts))

    def accept(self, model_output: ModelOutput) -> None:
        self.processors.read_no_speech(model_output)
        for node, output in (
            model_output.block.outputs() if self.processors.renormalizes and self.processors.needs_logprobs else ()
        ):
            if (
                len(output) not in self.processors.forced
                and (mass := model_output.arrays["mass"][model_output.first + node]) > 0
            ):
                self._masses[output] = math.log(mass)
        super().accept(model_output)

    def processed_logprobs(self) -> list[float]:
        output, logprobs, _ = self.hypotheses[0]
        places = range(self.processors.begin, len(output))
        return [logprobs[place] - self._masses.get(output[:place], 0.0) for place in places]

    def _candidates(self, node: Node) -> Candidates:
        fresh, candidates = isinstance(node.scores, np.ndarray), super()._candidates(node)
        if fresh:
            self._masses[node.output or ()] = logsumexp(self.processors.latest)
        return candidates


class Probe(Search, Generic[Found]):
    """One forward pass on the start token, to look at its logits or to use the window's slot in the caches."""

    found: Found
    takes_drafts = False  # the drafters' encoders still run, since the window's next search reuses the slot

    def __init__(self, row: RowState, look: Callable[[ModelOutput], Found]) -> None:
        super().__init__(row)
        self._look = look

    def block(self, batch: Batch, drafts: Sequence[Draft]) -> Block:
        return Block(self.row, (self.row.processors.start,), 0, 0)

    def accept(self, model_output: ModelOutput) -> None:
        self.steps += 1
        self.found, self.hypotheses = self._look(model_output), [Hypothesis((), ())]
