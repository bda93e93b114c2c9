"""`seqdraft generate`."""

import hashlib
import json
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from seqdraft.cli.console import console, progress
from seqdraft.cli.flags import DecodingFlags, InputFlags, ModelFlags, flag, panel, speed, texts
from seqdraft.cli.output import file_status, is_stream, open_output
from seqdraft.cli.results import BLANK, Statistics, json_line, plain_line, show_trace
from seqdraft.cli.windows import windows, with_pauses
from seqdraft.errors import InputError, OptionError
from seqdraft.generator import Generator, session_of
from seqdraft.lines import Line, line_error, text_field
from seqdraft.runtime.loop import BATCH_SIZE
from seqdraft.runtime.result import Result

writing = panel("Output")


@dataclass
class OutputFlags:
    output: Annotated[Path | None, writing("A file. By default standard output.", "--output", "-o")] = None
    resume: Annotated[bool, writing("Continue an interrupted run into the same file.", "--resume")] = False
    jsonl: Annotated[bool, writing("Write JSON Lines, with each result's fields.", "--jsonl")] = False
    logprobs: Annotated[bool, writing("Add each token's log-probability. Needs --jsonl.", "--logprobs")] = False
    num_return_sequences: Annotated[int, writing("The best beams, or samples, for each line. Needs --jsonl.")] = 1
    trace: Annotated[bool, writing("Show what each step accepted and rejected.", "--trace")] = False
    quiet: Annotated[bool, writing("Show only warnings and errors.", "--quiet", "-q")] = False

    def options(self) -> dict[str, Any]:
        if not self.jsonl and (self.logprobs or self.num_return_sequences > 1):
            flag = "--logprobs" if self.logprobs else "--num-return-sequences"
            raise OptionError(f"{flag} needs --jsonl, since a plain line holds just one text. Add that.")
        return {"logprobs": self.logprobs, "num_return_sequences": self.num_return_sequences, "trace": self.trace}


def command(
    model: ModelFlags,
    source: InputFlags,
    sink: OutputFlags,
    decoding: DecodingFlags,
    drafter: Annotated[str, speed("auto, none, input, twin, blockwise, nar, ar, or a smaller model.")] = "auto",
    guess_field: Annotated[str | None, speed("The JSON field with a guess at each output, to draft from.")] = None,
    target_prefix_field: Annotated[str | None, texts("The JSON field with the start of each output.")] = None,
) -> None:
    """Generate one line of output for each line of input."""
    if sink.quiet:
        logging.getLogger("seqdraft").setLevel(logging.WARNING)
    options = decoding.options() | sink.options() | {"drafter": drafter}
    fields = {name: field for name, field in (("guess", guess_field), ("target_prefix", target_prefix_field)) if field}
    _check_fields(source, fields, options)
    if source.field is None and source.input and source.input.suffix in (".jsonl", ".ndjson"):
        console.print(f"Reading {source.input} as plain text. For JSON Lines, add --field NAME.", style="yellow")
    streamed = is_stream(source.input)
    with open_output(sink.output and sink.output.expanduser(), source.input, sink.resume) as output:
        total, checksum = (None, None) if streamed else _survey(source, fields)
        with model.open() as generator:
            generator.generate([], **options)  # a wrong option fails now, not once some input has come
            run = {"input": checksum, "model": _identity(generator), "--jsonl": sink.jsonl}
            done = output.begin(run | _deciding(options, source, fields))
            batch = decoding.batch_size or BATCH_SIZE, decoding.batch_tokens
            if total and not done and decoding.truncate is None:
                _check_sources(generator, source, decoding, total, show=not sink.quiet)

            lines: Iterable[Line | None] = islice(source.lines(), done, None)
            if file_status(source.input, sys.stdin) is None:
                lines = with_pauses(source.lines())
            statistics, spell = Statistics(plain=not sink.jsonl), json_line if sink.jsonl else plain_line
            typed = streamed and sys.stdin is not None and sys.stdin.isatty()
            show = not (sink.quiet or typed or output.interactive)  # a bar would garble the text around it
            try:
                with progress("Generating", total and total - done, show=show) as advance:
                    for window in windows(lines, *batch):
                        for part, results, seconds in _answers(generator, source, window, fields, options):
                            for line, result in zip(part, results, strict=True):
                                if result.trace:
                                    show_trace(generator, line, result)
                            output.write(list(map(spell, part, results)))
                            statistics.add(part, results, seconds)
                            advance(len(part))
                        if typed:
                            statistics.warn()
            finally:
                statistics.warn()
            summary = statistics.summary(generator)
    if not sink.quiet:
        console.print(summary, style="dim")


def _check_fields(source: InputFlags, fields: dict[str, str], options: dict[str, Any]) -> None:
    for name in fields:
        if source.field is None:
            raise OptionError(f"{flag(name)}-field needs JSON Lines input. Name the source's field with --field.")
        if name in options:
            raise OptionError(f"{flag(name)}-field cannot be combined with {flag(name)}. Leave one out.")


def _answers(
    generator: Generator, source: InputFlags, window: list[Line], fields: dict[str, str], options: dict[str, Any]
) -> Iterator[tuple[list[Line], list[Result], float]]:
    """The window's lines, their results and the seconds taken. The lines before a bad one come before its error."""
    filled, started = [line for line in window if not line.blank], time.perf_counter()
    each = {
        name: [text_field(source.input, line, field, optional=True) for line in filled]
        for name, field in fields.items()
    }
    try:
        results = iter(generator.generate([line.text for line in filled], **options, **each))
    except InputError as error:
        bad = filled[error.index].number
        if before := [line for line in window if line.number < bad]:
            yield from _answers(generator, source, before, fields, options)
        raise line_error(source.input, bad, error.reason) from error
    yield window, [BLANK if line.blank else next(results) for line in window], time.perf_counter() - started


def _survey(source: InputFlags, fields: dict[str, str]) -> tuple[int, str]:
    """Read a file through before loading the model. -> its number of lines and their checksum"""
    total, checksum = 0, hashlib.sha256()
    missing = set(fields.values())
    for line in source.lines():
        total = line.number
        checksum.update(json.dumps(line.record or line.text).encode() + b"\n")
        missing -= {name for name in fields.values() if text_field(source.input, line, name, optional=True) is not None}
    if total and missing:
        console.print(f"No line has the field {min(missing)!r}.", style="yellow")
    return total, checksum.hexdigest()


def _check_sources(generator: Generator, source: InputFlags, decoding: DecodingFlags, total: int, show: bool) -> None:
    """Find a source that is too long now, and not hours into the run."""
    prefix = decoding.options()["prefix"]
    with progress("Checking", total, show=show) as advance:
        for line in source.lines():
            if not line.blank:
                with source.numbering([line]):
                    generator.encode(line.text, prefix, src_lang=decoding.src_lang, tgt_lang=decoding.tgt_lang)
            advance(1)


def _identity(generator: Generator) -> list[Any]:
    """What makes two bundles write the same text, wherever they are kept."""
    manifest = session_of(generator).bundle.manifest
    files = manifest.files.items()
    tokenizers = {name: file.sha256 for name, file in files if not name.endswith((".onnx", ".safetensors"))}
    return [manifest.fingerprint, manifest.precision, manifest.capacity.output, manifest.generation, tokenizers]


def _deciding(options: dict[str, Any], source: InputFlags, fields: dict[str, str]) -> dict[str, Any]:
    """The flags that a resumed run must repeat. The batch may change, since memory is why many runs stop."""
    named = options | {"field": source.field} | {f"{name}_field": field for name, field in fields.items()}
    return {flag(name): value for name, value in named.items() if name not in ("batch_size", "batch_tokens")}
