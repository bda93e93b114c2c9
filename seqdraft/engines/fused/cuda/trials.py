"""Inputs on which the probe runs the kernels beside the graphs."""

from typing import NamedTuple

import numpy as np

from seqdraft.bundle.graphs import Graph
from seqdraft.engines.base import Engine
from seqdraft.engines.fused.network import Network

Arrays = dict[str, np.ndarray]


class Trial(NamedTuple):
    name: str
    batch: int
    source: int  # tokens in the longest source
    block: int


# Between them they launch every kind of kernel: small and large tiles, and a source of several segments.
TRIALS = (Trial("a plain step", 1, 20, 1), Trial("a tree", 1, 40, 13), Trial("a batch of unequal rows", 4, 300, 8))


def trial_tensors(engine: Engine, network: Network, graph: Graph, trial: Trial, limits: tuple[int, int]) -> Arrays:
    """Seeded values for a graph's inputs, and zeros for its outputs. `limits` are the longest source and block."""
    rng, batch, block = np.random.default_rng(0), trial.batch, min(trial.block, limits[1])
    source, past = min(trial.source, limits[0]), max(0, min(37, network.longest - block))
    keys = engine.bucket("keys", past + block)
    sizes = {"batch": batch, "block": block, "source": engine.bucket("source", source), "keys": keys, "capacity": keys}
    sizes |= {"edits": 16, "picks": 2, "guesses": 8, "nodes": batch}

    # Each node of the tree follows the one two before it, so that the branches lie interleaved in the cache.
    starts, nodes = past // (1 + np.arange(batch)), np.arange(block)
    depths = (nodes + 1) // 2
    sees = (nodes == 0) | ((nodes <= nodes[:, None]) & (nodes % 2 == nodes[:, None] % 2))
    ahead = network.drafter.block if network.drafter else 0
    distances = np.zeros((batch, block, keys), np.int32)
    for row, start in zip(distances, starts, strict=True):
        row[:, :start] = start + depths[:, None] - np.arange(start) + 1 + ahead
        row[:, start : start + block] = sees * (depths[:, None] - depths + 1 + ahead)

    vocabulary = network.architecture.decoder.vocab_size
    known = {
        "source_lengths": np.maximum(1, source // (1 + np.arange(batch) ** 2)),
        "starts": starts,
        "positions": starts[:, None] + depths,
        "distances": distances,
        "state_places": np.arange(batch)[::-1],
        "stated": np.arange(batch) % 2,
        "picks": np.array([0, min(block, ahead or 1) - 1]),
        "edit_ids": rng.choice(vocabulary, 16, replace=False) if vocabulary >= 16 else 0,
        "edit_biases": np.where(np.arange(16) % 2 & (vocabulary >= 16), -np.inf, 1.5),
        "edit_penalties": 1.3,
        "timestamps": [[node % 4, *(vocabulary * tenths // 10 for tenths in (7, 5, 6, 8, 9))] for node in range(block)],
        "last_kept": 0,
        "given": nodes % 8,
    }
    arrays = {name: np.zeros(kind.shape(sizes), kind.dtype) for name, kind in graph.signature.items()}
    for name in graph.inputs:
        array = arrays[name]
        if name in known:
            array[...] = known[name]
        elif array.dtype.kind in "ib":
            most = min(vocabulary, network.architecture.encoder.vocab_size) if array.dtype.kind == "i" else 2
            array[...] = rng.integers(0, most, array.shape)
        else:
            array[...] = rng.standard_normal(array.shape, np.float32) * (3 if name == "logits" else 0.3)
    return arrays
