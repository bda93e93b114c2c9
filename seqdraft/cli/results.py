"""Results as `generate` shows them: output lines, the trace, and the statistics."""

import json
import math
import re
from dataclasses import asdict
from typing import Any

from rich.text import Text

from seqdraft.cli.console import console, counted
from seqdraft.generator import Generator
from seqdraft.lines import Line
from seqdraft.runtime.result import Result

BLANK = Result(text="", token_ids=[], steps=0, finish_reason="blank")
BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")  # all that some reader takes for a line end
CONTROL = re.compile("[\x00-\x1f\x7f-\x9f]")
NAMED = 5  # line numbers listed in a warning


def plain_line(line: Line, result: Result) -> bytes:
    return BREAK.sub(" ", result.text).encode() + b"\n"


def json_line(line: Line, result: Result) -> bytes:
    """The input's record with the result's fields added. Where names clash, the input's gets `input_` before it."""
    given, fields, record = line.record or {}, _fields(result), {}
    for name, value in given.items():
        if name in fields:
            while name in given or name in record:
                name = f"input_{name}"
        record[name] = value
    text = BREAK.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(record | fields, ensure_ascii=False))
    return text.encode(errors="backslashreplace") + b"\n"  # half a surrogate pair stays the escape that it came as


def _fields(result: Result) -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in ("text", "token_ids", "steps", "finish_reason")}
    fields |= {"truncated": result.truncated, "lossy": result.lossy}
    if result.logprobs is not None:
        fields["logprobs"] = [_finite(value) for value in result.logprobs]
    if result.score is not None:
        fields["score"] = _finite(result.score)
    if result.hypotheses:
        fields["hypotheses"] = [_fields(hypothesis) for hypothesis in result.hypotheses]
    if result.trace:
        fields["trace"] = [asdict(step) for step in result.trace]
    return fields


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None  # JSON has no infinity


def show_trace(generator: Generator, line: Line, result: Result) -> None:
    """One row a step. Without colour, rejected tokens are [-so-] and the model's own token is {+so+}."""

    def spelt(before: tuple[int, ...], tokens: tuple[int, ...]) -> str:
        # A token's text depends on what precedes it: its leading space, or the first bytes of its character.
        start, whole = (generator.decode(before[-8:] + ids, special_tokens=True) for ids in ((), tokens))
        while not whole.startswith(start):
            start = start[:-1]
        return CONTROL.sub(lambda match: repr(match[0])[1:-1], whole[len(start) :])

    marks = console.color_system is None or console.no_color
    console.print(f"Line {line.number}: {counted(len(result.token_ids), 'token')} in {counted(result.steps, 'step')}")
    output: tuple[int, ...] = ()
    for number, step in enumerate(result.trace, 1):
        row = Text.assemble((f"{number:4}  ", "dim"), (spelt(output, step.accepted), "green"))
        output += step.accepted
        rejected, own = spelt(output, step.rejected), spelt(output, (step.token,))
        if step.rejected:
            row.append(f"[-{rejected}-]" if marks else rejected, "red strike")
        console.print(row.append(f"{{+{own}+}}" if marks else own, "bold blue"))
        output += (step.token,)


class Statistics:
    """Counts what was generated, and remembers the first few lines that deserve a warning."""

    def __init__(self, plain: bool) -> None:
        self._plain = plain
        self._lines = self._tokens = self._steps = 0
        self._seconds, self._lossy = 0.0, False
        self._warnings: dict[str, tuple[int, list[int]]] = {}

    def add(self, lines: list[Line], results: list[Result], seconds: float) -> None:
        self._lines += len(lines)
        self._seconds += seconds
        for line, result in zip(lines, results, strict=True):
            self._tokens += len(result.token_ids)
            self._steps += result.steps
            self._lossy |= result.lossy
            for warning, applies in (
                ("Source cut by --truncate on {}.", result.truncated),
                (
                    "Output cut off at the length limit on {}. Raise --max-new-tokens, or the bundle's --max-output.",
                    result.finish_reason == "length",
                ),
                ("Line breaks became spaces on {}. --jsonl keeps them.", self._plain and BREAK.search(result.text)),
            ):
                if applies:
                    count, numbers = self._warnings.get(warning, (0, []))
                    self._warnings[warning] = count + 1, [*numbers, line.number][:NAMED]

    def warn(self) -> None:
        for warning, (count, numbers) in self._warnings.items():
            more = f" and {count - NAMED:,} more" if count > NAMED else ""
            place = f"{'line' if count == 1 else 'lines'} {', '.join(map(str, numbers))}{more}"
            console.print(warning.format(place), style="yellow")
        self._warnings = {}

    def summary(self, generator: Generator) -> str:
        done = f"{counted(self._lines, 'line')}, {counted(self._tokens, 'token')} in {self._seconds:.2f} s"
        rate = f": {self._tokens / self._steps:.2f} tokens per step" if self._steps else ""
        loss = f", {'lossy (relaxed acceptance)' if self._lossy else 'lossless'}" if self._steps else ""
        return f"{done} on {generator.device} ({generator.precision}){rate}{loss}"
