"""Comparing each drafter's tokens and segment times with transformers'."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any, NamedTuple

from seqdraft.errors import Option, OptionError
from seqdraft.evaluation.speech.oracle import Departure, SpeechOracle, Timed
from seqdraft.evaluation.speech.workload import SpeechWorkload
from seqdraft.evaluation.verify import FAR, TIE, Check, Difference, Mismatch, runs_of
from seqdraft.evaluation.workload import BEAMS
from seqdraft.generator import Generator, plan_of, session_of
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.row import Source
from seqdraft.speech.transcript import whole_transcript
from seqdraft.speech.witness import witness

# transformers has no fallback or silence test by default, and only a window that was not sampled can match.
PLAIN = {"temperature": 0, "no_speech_threshold": None, "word_timestamps": False, "vad_filter": False}
PLAIN |= dict.fromkeys(("logprob_threshold", "compression_ratio_threshold"))
PLAIN |= dict.fromkeys(("batched", "best_of", "clip_timestamps", "hotwords"))


class Written(NamedTuple):
    outputs: tuple[Ids, ...]  # of each window, with its prompt
    segments: list[Timed]
    text: str
    steps: int


class SpeechVerification:
    def __init__(self, workload: SpeechWorkload, generator: Generator, drafters: Sequence[str] = ()) -> None:
        workload.allow("verify", BEAMS)
        for name in (name for name in PLAIN if workload.options.get(name)):
            raise OptionError(
                "verify does not take ", Option(name), ": it compares with transformers' defaults. Leave it out."
            )
        self.workload, self._generator = workload, generator
        drafters, beams = drafters or (*generator.drafters, "auto"), workload.settings(session_of(generator).text).beams
        self.runs = {name: run | PLAIN for name, run in runs_of(workload, drafters)}
        self._beams = workload.pick(BEAMS) | {"num_beams": beams.num_beams}
        for name, run in runs_of(workload, drafters, beams.num_beams) if beams.num_beams > 1 else ():
            suffix = "" if run["drafter"] == "none" else f", beam {beams.num_beams}"
            self.runs[name + suffix] = run | PLAIN
        for options in self.runs.values():
            plan_of(generator, options).language(options.get("language"))
        self.sources: list[Source] = []  # for the range check: each recording's first window, and its output
        self.expected: list[list[int]] = []
        self._greedy: list[Written] = []
        self._follow = cache(lambda index, outputs: self._oracle.follow(workload.samples(index), outputs))
        self._searched = cache(lambda index: self._oracle.transcribe(workload.samples(index), self._beams))

    def prepare(self, oracle: SpeechOracle, advance: Callable[[], None] = lambda: None) -> list[Mismatch]:
        self._oracle, mismatches = oracle, []
        for index, path in enumerate(self.workload.texts):
            self._greedy.append(written := self._transcribe("greedy", [path])[0])
            self._follow(index, written.outputs)
            if written.text != (theirs := oracle.decode([token for *_, ids in written.segments for token in ids])):
                mismatches.append(Mismatch(index, "output text", written.text, theirs))
            advance()
        return mismatches

    def checks(self) -> Iterator[Check]:
        """One for each run. Below fp32, only greedy is held to transformers, and the drafters to greedy."""
        for name in self.runs:
            results = self._greedy if name == "greedy" else self._transcribe(name, self.workload.texts)
            tokens = sum(len(ids) for each in results for *_, ids in each.segments)
            beams = self.runs[name]["num_beams"] != 1
            direct = name == "greedy" or beams or self._generator.precision == "fp32"
            judge = self._against_beams if beams else self._against_oracle if direct else self._against_greedy
            judged = enumerate(map(judge, range(len(results)), results))
            found = {index: difference for index, difference in judged if difference}
            yield Check(name, "transformers" if direct else "greedy", tokens / sum(r.steps for r in results), found)

    def _transcribe(self, name: str, paths: Sequence[str]) -> list[Written]:
        plan, results = plan_of(self._generator, self.runs[name]), []
        for start in range(0, len(paths), 2 * plan.batch_size):  # a few at a time, since their features are kept
            for rows, windows in witness(plan, paths[start : start + 2 * plan.batch_size]):
                whole = whole_transcript(windows)
                segments = [(each.start, each.end, tuple(each.token_ids)) for each in whole.segments]
                results.append(Written(tuple(row.output for row in rows), segments, whole.text, whole.steps))
                if name == "greedy" and self._generator.precision == "fp16":
                    self.sources.append(rows[0].source)
                    self.expected.append(list(rows[0].output))
        return results

    def _against_oracle(self, index: int, written: Written) -> Difference | None:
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
        ours, theirs = ([token for *_, ids in each for token in ids] for each in (written.segments, segments))
        for place, (found, expected) in enumerate(zip_longest(ours, theirs)):
            if found != expected:
                exact = self._generator.precision == "fp32"
                return Difference("fault" if exact else "rounding", tuple(ours[:place]), found, expected)
        return self._other_segments(written, segments)

    def _other_segments(self, written: Written, segments: list[Timed]) -> Difference | None:
        # Without timestamps, transformers ends every segment at its window's end, and we at the recording's.
        compared = slice(0 if self.workload.options.get("timestamps", True) else 2, None)
        pairs = zip([*written.segments, ()], [*segments, ()], strict=False)
        for ours, theirs in (pair for pair in pairs if pair[0][compared] != pair[1][compared]):
            return Difference("fault", (), None, None, times=(ours[:2], theirs[:2]))
        return None

    def _against_greedy(self, index: int, written: Written) -> Difference | None:
        greedy = self._greedy[index].outputs
        for window, (ours, theirs) in enumerate(zip([*written.outputs, ()], [*greedy, ()], strict=False)):
            pairs = enumerate(zip([*ours, None], [*theirs, None], strict=False))
            for place, (_, expected) in (each for each in pairs if each[1][0] != each[1][1]):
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
