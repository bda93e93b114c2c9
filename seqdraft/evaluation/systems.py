"""What `bench` times: text in and text out, through seqdraft or a peer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from seqdraft.evaluation.workload import Workload
from seqdraft.generator import Generator, session_of
from seqdraft.runtime.request.options import as_tuple
from seqdraft.runtime.request.tokenizer import Text


class SystemOutput(NamedTuple):
    text: str
    token_ids: list[int]  # without the start token, with the end token
    steps: int | None = None  # verifier calls, where the system counts them


class Machine(NamedTuple):
    """What every system may use."""

    device: str  # as seqdraft names it
    threads: int
    gpu: int | None = None  # its index, for the peers


class System(ABC):
    notes: Sequence[str] = ()  # where it could not be given what the others were

    @abstractmethod
    def generate(self, texts: Sequence[str]) -> list[SystemOutput]:
        """Return only when the device has finished."""

    def timings(self) -> dict[str, float]:
        """Seconds spent so far in each part of the work, where the system counts them."""
        return {}


class Seqdraft(System):
    def __init__(
        self, workload: Workload, machine: Machine, max_cache_bytes: int | None, *rows: Mapping[str, Any]
    ) -> None:
        """`rows` has the options of each row of the results that it will run."""
        self._generator = Generator(
            workload.bundle.path, machine.device, threads=machine.threads, max_cache_bytes=max_cache_bytes
        )
        for size, drafter in dict.fromkeys((row["batch_size"] * row["num_beams"], row["drafter"]) for row in rows):
            self._generator.warmup(size, drafter)

    def generate(self, texts: Sequence[str], **options: Any) -> list[SystemOutput]:
        outputs = self.outputs(self._generator, texts, options)
        session_of(self._generator).engine.synchronize()
        return outputs

    @staticmethod
    def outputs(generator: Generator, texts: Sequence[str], options: Mapping[str, Any]) -> list[SystemOutput]:
        return [
            SystemOutput(result.text, result.token_ids, result.steps) for result in generator.generate(texts, **options)
        ]

    def timings(self) -> dict[str, float]:
        return asdict(self._generator.timings)


class Peer(System):
    """Another library. It gets the bundle's tokenizer, so that all systems pay the same for the same ids."""

    def __init__(self, workload: Workload) -> None:
        self.text = Text(workload.bundle)
        self.settings = workload.settings(self.text)
        self.ends = as_tuple(self.settings.constraints.eos_token_id)
        self.batch_size: int = workload.options["batch_size"]
        self._reader = workload.reader(self.text)

    @abstractmethod
    def decode(self, sources: list[list[int]]) -> list[list[int]]:
        """Each source's output, in order, from batches of similar lengths."""

    def generate(self, texts: Sequence[str]) -> list[SystemOutput]:
        sources = [list(self._reader.source(text, index).ids) for index, text in enumerate(texts)]
        return [SystemOutput(self.text.decode(ids), ids) for ids in self.decode(sources)]
