"""The inputs on which the probe runs the kernels and the graphs."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from seqdraft.bundle.graphs import Graph, aligned
from seqdraft.bundle.manifest import Capacity
from seqdraft.engines.fused.network import NetworkSpec

Arrays = dict[str, np.ndarray]


class Trial(NamedTuple):
    name: str
    batch: int
    source: int  # tokens in the longest source
    block: int
    past: int = 37  # tokens in the longest row's KV cache
    unequal: bool = True  # whether the other rows are shorter


PLAIN_STEP = Trial("a plain step", 1, 20, 1)
# With this past, each attention warp loops over several chunks of keys.
LONG_PAST = Trial("a tree after a long output", 1, 40, 13, past=150)
UNEQUAL_ROWS = Trial("a batch of unequal rows", 3, 300, 8, past=70)  # cross-attention then has several segments
MANY_TOKENS = Trial("a large batch of trees", 10, 16, 13, past=3)  # enough tokens to fill the largest tile
TRIALS = PLAIN_STEP, LONG_PAST, UNEQUAL_ROWS, MANY_TOKENS
LATER_STEPS = 2  # the caches of a trial have room for this many more tokens


class Case(NamedTuple):
    """One graph's inputs for a trial. An input that is left out is all zeros."""

    graph: Graph
    trial: Trial
    sizes: Mapping[str, int]  # of the graph's dimensions
    inputs: Arrays

    def __str__(self) -> str:
        role = f"the {self.graph.path.parent.name} drafter" if self.graph.role == "draft" else self.graph.role
        return f"{role}, for {self.trial.name}"


def make_case(
    network: NetworkSpec, capacity: Capacity, graph: Graph, trial: Trial, names: Collection[str] | None = None
) -> Case:
    """Seeded inputs, within the bundle's limits. By default they are all of the graph's inputs."""
    rng, batch, block = np.random.default_rng(0), trial.batch, min(trial.block, capacity.block + 1)
    source, past = min(trial.source, capacity.source), max(0, min(trial.past, network.longest - block - LATER_STEPS))
    keys = aligned(past + block + LATER_STEPS)
    sizes = {"batch": batch, "block": block, "source": aligned(source), "keys": keys, "capacity": keys}
    sizes |= {"edits": 16, "predictions": 2, "guesses": 8, "nodes": batch}

    # The second row is the longest. Each node of the tree follows the node two before it, so that the tree's two
    # branches lie interleaved in the cache.
    shorter = 1 + (np.arange(batch) - 1) % batch * trial.unequal
    starts, nodes = past // shorter, np.arange(block)
    depths = (nodes + 1) // 2
    sees = (nodes == 0) | ((nodes <= nodes[:, None]) & (nodes % 2 == nodes[:, None] % 2))
    ahead = network.drafter.block if network.drafter else 0
    mask = np.zeros((batch, block, keys), np.int32)
    parents = np.tile(np.arange(-1, keys - 1), (batch, 1))
    for row, row_parents, start in zip(mask, parents, starts, strict=True):
        row_parents[start + 1 : start + block] = start + np.maximum(0, nodes[1:] - 2)
        row[:, :start] = start + depths[:, None] - np.arange(start) + 1 + ahead
        row[:, start : start + block] = sees * (depths[:, None] - depths + 1 + ahead)

    vocabulary = network.architecture.decoder.vocab_size
    known = {
        "source_lengths": np.maximum(1, source // shorter),
        "starts": starts,
        "positions": starts[:, None] + depths,
        "attention_mask": mask,
        "parents": parents,
        "state_places": np.arange(batch)[::-1],
        "first_state_node": np.arange(batch) % 2,
        "logits_indices": np.array([0, min(block, ahead or 1) - 1]),
        "edit_ids": rng.choice(vocabulary, 16, replace=False) if vocabulary >= 16 else 0,
        "edit_biases": np.where(np.arange(16) % 2 & (vocabulary >= 16), -np.inf, 7.5),
        "edit_penalties": 1.3,
        "timestamps": [[node % 4, *(vocabulary * tenths // 10 for tenths in (7, 5, 6, 8, 9))] for node in range(block)],
        "top_k_index": 0,
        "given": nodes % 8,
    }
    inputs = {}
    for name in graph.inputs if names is None else names:
        dtype, shape = graph.signature[name].dtype, graph.signature[name].shape(sizes)
        if name in known:
            inputs[name] = np.broadcast_to(known[name], shape).astype(dtype)
        elif dtype.kind in "ib":
            most = min(vocabulary, network.architecture.encoder.vocab_size) if dtype.kind == "i" else 2
            inputs[name] = rng.integers(0, most, shape).astype(dtype)
        else:
            inputs[name] = (rng.standard_normal(shape, np.float32) * (3 if name == "logits" else 0.3)).astype(dtype)
    return Case(graph, trial, sizes, inputs)
