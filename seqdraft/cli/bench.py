"""`seqdraft bench`: speed, memory and agreement of each drafter, beside other libraries."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from seqdraft.bundle.manifest import PRECISIONS
from seqdraft.bundle.staging import staged_file
from seqdraft.cli.console import progress
from seqdraft.cli.flags import DecodingFlags, InputFlags, ModelFlags, as_arguments, flag, loading, panel
from seqdraft.cli.recordings import Files, given, recordings, refuse_for_text, transcripts
from seqdraft.cli.transcribe import TESTS, SpeechFlags
from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.export.entry import find_bundle
from seqdraft.generator import session_of
from seqdraft.lines import Line, read_lines

if TYPE_CHECKING:
    from seqdraft.evaluation.bench import Bench
    from seqdraft.evaluation.report import Figures
    from seqdraft.evaluation.systems import SystemOutput

comparing = panel("Comparison")


@dataclass
class ComparisonFlags:
    """Shared with `verify`."""

    drafter: Annotated[
        list[str] | None, comparing("A drafter or a smaller model. Repeatable. By default all, and auto.")
    ] = None
    limit: Annotated[
        int | None, comparing("Use only the first N lines that have text, or recordings.", min=1, metavar="N")
    ] = None
    checkpoint: Annotated[str | None, comparing("The bundle's checkpoint, if it has moved since export.")] = None

    def lines(self, source: InputFlags) -> list[Line]:
        return list(islice((line for line in source.lines() if not line.blank), self.limit))


@dataclass
class PrecisionsFlags(ModelFlags):
    precision: Annotated[list[str] | None, loading("Those to compare, as fp32,int8.")] = None  # type: ignore[assignment]

    def each(self) -> list[ModelFlags]:
        """fp32 first, since the others are measured against it."""
        names = dict.fromkeys(" ".join(self.precision or ()).replace(",", " ").split())
        for unknown in (name for name in names if name not in PRECISIONS):
            raise OptionError(
                f"--precision cannot be {unknown!r}. Use {', '.join(PRECISIONS)}, or several with commas."
            )
        ordered: list[Any] = sorted(names, key=lambda name: name != "fp32")
        return [ModelFlags(**asdict(self) | {"precision": name}) for name in ordered or [None]]


def command(
    model: PrecisionsFlags,
    source: InputFlags,
    comparison: ComparisonFlags,
    decoding: DecodingFlags,
    listening: SpeechFlags,
    files: Files = None,
    variant: Annotated[
        list[str] | None,
        comparing("One more row, as drafter=ar,block-size=4,accept-top=3. Repeatable.", metavar="OPTIONS"),
    ] = None,
    peers: Annotated[str | None, comparing("ctranslate2,transformers, or for speech faster-whisper; or none.")] = None,
    repeats: Annotated[int | None, comparing("Passes over the input. By default 1, or 3 in batches.", min=1)] = None,
    references: Annotated[
        list[Path] | None, comparing("Correct outputs, line for line or as NAME<tab>TEXT for speech. Repeatable.")
    ] = None,
    metric: Annotated[
        str | None, comparing("bleu (with chrF), rouge or wer. Without --references, against greedy's output.")
    ] = None,
    json_file: Annotated[Path | None, comparing("Write every figure to this file.", "--json")] = None,
    plot: Annotated[Path | None, comparing("Draw the results in this .png, .svg or .pdf file.")] = None,
) -> None:
    """Time each drafter and precision on your own file, beside other libraries, and say what to deploy."""
    from seqdraft.evaluation.bench import Bench
    from seqdraft.evaluation.choice import choose
    from seqdraft.evaluation.plot import draw, plot_format
    from seqdraft.evaluation.quality import QualityJudge
    from seqdraft.evaluation.report import summarise
    from seqdraft.evaluation.speech.bench import SpeechBench
    from seqdraft.evaluation.speech.workload import SpeechWorkload
    from seqdraft.evaluation.table import render
    from seqdraft.evaluation.workload import Workload

    libraries = list(dict.fromkeys((peers or "").lower().replace(",", " ").split())) if peers != "none" else []
    for unknown in (name for name in libraries if name not in Bench.peers + SpeechBench.peers):
        raise OptionError(
            f"Unknown peer {unknown!r}. Use {' or '.join(Bench.peers)}, both with a comma, or none. "
            "For speech, use faster-whisper."
        )
    variants, references = [_variant(text) for text in variant or ()], references or []
    kind = plot_format(plot) if plot else ""
    _check_outputs([json_file, plot], [source.input, *references, *(files or ())])
    settings, whole = (comparison.drafter or (), model.threads, model.max_cache_bytes, variants), not comparison.limit

    first, *others = model.each()
    with first.open() as generator:
        bundle = session_of(generator).bundle
        if bundle.manifest.architecture.audio:
            sounds = list(islice(recordings(files, source, references), comparison.limit))
            wanted = [transcripts(path, source.encoding, sounds, whole=whole) for path in references]
            options = given(listening) | decoding.options(TESTS)
            speech = SpeechBench(SpeechWorkload(bundle, list(map(str, sounds)), options), generator, *settings)
            scorer = (
                QualityJudge(metric or "wer", wanted, speech.writes_english(generator)) if wanted or metric else None
            )
            bench: Bench = speech
        else:
            refuse_for_text(files, given(listening))
            lines = comparison.lines(source)
            wanted = [_references(path, source.encoding, lines, whole=whole) for path in references]
            scorer = QualityJudge("bleu" if metric is None else metric, wanted) if wanted or metric else None
            with source.numbering(lines):
                bench = Bench(Workload(bundle, [line.text for line in lines], decoding.options()), generator, *settings)
    for unsuited in (name for name in libraries if name not in bench.peers):
        raise OptionError(f"{unsuited} is no peer for this model. Use {' or '.join(bench.peers)}, or none.")
    for other in others:
        with other.open() as generator:
            bench.add_precision(generator)
    for library in bench.peers if peers is None else libraries:
        bench.add_peer(library, comparison.checkpoint)
    fp32, notes = _full_precision(bench, first, comparison.checkpoint)
    repeats = repeats or (3 if (decoding.batch_size or 1) > 1 else 1)
    with progress("Timing", len(bench.calls()) * repeats) as advance:
        bench.run(repeats, lambda: advance(1))

    report = summarise(bench, scorer, fp32, notes)
    report.choices = choose(
        report.systems, bench.beams, partial(_command, first, asdict(decoding) | given(listening), bench)
    )
    print(render(report), flush=True)
    if json_file:
        with _writing(json_file) as staged:
            staged.write_text(json.dumps(asdict(report), indent=2) + "\n")
    if plot:
        with _writing(plot) as staged:
            draw(report, staged, kind)


def _command(model: ModelFlags, flags: dict[str, Any], bench: "Bench", system: "Figures") -> list[str]:
    """The command line that generates as one row did."""
    from seqdraft.evaluation.workload import VARIABLE

    opening = asdict(model) | {"model": None, "device": bench.machine.device, "precision": system.precision}
    flags = flags | dict.fromkeys(VARIABLE) | system.options
    checkpoint = bench.workload.bundle.manifest.generation
    if checkpoint.get("do_sample"):
        flags["do_sample"] = False
    if system.beams != (checkpoint.get("num_beams") or 1):
        flags["num_beams"] = system.beams
    words = (
        ["transcribe", model.model, "FILE"]
        if bench.workload.bundle.manifest.architecture.audio
        else ["generate", model.model]
    )
    return ["seqdraft", *words, *as_arguments(opening | {"drafter": system.drafter} | flags)]


def _variant(text: str) -> dict[str, Any]:
    """The options of `generate` that one --variant names. `generate` checks their ranges."""
    from seqdraft.evaluation.workload import VARIABLE

    kinds = {"drafter": str} | dict.fromkeys(VARIABLE, int) | {"accept_tolerance": float}
    options: dict[str, Any] = {}
    for part in text.split(","):
        name, _, value = (word.strip() for word in part.partition("="))
        name = name.replace("-", "_")
        if name not in kinds or name in options or not value:
            names = ", ".join(kinds).replace("_", "-")
            raise OptionError(f"--variant cannot use {part!r}. Join NAME=VALUE with commas, each once, from: {names}.")
        try:
            options[name] = kinds[name](value)
        except ValueError as error:
            needed = "a whole number" if kinds[name] is int else "a number"
            raise OptionError(f"In --variant, {flag(name)} must be {needed}, not {value!r}.") from error
    return options


def _full_precision(
    bench: "Bench", model: ModelFlags, moved: str | None
) -> "tuple[list[SystemOutput] | None, list[str]]":
    """-> the fp32 output where only lower precisions are timed, and a note if that cannot be had"""
    from seqdraft.evaluation.bench import fp32_outputs

    manifest = bench.workload.bundle.manifest
    if manifest.precision == "fp32":
        return None, []
    try:
        if (stored := find_bundle(model.model, model.revision)) and stored.manifest.precision == "fp32":
            return fp32_outputs(bench, str(stored.path)), []
        return fp32_outputs(bench, moved or manifest.origin.model, None if moved else manifest.origin.revision), []
    except SeqdraftError as error:
        return None, [f"There is no comparison with fp32. {error} --checkpoint names the fp32 model."]


def _references(path: Path, encoding: str | None, lines: Sequence[Line], *, whole: bool) -> list[str]:
    """The reference on each input's line. `whole` says that the inputs are all of their file."""
    last = lines[-1].number if lines else 0
    found = list(islice(read_lines(path, encoding), None if whole else last))
    if len(found) < last or not all(line.blank for line in found[last:]):
        raise SeqdraftError(
            f"{path} has {len(found):,} lines, but the input's text ends at line {last:,}. "
            "Give one reference for each line."
        )
    return [found[line.number - 1].text for line in lines]


def _check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Find out now, and not after the run, that a result cannot be saved."""
    taken = {path.expanduser().resolve() for path in inputs if path}
    for path in (path.expanduser() for path in outputs if path):
        if path.resolve() in taken:
            raise OptionError(f"{path} is named twice, and would be overwritten. Choose another file.")
        if (path.exists() and not path.is_file()) or not os.access(path.resolve().parent, os.W_OK):
            raise SeqdraftError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")
        taken.add(path.resolve())


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    try:
        with staged_file(path.expanduser()) as staged:
            yield staged
    except OSError as error:
        raise SeqdraftError(f"Could not write {path}: {error.strerror or error}. Choose another place.") from error
