"""From the flags of `bench` to its report: on this machine, or against a running server."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING

from seqdraft.cli.comparison import (
    BenchFlags,
    ModelsFlags,
    TimedFlags,
    counts,
    entries,
    variant_options,
)
from seqdraft.cli.console import progress
from seqdraft.cli.flags import InputFlags, ModelFlags, as_arguments, flag
from seqdraft.cli.recordings import given, recordings, refuse_for_text, transcripts
from seqdraft.cli.serve import read_key
from seqdraft.cli.transcribe import TESTS, SpeechFlags
from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.evaluation.workload import RELAXED, VARIABLE, Workload
from seqdraft.export.entry import find_bundle
from seqdraft.generator import Generator, session_of
from seqdraft.lines import Line, read_lines

if TYPE_CHECKING:
    from seqdraft.evaluation.bench import Bench
    from seqdraft.evaluation.figures import Figures
    from seqdraft.evaluation.quality import QualityJudge
    from seqdraft.evaluation.report import Report
    from seqdraft.evaluation.systems import SystemOutput


# What a request cannot choose, since the server has already.
SERVERS_OWN = ("block_size", "batch_size", "batch_tokens", *RELAXED)


@dataclass
class Run:
    model: ModelsFlags
    source: InputFlags
    comparison: BenchFlags
    decoding: TimedFlags
    listening: SpeechFlags
    files: Sequence[Path] | None

    def __post_init__(self) -> None:
        self.beams = 1  # of the rows that search as the user asked
        self._clients = counts("concurrency", self.comparison.concurrency)
        self._lines: list[Line] = []
        self._scorer: QualityJudge | None = None
        self._benches: list[Bench] = []

    def here(self) -> "Report":
        from seqdraft.evaluation.report import summarise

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

    def at(self, url: str) -> "Report":
        from seqdraft.evaluation.remote import Server, measure
        from seqdraft.evaluation.report import report_of

        flags = (
            asdict(self.model) | asdict(self.comparison) | {name: getattr(self.decoding, name) for name in SERVERS_OWN}
        )
        for own, value in flags.items():
            if value not in (None, []) and own not in ("model", "limit", "repeats", "concurrency"):
                raise OptionError(
                    f"{flag(own)} does not apply with --url, which times the server as it is. Leave it out."
                )
        server, files = Server(url, read_key(None)), list(self.files or ())
        name = self.model.model
        if server.about.get("speech"):
            if name and name != server.model and Path(name).name != server.model and Path(name).exists():
                files, name = [Path(name), *files], None  # without a model, the first argument is a recording
            texts = list(map(str, islice(recordings(files, self.source), self.comparison.limit)))
        else:
            refuse_for_text(files, given(self.listening))
            if not (texts := [line.text for line in self.comparison.lines(self.source)]):
                raise SeqdraftError("The input has no text. Give a file with one item a line.")
        server.choose(name)
        options, clients = given(self.listening) | self.decoding.options(TESTS), self._clients or [1]
        for unset in (name for name, value in options.items() if value is None):
            raise OptionError(f"A request cannot unset {unset}. Pass --unset to the server instead.")
        with progress("Timing", len(clients)) as advance:
            rows = measure(server, texts, options, clients, self.comparison.repeats, lambda: advance(1))
        self.beams = rows[0].beams
        return report_of(rows, f"{server.model} at {server.url}", len(texts), options)

    def command_for(self, system: "Figures") -> list[str]:
        """The command line that generates, or serves, as one row did."""
        if system.library == "server":
            return []
        manifest, model = self._benches[0].workload.bundle.manifest, str(self.model.model)
        opening = asdict(self.model) | {"model": None, "device": system.device, "precision": system.precision}
        flags = asdict(self.decoding) | given(self.listening) | dict.fromkeys(VARIABLE) | system.options
        flags["batch_size"] = system.batch_size if self.decoding.batch_size else None
        if manifest.generation.get("do_sample"):
            flags["do_sample"] = False
        if system.beams != (manifest.generation.get("num_beams") or 1):
            flags["num_beams"] = system.beams
        words = ["transcribe", model, "FILE"] if manifest.architecture.audio else ["generate", model]
        if system.clients:  # Ray gives a replica its GPU
            words, opening["device"] = ["serve", model], system.device.partition(":")[0]
        return ["seqdraft", *words, *as_arguments(opening | {"drafter": system.drafter} | flags)]

    def _peers(self) -> list[str] | None:
        """None for the model's usual ones."""
        from seqdraft.evaluation.bench import Bench
        from seqdraft.evaluation.speech.bench import SpeechBench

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
        from seqdraft.evaluation.tasks import task_of

        first, *others = precisions
        variants = [variant_options(text) for text in self.comparison.variant or ()]
        with first.open() as generator:
            if any(bench.machine.device == generator.device for bench in self._benches):
                raise OptionError(f"--device names {generator.device} twice. Leave out {first.device}.")
            workload = self._workload(generator)
            kind = task_of(workload.bundle).bench
            settings = (generator, self._drafters(generator), first.threads, first.max_cache_bytes, variants)
            benches = []
            for size, clients in product(self.decoding.sizes() or [0], self._clients or [0]):
                options = {**workload.options, **({"batch_size": size} if size else {})}
                with self.source.numbering(self._lines) if self._lines else nullcontext():
                    benches.append(kind(replace(workload, options=options), *settings, clients=clients or None))
            if not self._benches:
                self._scorer = self._judge(benches[0], generator)
        for other in others:
            with other.open() as generator:
                for bench in benches:
                    bench.add_precision(generator)
        self._benches += benches

    def _drafters(self, generator: Generator) -> Sequence[str]:
        """Among several devices, one that has no twin does without its row."""
        named, several = self.comparison.drafter or [], len(entries(self.model.device)) > 1
        kept = [name for name in named if not (several and name == "twin" and name not in generator.drafters)]
        return kept or ["none"] * bool(named)

    def _workload(self, generator: Generator) -> Workload:
        """The input is read once, since it may be a pipe."""
        from seqdraft.evaluation.speech.workload import SpeechWorkload

        bundle = session_of(generator).bundle
        if self._benches:
            return replace(self._inputs, bundle=bundle)
        if bundle.manifest.architecture.audio:
            sounds = islice(
                recordings(self.files, self.source, self.comparison.references or ()), self.comparison.limit
            )
            options = given(self.listening) | self.decoding.options(TESTS)
            self._inputs: Workload = SpeechWorkload(bundle, list(map(str, sounds)), options)
        else:
            refuse_for_text(self.files, given(self.listening))
            self._lines = self.comparison.lines(self.source)
            self._inputs = Workload(bundle, [line.text for line in self._lines], self.decoding.options())
        return self._inputs

    def _judge(self, bench: "Bench", generator: Generator) -> "QualityJudge | None":
        from seqdraft.evaluation.quality import QualityJudge
        from seqdraft.evaluation.speech.bench import SpeechBench

        paths, metric, whole = self.comparison.references or (), self.comparison.metric, not self.comparison.limit
        if not paths and not metric:
            return None
        if isinstance(bench, SpeechBench):
            sounds = list(map(Path, bench.workload.texts))
            wanted = [transcripts(path, self.source.encoding, sounds, whole=whole) for path in paths]
            return QualityJudge(metric or "wer", wanted, bench.writes_english(generator))
        wanted = [_references(path, self.source.encoding, self._lines, whole=whole) for path in paths]
        return QualityJudge("bleu" if metric is None else metric, wanted)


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
