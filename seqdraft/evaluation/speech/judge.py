"""Judging a transcript's tokens and segment times by transformers'."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from seqdraft.errors import Option, OptionError
from seqdraft.evaluation.judge import FAR, TIE, Difference, Judge, Mismatch, first_difference
from seqdraft.evaluation.speech.oracle import Departure, SpeechOracle, Timed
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


class Written(NamedTuple):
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
        self._greedy: list[Written] = []
        self._follow = cache(lambda index, outputs: self._oracle.follow(workload.samples(index), outputs))
        self._searched = cache(lambda index: self._oracle.transcribe(workload.samples(index), beams))

    def checked(self, options: dict[str, Any]) -> dict[str, Any]:
        speech_request_of(self._generator, options | PLAIN).language(options.get("language"))
        return options | PLAIN

    def prepare(self, oracle: SpeechOracle, plain: Mapping[str, Any], advance: Callable[[], None]) -> list[Mismatch]:
        self._oracle, self._plain, mismatches = oracle, plain, []
        for index, path in enumerate(self.workload.texts):
            self._greedy.append(written := self._transcribe(plain, [path])[0])
            self._follow(index, written.outputs)
            if written.text != (theirs := oracle.decode(written.token_ids)):
                mismatches.append(Mismatch(index, "output text", written.text, theirs))
            advance()
        return mismatches

    def run(self, options: Mapping[str, Any]) -> list[Written]:
        return self._greedy if options is self._plain else self._transcribe(options, self.workload.texts)

    def _transcribe(self, options: Mapping[str, Any], paths: Sequence[str]) -> list[Written]:
        request, results = speech_request_of(self._generator, options), []
        for start in range(0, len(paths), 2 * request.batch_size):  # a few at a time, since their features are kept
            for rows, windows in decoded_rows(request, paths[start : start + 2 * request.batch_size]):
                whole = whole_transcript(windows)
                segments = [(each.start, each.end, tuple(each.token_ids)) for each in whole.segments]
                results.append(Written(tuple(row.output for row in rows), segments, whole.text, whole.steps))
                if options is self._plain and self._generator.precision == "fp16":
                    self.sources.append(rows[0].source)
                    self.expected.append(list(rows[0].output))
        return results

    def against_oracle(self, index: int, written: Written, *, beams: bool) -> Difference | None:
        if beams:
            return self._against_beams(index, written)
        departures, segments = self._follow(index, written.outputs)
        exact = self._generator.precision == "fp32"
        for fault in (each for each in departures if not 0 <= each.behind <= (TIE["fp32"] if exact else FAR)):
            return _difference("fault", written, fault)
        if segments is not None and (difference := self._other_segments(written, segments)):
            return difference
        return _difference("tie" if exact else "rounding", written, departures[0]) if departures else None

    def _against_beams(self, index: int, written: Written) -> Difference | None:
        """transformers cannot be made to follow beams, so the outputs are compared as they are."""
        segments = self._searched(index)
        ours, theirs = written.token_ids, [token for *_, ids in segments for token in ids]
        if ours == theirs:
            return self._other_segments(written, segments)
        place, found, expected = first_difference(ours, theirs)
        exact = self._generator.precision == "fp32"
        return Difference("fault" if exact else "rounding", tuple(ours[:place]), found, expected)

    def _other_segments(self, written: Written, segments: list[Timed]) -> Difference | None:
        # Without timestamps, transformers ends every segment at its window's end, and we at the recording's.
        compared = slice(0 if self.workload.options.get("timestamps", True) else 2, None)
        pairs = zip([*written.segments, ()], [*segments, ()], strict=False)
        for ours, theirs in (pair for pair in pairs if pair[0][compared] != pair[1][compared]):
            return Difference("fault", (), None, None, times=(ours[:2], theirs[:2]))
        return None

    def against_greedy(self, index: int, written: Written, plain: Written) -> Difference | None:
        greedy = plain.outputs
        for window, (ours, theirs) in enumerate(zip([*written.outputs, ()], [*greedy, ()], strict=False)):
            if ours != theirs:
                place, _, expected = first_difference(ours, theirs)
                first, second = (
                    sum(each.behind for each in self._follow(index, outputs)[0] if each[:2] == (window, place))
                    for outputs in (written.outputs, greedy)
                )
                kind = "tie" if abs(first - second) <= TIE[self._generator.precision] else "fault"
                return _difference(kind, written, Departure(window, place, expected, abs(first - second)))
        return None


def _difference(kind: Any, written: Written, departure: Departure) -> Difference:
    window, place, expected, behind = departure
    output = (*written.outputs, ())[window]
    found = output[place] if place < len(output) else None
    ended = None in (found, expected) and math.isinf(behind)
    return Difference(kind, output[:place], found, expected, None, None if ended else behind, window)
