"""`seqdraft generate`."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console

from seqdraft.bundle.cache import digest
from seqdraft.cli.console import console, progress
from seqdraft.cli.flags import DecodingFlags, Factories, InputFlags, ModelFlags, flag, panel, speed, texts
from seqdraft.cli.items import DocumentReader, LineReader, windows
from seqdraft.cli.output import Output, is_stream, open_output, resume_key
from seqdraft.cli.results import BLANK, Statistics, colourless, diff, json_line, plain_line, show_trace
from seqdraft.documents.document import check_format, check_line_width
from seqdraft.documents.formats import FORMATS, LINES, format_of
from seqdraft.documents.formats.gettext import SEPARATOR
from seqdraft.documents.glossary_file import read_glossary
from seqdraft.documents.notes import Notes
from seqdraft.documents.rewriter import check_split
from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.generator import Generator
from seqdraft.lines import Line, is_stdin
from seqdraft.runtime.model.batch import BATCH_SIZE
from seqdraft.runtime.result import Result

writing, documents = panel("Output"), panel("Documents")
JSON_LINES = (".jsonl", ".ndjson")


@dataclass
class OutputFlags:
    output: Annotated[Path | None, writing("A file. By default standard output.", "--output", "-o")] = None
    resume: Annotated[bool, writing("Continue an interrupted run into the same file.", "--resume")] = False
    jsonl: Annotated[bool, writing("Write JSON Lines, with each result's fields.", "--jsonl")] = False
    edits: Annotated[bool, writing("Write JSON Lines, with each change to the source too.", "--edits")] = False
    diff: Annotated[bool, writing("Show the changes to the source in colour.", "--diff")] = False
    logprobs: Annotated[bool, writing("Add each token's log-probability. Needs --jsonl.", "--logprobs")] = False
    num_return_sequences: Annotated[int, writing("The best beams, or samples, for each line. Needs --jsonl.")] = 1
    trace: Annotated[bool, writing("Show what each step accepted and rejected.", "--trace")] = False
    quiet: Annotated[bool, writing("Show only warnings and errors.", "--quiet", "-q")] = False

    def __post_init__(self) -> None:
        self.jsonl |= self.edits

    def options(self) -> dict[str, Any]:
        if not self.jsonl and (self.logprobs or self.num_return_sequences > 1):
            flag = "--logprobs" if self.logprobs else "--num-return-sequences"
            raise OptionError(f"{flag} needs --jsonl, since a plain line holds just one text. Add that.")
        return {"logprobs": self.logprobs, "num_return_sequences": self.num_return_sequences, "trace": self.trace}

    @property
    def diff_is_output(self) -> bool:
        """Where plain lines would go to the screen or a pager. Otherwise the changes go to standard error."""
        return self.diff and not self.jsonl and is_stdin(self.output)

    def spelling(self) -> Callable[[Line, Result], bytes]:
        if not self.diff_is_output:
            return partial(json_line, with_edits=self.edits) if self.jsonl else plain_line
        screen = Console(soft_wrap=True, highlight=False)

        def diff_line(line: Line, result: Result) -> bytes:
            with screen.capture() as captured:
                screen.print("" if result is BLANK else diff(line.text, result.text, colourless(screen)))
            return captured.get().encode(errors="backslashreplace")

        return diff_line


def command(
    factories: Factories,
    model: ModelFlags,
    source: InputFlags,
    sink: OutputFlags,
    decoding: DecodingFlags,
    format: Annotated[
        str | None,
        documents(f"{', '.join(FORMATS)} or {LINES}. By default the input's extension decides, or else it is {LINES}."),
    ] = None,
    split: Annotated[str | None, documents("sentences, or chunks of as many as fit: decode each by itself.")] = None,
    glossary: Annotated[Path | None, documents("A CSV or TSV of terms to keep, each with any translation.")] = None,
    max_line_width: Annotated[int | None, documents("Wrap subtitles to this many characters. By default 42.")] = None,
    drafter: Annotated[str, speed("auto, none, input, twin, blockwise, nar, ar, or a smaller model.")] = "auto",
    guess_field: Annotated[str | None, speed("The JSON field with a guess at each output, to draft from.")] = None,
    target_prefix_field: Annotated[str | None, texts("The JSON field with the start of each output.")] = None,
) -> None:
    """Generate one line of output for each line of input, or rewrite the prose of a document."""
    if sink.quiet:
        logging.getLogger("seqdraft").setLevel(logging.WARNING)
    options = decoding.options() | sink.options() | {"drafter": drafter}
    fields = {name: field for name, field in (("guess", guess_field), ("target_prefix", target_prefix_field)) if field}
    guessed, format = format is None, _format(source) if format is None else None if format == LINES else format
    with _naming_format(format if guessed else None):
        _check_flags(source, format, split, glossary, fields, options)
    check_line_width(format, max_line_width)
    terms = None if glossary is None else read_glossary(glossary.expanduser(), source.encoding)
    if (
        glossary
        and sink.output
        and (output_path := sink.output.expanduser()).exists()
        and output_path.samefile(glossary.expanduser())
    ):
        raise OptionError("The output is the same file as the glossary. Choose another output.")
    if format is None and source.field is None and source.input and source.input.suffix.lower() in JSON_LINES:
        console.print(f"Reading {source.input} as plain text. For JSON Lines, add --field NAME.", style="yellow")
    unit = "passage" if format else "line"
    with open_output(sink.output and sink.output.expanduser(), source.input, sink.resume, unit) as output:
        with _naming_format(format if guessed else None):
            reader: LineReader | DocumentReader = (
                DocumentReader(source, format, split, options, sink.jsonl, sink.edits, terms, max_line_width)
                if format
                else LineReader(source, fields, split, options, sink.spelling(), sink.jsonl, terms, guessed)
            )
        output.needs_mark = reader.needs_mark
        with model.open(factories) as generator:
            # A wrong option fails now, not once some input has come.
            generator.generate([], **reader.start(generator))
            shaped: dict[str, Any] = {f"{name}_field": field for name, field in fields.items()}
            shaping: dict[str, Any] = {
                "format": format,
                "split": split,
                "edits": sink.edits,
                "encoding": format and source.encoding,
            }
            shaping |= {"glossary": terms and digest(terms.terms), "max_line_width": max_line_width}
            shaped |= {"field": source.field, "jsonl": sink.jsonl}
            shaped |= {name: value for name, value in shaping.items() if value}
            done = output.begin(resume_key(generator, options | shaped) | {"input": reader.checksum})
            if reader.total and not done and decoding.truncate is None:
                with progress("Checking", reader.total, show=not sink.quiet) as advance:
                    for _ in reader.check(generator):  # a source that is too long fails now, not hours into the run
                        advance(1)
            statistics, batch = Statistics(unit), (decoding.batch_size or BATCH_SIZE, decoding.batch_tokens)
            typed = not format and is_stream(source.input) and sys.stdin is not None and sys.stdin.isatty()
            changes = sink.diff and not (sink.diff_is_output and not format)
            losses = _work(
                generator, reader, output, done, batch, statistics, typed=typed, changes=changes, quiet=sink.quiet
            )
            summary = statistics.summary(generator, losses)
    if not sink.quiet:
        console.print(summary, style="dim")


def _work(
    generator: Generator,
    reader: Any,
    output: Output,
    done: int,
    batch: tuple[int, int | None],
    statistics: Statistics,
    *,
    typed: bool,
    changes: bool,
    quiet: bool,
) -> set[str]:
    """Return the ways in which text was lost."""
    notes = Notes(reader.unit)
    show = not (quiet or typed or output.interactive)  # a bar would garble the text around it
    try:
        with progress("Generating", reader.total and reader.total - done, show=show) as advance:
            for window in windows(reader.items(done), *batch):
                started = time.perf_counter()
                for items, answers in reader.answers(generator, window):
                    results = [answer.result for answer in answers]
                    statistics.add(results, time.perf_counter() - started)
                    for item, (result, noted) in zip(items, answers, strict=True):
                        place = f"{reader.unit.capitalize()} {item.number}"
                        notes.add(item.number, result, noted)
                        if result.trace:
                            show_trace(generator, place, result)
                        if changes and result is not BLANK and result.text != item.text:
                            old, new = (each.text.replace(SEPARATOR, " | ") for each in (item, result))
                            console.print(f"{place}:", diff(old, new, colourless(console)))
                    output.write(list(map(reader.written, items, results)))
                    advance(len(items))
                if typed:
                    notes.warn()
    finally:
        notes.warn()
    return notes.losses


def _format(source: InputFlags) -> str | None:
    """By the input's extension. With a field, anything but a table is JSON Lines."""
    if source.field is None:
        return format_of(source.input)
    suffix = source.input.suffix.lower() if source.input else ""
    return next((name for name in ("csv", "tsv") if suffix in FORMATS[name].suffixes), None)


def _check_flags(
    source: InputFlags,
    format: str | None,
    split: str | None,
    glossary: Path | None,
    fields: dict[str, str],
    options: dict[str, Any],
) -> None:
    if format is not None:
        check_format(format, source.field)
    if pieces := "--format" if format is not None else "--split" if split is not None else glossary and "--glossary":
        check_split(split, options)
    for name in fields:
        if pieces:
            raise OptionError(f"{flag(name)}-field is for a whole line, which {pieces} cuts up. Leave one out.")
        if source.field is None:
            raise OptionError(f"{flag(name)}-field needs JSON Lines input. Name the source's field with --field.")
        if name in options:
            raise OptionError(f"{flag(name)}-field cannot be combined with {flag(name)}. Leave one out.")


@contextmanager
def _naming_format(guessed: str | None) -> Iterator[None]:
    """An error may be the first that a user hears of the format which their file's extension chose."""
    try:
        yield
    except OptionError as error:
        if guessed is None:
            raise
        advice = f" The file's extension made its format {guessed}. For one text a line, add --format {LINES}."
        raise SeqdraftError(*error.parts, advice) from error
