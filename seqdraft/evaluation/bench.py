"""Timing seqdraft's drafters and its peers on the same inputs, in turns."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

from seqdraft.engines.ort.cpu import available_cores
from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.evaluation.original import NO_CHECKPOINT, find_checkpoint, first_line
from seqdraft.evaluation.peer_ctranslate2 import CTranslate2, converted
from seqdraft.evaluation.peer_transformers import Transformers, transformers_precision
from seqdraft.evaluation.systems import Machine, Seqdraft, System, SystemOutput
from seqdraft.evaluation.workers import Turn, Worker
from seqdraft.evaluation.workload import BEAMS, RELAXED, Workload
from seqdraft.extras import require
from seqdraft.generator import Generator, session_of
from seqdraft.runtime.drafters.registry import KINDS
from seqdraft.runtime.request.tokenizer import Text

log = logging.getLogger("seqdraft")

WARM_UP = 3  # inputs that each system runs before any is timed, at batch size 1
WARM_UP_CHARACTERS = 16_000  # in a batch; a whole batch of long articles would take as long as the run


@dataclass
class Entry:
    """One row of the results: a system, and what it has done so far."""

    name: str
    library: str
    precision: str
    drafter: str | None = None
    beams: int = 1
    lossy: bool = False
    make: Callable[[], System] | None = None  # entries that have the same one share a process
    options: Mapping[str, Any] = field(default_factory=dict)  # of `Generator.generate`; a peer has none
    turns: list[Turn] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None  # why a peer has no figures

    @property
    def outputs(self) -> list[SystemOutput]:
        """One for each input, and then again for each further repeat."""
        return [output for turn in self.turns for output in turn.outputs]


class Bench:
    """Building one checks the options and the inputs, before any slow work."""

    peers: tuple[str, ...] = ("ctranslate2", "transformers")
    system = Seqdraft

    def __init__(
        self,
        workload: Workload,
        generator: Generator,
        drafters: Sequence[str] = (),
        threads: int | None = None,
        max_cache_bytes: int | None = None,
        variants: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """`generator` is open on the workload's bundle. Close it before `run`, to free its memory.

        Each of `variants` adds a row, with those options in place of the exact ones.
        """
        workload.allow("bench", BEAMS, RELAXED)
        # As in `generate`, relaxed acceptance does without the checkpoint's beams.
        usual = {"batch_size": 1} | ({"num_beams": 1} if workload.pick(RELAXED) else {})
        self.workload = workload = replace(workload, options={**usual, **workload.options})
        engine, text = session_of(generator).engine, Text(workload.bundle)
        self.machine, self.hardware = (
            Machine(engine.device, threads or available_cores(), engine.gpu),
            engine.hardware,
        )
        self.beams, self.limit = workload.settings(text).beams.num_beams, workload.limit(text)
        self._survey(generator)
        self._drafters, self._max_cache_bytes, self._variants = drafters, max_cache_bytes, variants
        self.workloads: dict[str, Workload] = {}  # by precision
        self.entries: list[Entry] = []
        self.add_precision(generator)

    def add_precision(self, generator: Generator) -> None:
        """The same rows again, for a generator that is open on the same model at another precision."""
        precision = generator.precision
        self.workloads[precision] = workload = replace(self.workload, bundle=session_of(generator).bundle)
        make = partial(self.system, workload, self.machine, self._max_cache_bytes)
        drafters = self._drafters or (*generator.drafters, "auto")
        if len(self.workloads) > 1:  # only fp32 has a twin
            drafters = [drafter for drafter in drafters if drafter not in KINDS or drafter in generator.drafters]
        rows = [(name, options, partial(make, options)) for name, options in self._usual(drafters)]
        # A sweep has dozens of rows, and a copy of the model for each would not fit in memory.
        varied = [workload.greedy_options() | {"drafter": "auto", **variant} for variant in self._variants]
        shared = partial(make, *varied)
        rows += [(f"{options['drafter']} #{number}", options, shared) for number, options in enumerate(varied, 1)]
        for name, options, system in rows:
            # This also derives whatever a drafter needs on first use, which is no part of its peak memory.
            lossy = self._try(generator, options)
            beams, drafter = options["num_beams"], options["drafter"]
            name = name.removesuffix(" relaxed") + " (lossy)" if lossy else name
            self.entries.append(Entry(name, "seqdraft", precision, drafter, beams, lossy, system, options))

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
            self.entries.append(entry := Entry(library, library, own, beams=self.beams))
            with _tolerated(entry):
                entry.make = self._peer(library, workload, moved)

    def _survey(self, generator: Generator) -> None:
        """Check the inputs, and keep what the trials need of them."""
        sources = self.workload.sources(session_of(generator).text)
        self._shortest = min(zip(map(len, sources), self.workload.texts, strict=True))[1]

    def _try(self, generator: Generator, options: Mapping[str, Any]) -> bool:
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

    def calls(self) -> list[list[str]]:
        """The inputs of each timed call. A batched system gets them all, to sort and schedule as it can."""
        texts = list(self.workload.texts)
        return [texts] if self.workload.options["batch_size"] > 1 else [[text] for text in texts]

    def run(self, repeats: int = 1, advance: Callable[[], None] = lambda: None) -> None:
        """Fill in the entries. `advance` is called after each round, when no system is being timed."""
        warm_up = self._warm_up()
        with ExitStack() as stack:
            owners = {entry.make: entry for entry in self.entries if entry.make is not None}
            processes = {make: stack.enter_context(closing(Worker(make))) for make in owners}
            for make, entry in owners.items():
                with _tolerated(entry):
                    entry.notes += processes[make].ready()
            workers = [(entry, processes[entry.make]) for entry in self.entries if entry.make is not None]
            # Only now, with every model loaded: `auto` measures the cost of a call while it warms up.
            for index, call in enumerate(warm_up + self.calls() * repeats):
                for entry, worker in rotated([pair for pair in workers if pair[0].error is None], index):
                    with _tolerated(entry):
                        turn = worker.run(call, **entry.options)
                        entry.turns += [turn] * (index >= len(warm_up))
                if index >= len(warm_up):
                    advance()


def rotated(items: list[Any], places: int) -> list[Any]:
    """Each system takes each place in turn, so that a drift in the machine's speed falls on all alike."""
    return items[places % len(items) :] + items[: places % len(items)]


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
    """The untimed output of an fp32 bundle or a checkpoint, with the run's beams: a lower precision's standard."""
    workload = bench.workload
    options = workload.search_options(bench.beams)
    options |= {"max_new_tokens": bench.limit, "block_size": None, "batch_size": None}
    with Generator(model, "cpu", "fp32", bench.machine.threads, revision=revision) as generator:
        return bench.system.outputs(generator, workload.texts, options)
