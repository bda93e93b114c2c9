"""What the graphs and the runtime agree on: roles, tensors' names and sizes. docs/bundle.md lists them."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from seqdraft.bundle.manifest import Architecture, GraphRecord, Target, numpy_type

GRAPH_VERSION = 6  # graphs of any other are written again from the lasting part

CPU_WEIGHTS = "cpu.safetensors"  # the quantised copies that the CPU's graphs read

CANDIDATES = 128  # ids that the `scores` graph returns for each node
TOP = 32  # of those, the most that an option may ask for, which leaves room for bans and ties
RANKED = 8  # ids that the shortlist puts in order, so that a ban on the best few needs no second look
ALTERNATIVES = 4  # ids that a trained drafter offers for each place
ALIGNMENT = 16  # a GPU's fused attention takes only multiples of this many keys


# Whisper's timestamp rules, as the graphs take them for each token: one of these phases, the latest time, and then
# the first id after the text, the first time, the first time that is too late to open with, and the end of the times.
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
        """Each buffer that it needs. A cache is written in place, so its output is not listed."""
        return _signature(self)

    @property
    def steady(self) -> bool:
        """Whether its shapes come again and again, as those of a graph that reads whole sources do not."""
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
    """Of the encoder's output."""
    return architecture.encoder_width or architecture.width


def updated(name: str) -> str:
    """The graph output that must be bound to the same buffer as the cache input `name`."""
    return f"{name}.updated"
