"""What the graphs and the runtime agree on: roles, tensors' names and sizes. docs/bundle.md lists them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from seqdraft.bundle.manifest import Architecture, GraphRecord, Stack, Target

GRAPH_VERSION = 5  # graphs of any other are written again from the lasting part

CPU_WEIGHTS = "cpu.safetensors"  # the quantised copies that the CPU's graphs read
ROUGH, ROUGH_SCALES = "rough", "rough.scales"  # the twin's int8 copy of a window's cross-attention caches

CANDIDATES = 128  # ids that the `scores` graph returns for each node
TOP = 32  # of those, the most that an option may ask for, which leaves room for bans and ties
RANKED = 8  # ids that the shortlist puts in order, so that a ban on the best few needs no second look
UNDECIDED = -2  # the id that the shortlist gives where it cannot prove which is next best
ALTERNATIVES = 4  # ids that a trained drafter offers for each place
ALIGNMENT = 16  # a GPU's fused attention takes only multiples of this many keys


class Graph(NamedTuple):
    path: Path
    role: str
    target: Target
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    slight: bool = False  # its user knows that a run is too little work to share between threads

    @property
    def steady(self) -> bool:
        """Whether its shapes come again and again, as those of a graph that reads whole sources do not."""
        return self.role not in ("encoder", "source", "twin_source")


class Graphs:
    """The graphs in a bundle's or a drafter's folder, for an engine that prefers `targets` in that order."""

    def __init__(self, folder: Path, records: Mapping[str, GraphRecord], targets: Sequence[Target]) -> None:
        self._by_role = {
            record.role: Graph(folder / Path(name).name, record.role, target, record.inputs, record.outputs)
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


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def memory_width(architecture: Architecture) -> int:
    """Of the encoder's output."""
    return architecture.encoder_width or architecture.width


def cache_shape(stack: Stack, target: Target) -> tuple[int, int]:
    """The fixed sizes of a cache [batch, heads, length, dim]. CUDA's kernels read the heads side by side."""
    heads = stack.kv_heads or stack.heads
    return (1, heads * stack.head_dim) if target == "cuda" else (heads, stack.head_dim)


def attention_names(kind: str, layers: int) -> list[str]:
    """Graph names of a cache's tensors: `self.0.key`, `self.0.value`, `self.1.key`, ..."""
    return [f"{kind}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def updated(name: str) -> str:
    """The graph output that must be bound to the same buffer as the cache input `name`."""
    return f"{name}.updated"
