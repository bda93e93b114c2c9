"""Timing seqdraft's drafters and its peers on the same inputs, in turns."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

from msgspec import structs

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.host import available_cores
from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.evaluation.original import NO_CHECKPOINT, find_checkpoint, first_line
from seqdraft.evaluation.peer_ctranslate2 import CTranslate2, converted
from seqdraft.evaluation.peer_transformers import Transformers, transformers_precision
from seqdraft.evaluation.quality import Scorer
from seqdraft.evaluation.systems import Machine, Seqdraft, System, SystemOutput, metered, passes_for
from seqdraft.evaluation.workers import Turn, Worker
from seqdraft.evaluation.workload import BEAMS, RELAXED, Workload
from seqdraft.export.entry import export_bundle, open_bundle
from seqdraft.extras import require
from seqdraft.generator import Generator, generator_on, openers, session_of
from seqdraft.runtime.model.batch import BATCH_SIZE
from seqdraft.runtime.session import Session
from seqdraft.runtime.settings.options import whole_number
from seqdraft.runtime.speculation.registry import KINDS
from seqdraft.runtime.text.tokenizer import Text

log = logging.getLogger("seqdraft")

WARM_UP = 3  # inputs that each system runs before any is timed, at batch size 1
WARM_UP_CHARACTERS = 16_000  # in a batch; a whole batch of long articles would take as long as the run


@dataclass
class Entry:
    """One row of the results: a system, and what it has done so far."""

    name: str
    library: str
    precision: str
    machine: Machine
    batch_size: int | None  # None where a server has its own
    clients: int | None = None  # that send single requests. None where each call is one caller's
    drafter: str | None = None
    beams: int = 1
    lossy: bool = False
    make: Callable[[], System] | None = None  # entries that have the same one share a process
    options: Mapping[str, Any] = field(default_factory=dict)  # of `Generator.generate`; a peer has none
    turns: list[Turn] = field(default_factory=list)
    batches: list[Turn] = field(default_factory=list)  # for latency, where a turn has more than one batch
    first_tokens: list[Turn] = field(default_factory=list)  # each batch again, cut off after one token
    kernels: str | None = None
    notes: list[str] = field(default_factory=list)
    error: str | None = None  # why a peer has no figures

    @property
    def outputs(self) -> list[SystemOutput]:
        """One for each input, and then again for each further repeat."""
        return [output for turn in self.turns for output in turn.outputs]


class Round(NamedTuple):
    """One call to each system."""

    kind: Literal["turns", "batches", "first_tokens"] | None  # the list of an entry's that it goes in; None to warm up
    texts: list[Any]


class Bench:
    """The rows for one device, batch size and number of clients. Building one checks the options and the inputs."""

    peers: tuple[str, ...] = ("ctranslate2", "transformers")
    system = Seqdraft
    served_rows = BATCH_SIZE  # the server's default

    def __init__(
        self,
        workload: Workload,
        generator: Generator,
        drafters: Sequence[str] = (),
        threads: int | None = None,
        max_cache_bytes: int | None = None,
        variants: Sequence[Mapping[str, Any]] = (),
        clients: int | None = None,
        worker: Callable[[Callable[[], System]], Worker] = Worker,
    ) -> None:
        """`generator` is open on the workload's bundle. Close it before `run`, to free its memory.

        Each of `variants` adds a row, with those options in place of the exact ones. With `clients`, every input
        is a request of its own, and the batch size caps them together, as the server's does. `worker` starts
        each system.
        """
        workload.allow("bench", BEAMS, RELAXED)
        # As in `generate`, relaxed acceptance does without the checkpoint's beams.
        usual = {"batch_size": self.served_rows if clients else 1} | (
            {"num_beams": 1} if workload.pick(RELAXED) else {}
        )
        self.workload = workload = replace(workload, options={**usual, **workload.options})
        engine, text = session_of(generator).engine, Text(workload.bundle)
        threads = threads or available_cores()
        self.machine = Machine(engine.device, threads, engine.gpu, engine.hardware, engine.driver_version)
        self.batch_size: int = whole_number("batch_size", workload.options["batch_size"]) or 1
        self.clients, self._worker = clients, worker
        self.beams, self.limit = workload.settings(text).beams.num_beams, workload.limit(text)
        self._check_inputs(generator)
        self._drafters, self._max_cache_bytes, self._variants = drafters, max_cache_bytes, variants
        self.workloads: dict[str, Workload] = {}  # by precision
        self.entries: list[Entry] = []
        self._entry = partial(Entry, machine=self.machine, batch_size=self.batch_size, clients=clients)
        self.add_precision(generator)

    def add_precision(self, generator: Generator) -> None:
        """The same rows again, for a generator that is open on the same model at another precision."""
        precision = generator.precision
        self.workloads[precision] = workload = replace(self.workload, bundle=session_of(generator).bundle)
        make = partial(self.system, workload, self.machine, self._max_cache_bytes, self.clients)
        drafters = self._drafters or (("auto",) if self.clients else (*generator.drafters, "auto"))
        if len(self.workloads) > 1:  # only fp32 has a twin
            drafters = [drafter for drafter in drafters if drafter not in KINDS or drafter in generator.drafters]
        rows = [(name, options, partial(make, options)) for name, options in self._usual(drafters)]
        # A sweep has dozens of rows, and a copy of the model for each would not fit in memory.
        varied = [workload.greedy_options() | {"drafter": "auto", **variant} for variant in self._variants]
        shared = partial(make, *varied)
        rows += [(f"{options['drafter']} #{number}", options, shared) for number, options in enumerate(varied, 1)]
        for name, options, system in rows:
            # This also derives whatever a drafter needs on first use, which is no part of its peak memory.
            lossy = self._is_lossy(generator, options)
            labels = {"drafter": options["drafter"], "beams": options["num_beams"], "lossy": lossy}
            name = name.removesuffix(" relaxed") + " (lossy)" if lossy else name
            self.entries.append(self._entry(name, "seqdraft", precision, make=system, options=options, **labels))

    def _usual(self, drafters: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        exact, relaxed = self.workload.greedy_options(), self.workload.pick(RELAXED)
        plain = exact | {"drafter": "none", "block_size": None}
        yield "greedy", plain
        drafters = [drafter for drafter in dict.fromkeys(drafters) if drafter != "none"]
        if relaxed and not drafters:
            raise OptionError("Relaxed acceptance needs a draft to accept. Name a drafter other than none.")
        for drafter in drafters:
            yield drafter, exact | {"drafter": drafter}
            if relaxed:
                yield f"{drafter} relaxed", exact | relaxed | {"drafter": drafter}
        if self.beams > 1:
            beams = self.workload.pick(BEAMS) | {"num_beams": self.beams}
            yield f"beam {self.beams}", plain | beams
            for drafter in ["auto"] if "auto" in drafters and not self._drafters else drafters:
                yield f"{drafter}, beam {self.beams}", exact | beams | {"drafter": drafter}

    def add_peer(self, library: str, moved: str | None = None) -> None:
        """A peer that cannot run still gets its row, with the reason. `moved` is the checkpoint's new place."""
        for precision, workload in self.workloads.items():
            own = transformers_precision(precision) if library == "transformers" else precision
            if any((entry.library, entry.precision) == (library, own) for entry in self.entries):
                continue
            self.entries.append(entry := self._entry(library, library, own, beams=self.beams))
            with _tolerated(entry):
                make = self._peer(library, workload, moved)
                entry.make = make if self.machine.gpu is None else partial(metered, make, self.machine.gpu)

    def scorer(self, metric: str | None, references: Sequence[Sequence[str]], generator: Generator) -> Scorer:
        return Scorer("bleu" if metric is None else metric, references)

    def _check_inputs(self, generator: Generator) -> None:
        """Check the inputs, and keep what the trials need of them."""
        sources = self.workload.sources(session_of(generator).text)
        self._shortest = min(zip(map(len, sources), self.workload.texts, strict=True))[1]

    def _is_lossy(self, generator: Generator, options: Mapping[str, Any]) -> bool:
        """-> whether these options are lossy"""
        return generator.generate(self._shortest, **options).lossy

    def _peer(self, library: str, workload: Workload, moved: str | None) -> Callable[[], System]:
        require("bench", "It", library, "transformers", "torch")
        if (checkpoint := find_checkpoint(workload.bundle.manifest, moved)) is None:
            raise SeqdraftError(f"It cannot run: {NO_CHECKPOINT}.")
        if library == "transformers":
            return partial(Transformers, workload, self.machine, checkpoint)
        return partial(CTranslate2, workload, self.machine, converted(workload, checkpoint))

    def _warm_up(self) -> list[list[Any]]:
        """The inputs of each untimed call."""
        texts, batch_size = list(self.workload.texts), self.workload.options["batch_size"]
        fitting = max(WARM_UP, sum(total <= WARM_UP_CHARACTERS for total in accumulate(map(len, texts))))
        return [texts[: min(batch_size, fitting)]] if batch_size > 1 else [[text] for text in texts[:WARM_UP]]

    def passes(self) -> int:
        """Over the input, by default. A batched pass is a single turn, so only repeats share the noise out."""
        if self.clients:
            return passes_for(self.clients, len(self.workload.texts))
        return 3 if self.batch_size > 1 else 1

    def rounds(self, repeats: int) -> list[Round]:
        """For throughput, a batched system gets every input in one call, to sort and schedule as it can."""
        texts, size = list(self.workload.texts), self.batch_size
        warm_up = [Round(None, call) for call in self._warm_up()]
        if self.clients:
            crowd = list(islice(cycle(warm_up[0].texts), self.clients))
            return [*warm_up, Round(None, crowd), Round("turns", texts * repeats)]
        batches = [texts[start : start + size] for start in range(0, len(texts), size)]
        batches = [batch for batch in batches if len(batch) == size] or batches  # a short one would flatter it
        rounds = [Round("turns", call) for call in ([texts] if size > 1 else batches) * repeats]
        rounds += [Round("batches", batch) for batch in batches if 1 < size < len(texts)]
        if self.system.streams:  # last, since `auto` would learn from them
            rounds += [Round("first_tokens", batch) for batch in batches]
        return warm_up + rounds

    def groups(self) -> list[list[Entry]]:
        """The rows that take turns. On a GPU each process runs alone, since its memory is read off the whole card."""
        entries = [entry for entry in self.entries if entry.make is not None]
        if self.machine.gpu is None:
            return [entries]
        return [[entry for entry in entries if entry.make is make] for make in dict.fromkeys(e.make for e in entries)]

    def run(self, repeats: int = 1, advance: Callable[[], None] = lambda: None) -> None:
        """Fill in the entries. `advance` is called after each round of each group, when no system is being timed."""
        for group in self.groups():
            with ExitStack() as stack:
                workers = self._started(group, stack)
                # Only now, with every model loaded: `auto` measures the cost of a call while it warms up.
                for index, (kind, texts) in enumerate(self.rounds(repeats)):
                    # Each system takes each place in turn, so that a drift in the machine's speed falls on all alike.
                    (order := deque(pair for pair in workers if pair[0].error is None)).rotate(-index)
                    for entry, worker in order:
                        with _tolerated(entry):
                            _take_turn(entry, worker, kind, texts)
                    advance()

    def _started(self, entries: Sequence[Entry], stack: ExitStack) -> list[tuple[Entry, Worker]]:
        makes = dict.fromkeys(entry.make for entry in entries)
        processes = {make: stack.enter_context(closing(self._worker(make))) for make in makes if make}
        for make, worker in processes.items():
            sharing = [entry for entry in entries if entry.make is make]
            with _tolerated(sharing[0]):
                notes, kernels = worker.ready()
                for entry in sharing:
                    entry.notes, entry.kernels = entry.notes + notes, kernels
        return [(entry, processes[entry.make]) for entry in entries if entry.make]


def _take_turn(entry: Entry, worker: Worker, kind: str | None, texts: Sequence[Any]) -> None:
    if kind == "first_tokens" and entry.beams > 1:  # no token of theirs is settled until the end
        return
    turn = worker.run(texts, **{**entry.options, **({"max_new_tokens": 1} if kind == "first_tokens" else {})})
    if kind:
        getattr(entry, kind).append(turn)


@contextmanager
def _tolerated(entry: Entry) -> Iterator[None]:
    """A peer's failure is recorded, and the others go on. One of ours ends the run."""
    try:
        yield
    except Exception as error:
        if entry.library == "seqdraft":
            raise SeqdraftError(f"{entry.name} failed. {first_line(error)}") from error
        entry.error, entry.turns = first_line(error), []
        log.warning("%s is left out. %s", entry.name, entry.error)


def fp32_outputs(bench: Bench, model: str, revision: str | None = None) -> list[SystemOutput]:
    """The untimed output of an fp32 bundle or a checkpoint, with the run's beams: a lower precision's standard.

    `model` gives only the weights. The prefix, generation settings and limits are those of the bundle that is timed.
    """
    workload, timed = bench.workload, bench.workload.bundle.manifest
    options = workload.search_options(bench.beams)
    options |= {"max_new_tokens": bench.limit, "block_size": None, "batch_size": None}
    bundle = open_bundle(model, "fp32", revision)
    if bundle.manifest.fingerprint != timed.fingerprint:
        raise SeqdraftError(f"{model} does not have the weights that the bundle was exported from.")
    with TemporaryDirectory(prefix="seqdraft-") as scratch:
        if bundle.manifest.capacity != timed.capacity:
            limits: dict[str, Any] = {f"max_{name}": size for name, size in structs.asdict(timed.capacity).items()}
            bundle = Bundle.open(export_bundle(bundle.path, Path(scratch, "fp32"), **limits))
        bundle.manifest = structs.replace(bundle.manifest, prefix=timed.prefix, generation=timed.generation)
        with generator_on(Session(bundle, openers("cpu", bench.machine.threads), None)) as generator:
            return bench.system.outputs(generator, workload.texts, options)
