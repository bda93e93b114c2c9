"""What the graphs and the runtime agree on: roles, tensors' names and sizes. signatures.py lists the tensors."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from seqdraft.bundle.manifest import Architecture, GraphRecord, Target, numpy_type

GRAPH_VERSION = 7  # a bundle with graphs of any other version has them written again

CPU_WEIGHTS = "cpu.safetensors"  # the quantised copies that the CPU's graphs read

CANDIDATES = 128  # ids that the `scores` graph returns for each node
TOP = 32  # the most of those candidates that an option may ask for, which leaves room for bans and ties
RANKED = 8  # the ids that the shortlist ranks, so that a ban on the best few needs no second pass
ALTERNATIVES = 4  # the ids that a trained drafter offers for each position
ALIGNMENT = 16  # a GPU's fused attention takes only multiples of this many keys


# The phases of Whisper's timestamp rules. For each token, the graphs take a phase, the latest timestamp, the first id
# after the text, the first timestamp, the first timestamp that is too late to open with, and the end of the timestamps.
OPENING, IN_TEXT, CLOSED, OPENED = range(4)
NEVER = 1 << 30  # an id past any vocabulary
NO_TIMESTAMPS = (IN_TEXT, NEVER, NEVER, NEVER, NEVER, NEVER)


class TensorType(NamedTuple):
    dtype: np.dtype
    dims: tuple[int | str, ...]  # a name stands for a size that each call chooses

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple([sizes[dim] if isinstance(dim, str) else dim for dim in self.dims])

    def __str__(self) -> str:
        return f"{self.dtype.name}[{','.join(map(str, self.dims))}]"


class Graph(NamedTuple):
    path: Path
    role: str
    target: Target
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    types: tuple[str, ...]
    single_threaded: bool = False  # a run is too little work to share between threads

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def signature(self) -> dict[str, TensorType]:
        """The type of each buffer that the graph needs. A cache is written in place, so its output is not listed."""
        return _signature(self)

    @property
    def steady(self) -> bool:
        """Whether the graph's shapes recur. The shapes of a graph that reads whole sources do not."""
        return self.role not in ("encoder", "source", "twin_source")


class Graphs:
    """The graphs in a bundle's or a drafter's folder, for an engine that prefers `targets` in that order."""

    def __init__(
        self,
        folder: Path,
        records: Mapping[str, GraphRecord],
        targets: Sequence[Target],
        interface: Callable[[Graph], Graph] = lambda graph: graph,
    ) -> None:
        self._by_role = {
            record.role: interface(Graph(folder / Path(name).name, *msgspec.structs.astuple(record)))
            for target in reversed(targets)
            for name, record in records.items()
            if record.target == target
        }

    def __contains__(self, role: str) -> bool:
        return role in self._by_role

    def __getitem__(self, role: str) -> Graph:
        return self._by_role[role]

    def all(self) -> list[Graph]:
        return list(self._by_role.values())


@lru_cache(maxsize=256)
def _signature(graph: Graph) -> dict[str, TensorType]:
    signature, caches = {}, set(map(updated, graph.inputs))
    for name, text in zip(graph.inputs + graph.outputs, graph.types, strict=True):
        dtype, *dims = re.findall(r"[^\[\],]+", text)
        if name not in caches:
            signature[name] = TensorType(numpy_type(dtype), tuple(int(dim) if dim.isdigit() else dim for dim in dims))
    return signature


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def memory_width(architecture: Architecture) -> int:
    """The width of the encoder's output."""
    return architecture.encoder_width or architecture.width


def updated(name: str) -> str:
    """The graph output that must be bound to the same buffer as the cache input `name`."""
    return f"{name}.updated"
