"""`seqdraft bench`: speed, memory and agreement of each drafter, beside other libraries."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Annotated

from seqdraft.bundle.staging import staged_file
from seqdraft.cli.comparison import (
    BenchFlags,
    ModelsFlags,
    TimedFlags,
    comparing,
    counts,
    entries,
    load,
    milliseconds,
    variant_options,
)
from seqdraft.cli.console import progress
from seqdraft.cli.flags import Factories, InputFlags, ModelFlags, as_arguments, flag
from seqdraft.cli.inputs import Arguments, Files
from seqdraft.cli.output import writing_to
from seqdraft.cli.serve import read_key
from seqdraft.cli.transcribe import SpeechFlags
from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.evaluation.bench import Bench, fp32_outputs
from seqdraft.evaluation.figures import Figures
from seqdraft.evaluation.plot import draw, plot_format
from seqdraft.evaluation.quality import Scorer
from seqdraft.evaluation.remote import Server, measure
from seqdraft.evaluation.report import Report, choose, report_of, summarise
from seqdraft.evaluation.speech.bench import SpeechBench
from seqdraft.evaluation.systems import SystemOutput
from seqdraft.evaluation.table import render
from seqdraft.evaluation.workload import RELAXED, VARIABLE
from seqdraft.export.entry import find_bundle
from seqdraft.generator import Generator, session_of

# What a request cannot choose, since the server has already.
SERVERS_OWN = ("block_size", "batch_size", "batch_tokens", *RELAXED)


def command(
    factories: Factories,
    model: ModelsFlags,
    source: InputFlags,
    comparison: BenchFlags,
    decoding: TimedFlags,
    speech: SpeechFlags,
    files: Files = None,
    url: Annotated[str | None, load("Time this running server. Its key is read from SEQDRAFT_API_KEY.")] = None,
    max_latency: Annotated[str | None, load("Advise within this p99, as 250ms or 1.5s.", metavar="MS")] = None,
    json_file: Annotated[Path | None, comparing("Write every figure to this file.", "--json")] = None,
    plot: Annotated[Path | None, comparing("Draw the results in this .png, .svg or .pdf file.")] = None,
) -> None:
    """Time devices, precisions, batch sizes and drafters on your own file, and say what to deploy."""
    kind, limit = plot_format(plot) if plot else "", milliseconds(max_latency)
    given = Arguments(source, files, speech, decoding, comparison.limit, comparison.references or ())
    _check_outputs([json_file, plot], [source.input, *given.references, *(files or ())])
    run = BenchRun(factories, model, comparison, decoding, given)
    report = run.here() if url is None else run.at(url)
    report.max_latency_ms = limit
    report.choices = choose(report.systems, run.beams, run.command_for, limit)
    print(render(report), flush=True)
    if json_file:
        with writing_to(str(json_file)), staged_file(json_file.expanduser()) as staged:
            staged.write_text(json.dumps(asdict(report), indent=2) + "\n")
    if plot:
        with writing_to(str(plot)), staged_file(plot.expanduser()) as staged:
            draw(report, staged, kind)


@dataclass
class BenchRun:
    factories: Factories
    model: ModelsFlags
    comparison: BenchFlags
    decoding: TimedFlags
    given: Arguments

    def __post_init__(self) -> None:
        self.beams = 1  # of the rows that search as the user asked
        self._clients = counts("concurrency", self.comparison.concurrency)
        self._scorer: Scorer | None = None
        self._benches: list[Bench] = []

    def here(self) -> Report:
        if self.model.model is None:
            raise OptionError("Name the model to time, or a running server with --url.")
        (devices, notes), peers, benches = self.model.each(), self._peers(), self._benches
        for precisions in devices:
            self._add_device(precisions)
        for unsuited in (name for name in peers or () if name not in benches[0].peers):
            raise OptionError(f"{unsuited} is no peer for this model. Use {' or '.join(benches[0].peers)}, or none.")
        # Two devices of ours may be one card, on which the peers need run only once.
        for bench in {(each.machine.gpu, each.batch_size): each for each in reversed(benches)}.values():
            for library in bench.peers if peers is None else peers:
                bench.add_peer(library, self.comparison.checkpoint)
        fp32, lacking = _full_precision(benches[0], devices[0][0], self.comparison.checkpoint)
        repeats = {bench: self.comparison.repeats or bench.passes() for bench in benches}
        total = sum(len(bench.rounds(count)) * len(bench.groups()) for bench, count in repeats.items())
        with progress("Timing", total) as advance:
            for bench, count in repeats.items():
                bench.run(count, lambda: advance(1))
        self.beams = benches[0].beams
        return summarise(benches, self._scorer, fp32, notes + lacking)

    def at(self, url: str) -> Report:
        flags = (
            asdict(self.model) | asdict(self.comparison) | {name: getattr(self.decoding, name) for name in SERVERS_OWN}
        )
        for own, value in flags.items():
            if value not in (None, []) and own not in ("model", "limit", "repeats", "concurrency"):
                raise OptionError(
                    f"{flag(own)} does not apply with --url, which times the server as it is. Leave it out."
                )
        server, name, given = Server(url, read_key(None)), self.model.model, self.given
        if server.about.get("speech") and name and not server.serves(name) and Path(name).exists():
            # Without a model, the first argument is a recording.
            given, name = replace(given, files=[Path(name), *(given.files or ())]), None
        server.choose(name)
        inputs = given.read("speech" if server.about.get("speech") else "text")
        texts, options, clients = inputs.texts, inputs.options, self._clients or [1]
        for unset in (name for name, value in options.items() if value is None):
            raise OptionError(f"A request cannot unset {unset}. Pass --unset to the server instead.")
        with progress("Timing", len(clients)) as advance:
            rows = measure(server, texts, options, clients, self.comparison.repeats, lambda: advance(1))
        self.beams = rows[0].beams
        return report_of(rows, f"{server.model} at {server.url}", len(texts), options)

    def command_for(self, system: Figures) -> list[str]:
        """The command line that generates, or serves, as one row did."""
        if system.library == "server":
            return []
        manifest, model = self._benches[0].workload.bundle.manifest, str(self.model.model)
        opening = asdict(self.model) | {"model": None, "device": system.device, "precision": system.precision}
        flags = asdict(self.decoding) | self.given.speech.changed() | dict.fromkeys(VARIABLE) | system.options
        flags["batch_size"] = system.batch_size if self.decoding.batch_size else None
        if manifest.generation.get("do_sample"):
            flags["do_sample"] = False
        if system.beams != (manifest.generation.get("num_beams") or 1):
            flags["num_beams"] = system.beams
        words = ["serve", model] if system.clients else self._inputs.command(model)
        return ["seqdraft", *words, *as_arguments(opening | {"drafter": system.drafter} | flags)]

    def _peers(self) -> list[str] | None:
        """None for the model's usual ones."""
        if self.comparison.peers is None:
            return [] if self._clients else None
        names = [] if self.comparison.peers == "none" else entries([self.comparison.peers.lower()])
        for unknown in (name for name in names if name not in Bench.peers + SpeechBench.peers):
            raise OptionError(
                f"Unknown peer {unknown!r}. Use {' or '.join(Bench.peers)}, both with a comma, or none. "
                "For speech, use faster-whisper."
            )
        if names and self._clients:
            raise OptionError("The peers do not batch separate requests, so leave out --peers or --concurrency.")
        return names

    def _add_device(self, precisions: Sequence[ModelFlags]) -> None:
        """Its rows at every batch size and number of clients. They are all checked before anything is timed."""
        first, *others = precisions
        variants = [variant_options(text) for text in self.comparison.variant or ()]
        with first.open(self.factories) as generator:
            if any(bench.machine.device == generator.device for bench in self._benches):
                raise OptionError(f"--device names {generator.device} twice. Leave out {first.device}.")
            task = self.factories.task(bundle := session_of(generator).bundle)
            if not self._benches:
                self._inputs = self.given.read(bundle.manifest.architecture.task)
            inputs, benches = self._inputs, []
            settings = (generator, self._drafters(generator), first.threads, first.max_cache_bytes, variants)
            for size, clients in product(self.decoding.sizes() or [0], self._clients or [0]):
                workload = task.workload(bundle, inputs.texts, inputs.options | ({"batch_size": size} if size else {}))
                with inputs.numbering():
                    benches.append(task.bench(workload, *settings, clients=clients or None))
            if not self._benches and (self.given.references or self.comparison.metric):
                references = list(map(inputs.references, self.given.references))
                self._scorer = benches[0].scorer(self.comparison.metric, references, generator)
        for other in others:
            with other.open(self.factories) as generator:
                for bench in benches:
                    bench.add_precision(generator)
        self._benches += benches

    def _drafters(self, generator: Generator) -> Sequence[str]:
        """Among several devices, one that has no twin does without its row."""
        named, several = self.comparison.drafter or [], len(entries(self.model.device)) > 1
        kept = [name for name in named if not (several and name == "twin" and name not in generator.drafters)]
        return kept or ["none"] * bool(named)


def _full_precision(bench: Bench, model: ModelFlags, moved: str | None) -> tuple[list[SystemOutput] | None, list[str]]:
    """-> the fp32 output where only lower precisions are timed, and a note if that cannot be had"""
    manifest = bench.workload.bundle.manifest
    if manifest.precision == "fp32":
        return None, []
    try:
        if (stored := find_bundle(model.model, model.revision)) and stored.manifest.precision == "fp32":
            return fp32_outputs(bench, str(stored.path)), []
        return fp32_outputs(bench, moved or manifest.origin.model, None if moved else manifest.origin.revision), []
    except SeqdraftError as error:
        return None, [f"There is no comparison with fp32. {error} --checkpoint names the fp32 model."]


def _check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Find out now, and not after the run, that a result cannot be saved."""
    taken = {path.expanduser().resolve() for path in inputs if path}
    for path in (path.expanduser() for path in outputs if path):
        if path.resolve() in taken:
            raise OptionError(f"{path} is named twice, and would be overwritten. Choose another file.")
        if (path.exists() and not path.is_file()) or not os.access(path.resolve().parent, os.W_OK):
            raise SeqdraftError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")
        taken.add(path.resolve())
