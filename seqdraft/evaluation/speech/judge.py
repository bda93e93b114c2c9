"""Judging a transcript's tokens and segment times by transformers'."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from seqdraft.errors import Option, OptionError
from seqdraft.evaluation.judge import FAR, TIE, Difference, Judge, Mismatch, first_difference
from seqdraft.evaluation.speech.oracle import Divergence, SpeechOracle, Timed
from seqdraft.evaluation.speech.workload import SpeechWorkload
from seqdraft.evaluation.workload import BEAMS
from seqdraft.generator import Generator, speech_request_of
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.row import Source
from seqdraft.speech.rows import decoded_rows
from seqdraft.speech.transcript import whole_transcript

# transformers has no fallback or silence test by default, and only a window that was not sampled can match.
PLAIN = {"temperature": 0, "no_speech_threshold": None, "word_timestamps": False, "vad_filter": False}
PLAIN |= dict.fromkeys(("logprob_threshold", "compression_ratio_threshold"))
PLAIN |= dict.fromkeys(("batched", "best_of", "clip_timestamps", "hotwords"))


class Decoded(NamedTuple):
    outputs: tuple[Ids, ...]  # of each window, with its prompt
    segments: list[Timed]
    text: str
    steps: int

    @property
    def token_ids(self) -> list[int]:
        return [token for *_, ids in self.segments for token in ids]


class SpeechJudge(Judge):
    workload: SpeechWorkload
    sources: list[Source]  # each recording's first window

    def __init__(self, workload: SpeechWorkload, generator: Generator) -> None:
        super().__init__(workload, generator)
        for name in (name for name in PLAIN if workload.options.get(name)):
            raise OptionError(
                "verify does not take ", Option(name), ": it compares with transformers' defaults. Leave it out."
            )
        self.beam_counts = sorted({1, *self.beam_counts})  # only a greedy output can be judged token by token
        beams = workload.pick(BEAMS) | {"num_beams": self.beam_counts[-1]}
        self._greedy: list[Decoded] = []
        self._follow = cache(lambda index, outputs: self._oracle.follow(workload.samples(index), outputs))
        self._searched = cache(lambda index: self._oracle.transcribe(workload.samples(index), beams))

    def checked(self, options: dict[str, Any]) -> dict[str, Any]:
        speech_request_of(self._generator, options | PLAIN).language(options.get("language"))
        return options | PLAIN

    def prepare(self, oracle: SpeechOracle, plain: Mapping[str, Any], advance: Callable[[], None]) -> list[Mismatch]:
        self._oracle, self._plain, mismatches = oracle, plain, []
        for index, path in enumerate(self.workload.texts):
            self._greedy.append(decoded := self._transcribe(plain, [path])[0])
            self._follow(index, decoded.outputs)
            if decoded.text != (theirs := oracle.decode(decoded.token_ids)):
                mismatches.append(Mismatch(index, "output text", decoded.text, theirs))
            advance()
        return mismatches

    def run(self, options: Mapping[str, Any]) -> list[Decoded]:
        return self._greedy if options is self._plain else self._transcribe(options, self.workload.texts)

    def _transcribe(self, options: Mapping[str, Any], paths: Sequence[str]) -> list[Decoded]:
        request, results = speech_request_of(self._generator, options), []
        for start in range(0, len(paths), 2 * request.batch_size):  # a few at a time, since their features are kept
            for rows, windows in decoded_rows(request, paths[start : start + 2 * request.batch_size]):
                whole = whole_transcript(windows)
                segments = [(each.start, each.end, tuple(each.token_ids)) for each in whole.segments]
                results.append(Decoded(tuple(row.output for row in rows), segments, whole.text, whole.steps))
                if options is self._plain and self._generator.precision == "fp16":
                    self.sources.append(rows[0].source)
                    self.expected.append(list(rows[0].output))
        return results

    def against_oracle(self, index: int, decoded: Decoded, *, beams: bool) -> Difference | None:
        if beams:
            return self._against_beams(index, decoded)
        divergences, segments = self._follow(index, decoded.outputs)
        exact = self._generator.precision == "fp32"
        for fault in (each for each in divergences if not 0 <= each.behind <= (TIE["fp32"] if exact else FAR)):
            return _difference("fault", decoded, fault)
        if segments is not None and (difference := self._other_segments(decoded, segments)):
            return difference
        return _difference("tie" if exact else "rounding", decoded, divergences[0]) if divergences else None

    def _against_beams(self, index: int, decoded: Decoded) -> Difference | None:
        """transformers cannot be made to follow beams, so the outputs are compared as they are."""
        segments = self._searched(index)
        ours, theirs = decoded.token_ids, [token for *_, ids in segments for token in ids]
        if ours == theirs:
            return self._other_segments(decoded, segments)
        place, found, expected = first_difference(ours, theirs)
        exact = self._generator.precision == "fp32"
        return Difference("fault" if exact else "rounding", tuple(ours[:place]), found, expected)

    def _other_segments(self, decoded: Decoded, segments: list[Timed]) -> Difference | None:
        # Without timestamps, transformers ends every segment at its window's end, and we at the recording's.
        compared = slice(0 if self.workload.options.get("timestamps", True) else 2, None)
        pairs = zip([*decoded.segments, ()], [*segments, ()], strict=False)
        for ours, theirs in (pair for pair in pairs if pair[0][compared] != pair[1][compared]):
            return Difference("fault", (), None, None, times=(ours[:2], theirs[:2]))
        return None

    def against_greedy(self, index: int, decoded: Decoded, plain: Decoded) -> Difference | None:
        greedy = plain.outputs
        for window, (ours, theirs) in enumerate(zip([*decoded.outputs, ()], [*greedy, ()], strict=False)):
            if ours != theirs:
                place, _, expected = first_difference(ours, theirs)
                first, second = (
                    sum(each.behind for each in self._follow(index, outputs)[0] if each[:2] == (window, place))
                    for outputs in (decoded.outputs, greedy)
                )
                kind = "tie" if abs(first - second) <= TIE[self._generator.precision] else "fault"
                return _difference(kind, decoded, Divergence(window, place, expected, abs(first - second)))
        return None


def _difference(kind: Any, decoded: Decoded, divergence: Divergence) -> Difference:
    window, place, expected, behind = divergence
    output = (*decoded.outputs, ())[window]
    found = output[place] if place < len(output) else None
    ended = None in (found, expected) and math.isinf(behind)
    return Difference(kind, output[:place], found, expected, None, None if ended else behind, window)
