"""Results as `generate` shows them: output lines, changes, the trace, and the statistics."""

import json
import math
import re
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.text import Text

from seqdraft.cli.console import console, counted
from seqdraft.documents.document import Document
from seqdraft.documents.passage import Passage
from seqdraft.generator import Generator
from seqdraft.lines import Line
from seqdraft.runtime.result import Result
from seqdraft.runtime.text.edits import edits

BLANK = Result(text="", token_ids=[], steps=0, finish_reason="blank")
ALWAYS = ("text", "token_ids", "steps", "finish_reason", "truncated", "lossy", "unknown_source", "unknown_output")
BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")  # all that some reader takes for a line end
CONTROL = re.compile("[\x00-\x1f\x7f-\x9f]")


def plain_line(line: Line, result: Result) -> bytes:
    return BREAK.sub(" ", result.text).encode() + b"\n"


def json_line(line: Line, result: Result, with_edits: bool = False) -> bytes:
    """The input's record with the result's fields added. Where names clash, the input's gets `input_` before it."""
    given, fields, record = line.record or {}, _fields(result, line.text if with_edits else None), {}
    for name, value in given.items():
        if name in fields:
            while name in given or name in record:
                name = f"input_{name}"
        record[name] = value
    return _json(record | fields)


def json_passage(document: Document, passage: Passage, result: Result, with_edits: bool) -> bytes:
    """Where a passage is in its file, and its result's fields. Nothing for one that has no prose and no change."""
    old, new = passage.in_place(result.text)
    if not result.steps and old == new:
        return b""
    start, end = document.span(passage)
    record = {document.unit: passage.number, "start": start, "end": end} | _fields(result, None)
    changes = {"edits": [edit._asdict() for edit in document.edits(passage, result.text)]} if with_edits else {}
    return _json(record | changes)


def _json(record: dict[str, Any]) -> bytes:
    text = BREAK.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(record, ensure_ascii=False))
    return text.encode(errors="backslashreplace") + b"\n"  # half a surrogate pair stays the escape that it came as


def _fields(result: Result, source: str | None) -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in ALWAYS}
    if result.restored_output:
        fields |= {"restored_source": result.restored_source, "restored_output": result.restored_output}
    if source is not None:  # a blank line was never read, so it has not changed
        fields["edits"] = [] if result is BLANK else [edit._asdict() for edit in edits(source, result.text)]
    if result.logprobs is not None:
        fields["logprobs"] = [_finite(value) for value in result.logprobs]
    if result.score is not None:
        fields["score"] = _finite(result.score)
    if result.hypotheses:
        fields["hypotheses"] = [_fields(hypothesis, source) for hypothesis in result.hypotheses]
    if result.trace:
        fields["trace"] = [asdict(step) for step in result.trace]
    return fields


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None  # JSON has no infinity


def show_trace(generator: Generator, place: str, result: Result) -> None:
    """One row a step. Without colour, rejected tokens are [-so-] and the model's own token is {+so+}."""

    def decoded(before: tuple[int, ...], tokens: tuple[int, ...]) -> str:
        # A token's text depends on what precedes it: its leading space, or the first bytes of its character.
        start, whole = (generator.decode(before[-8:] + ids, special_tokens=True) for ids in ((), tokens))
        while not whole.startswith(start):
            start = start[:-1]
        return printable(whole[len(start) :])

    marks = colourless(console)
    console.print(f"{place}: {counted(len(result.token_ids), 'token')} in {counted(result.steps, 'step')}")
    output: tuple[int, ...] = ()
    for number, step in enumerate(result.trace, 1):
        row = Text.assemble((f"{number:4}  ", "dim"), (decoded(output, step.accepted), "green"))
        output += step.accepted
        rejected, own = decoded(output, step.rejected), decoded(output, (step.token,))
        if step.rejected:
            row.append(f"[-{rejected}-]" if marks else rejected, "red strike")
        console.print(row.append(f"{{+{own}+}}" if marks else own, "bold blue"))
        output += (step.token,)


def diff(source: str, output: str, marks: bool) -> Text:
    """The source with its changes. With `marks`, as without colour, they read [-old-]{+new+}."""

    def shown(text: str) -> str:
        return printable(BREAK.sub(" ", text))

    text, place = Text(), 0
    for start, end, old, new in edits(source, output):
        text.append(shown(source[place:start]))
        text.append(f"[-{shown(old)}-]" if marks and old else shown(old), "red strike")
        text.append(f"{{+{shown(new)}+}}" if marks and new else shown(new), "green underline")
        place = end
    return text.append(shown(source[place:]))


def colourless(screen: Console) -> bool:
    return screen.color_system is None or screen.no_color


def printable(text: str) -> str:
    """So that a text cannot steer the terminal."""
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class Statistics:
    """Counts what was generated."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._items = self._tokens = self._steps = 0
        self._seconds, self._lossy = 0.0, False

    def add(self, results: list[Result], seconds: float) -> None:
        self._items += len(results)
        self._seconds += seconds
        self._tokens += sum(len(result.token_ids) for result in results)
        self._steps += sum(result.steps for result in results)
        self._lossy |= any(result.lossy for result in results)

    def summary(self, generator: Generator, losses: Collection[str]) -> str:
        """`losses` are the ways in which text went missing."""
        done = f"{counted(self._items, self._unit)}, {counted(self._tokens, 'token')} in {self._seconds:.2f} s"
        rate = f": {self._tokens / self._steps:.2f} tokens per step" if self._steps else ""
        precision = generator.precision
        remarks = ["lossy (relaxed acceptance)"] if self._lossy else []
        if precision != "fp32" and not self._lossy:
            remarks.append(f"equal to plain {precision} decoding, which may differ from fp32")
        remarks += [f"with {' and '.join(sorted(losses))}"] if losses else []
        verdict = f", {', '.join(remarks or ['lossless'])}" if self._steps else ""
        return f"{done} on {generator.device} ({precision}){rate}{verdict}"
