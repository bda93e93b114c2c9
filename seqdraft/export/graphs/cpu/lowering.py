"""What an fp32 bundle holds for the CPU alone: the twin, a shortlisted head, and leaner forms of the rest."""

from pathlib import Path

import numpy as np

from seqdraft.bundle.folder import WEIGHTS
from seqdraft.bundle.graphs import CPU_WEIGHTS
from seqdraft.bundle.manifest import Architecture, GraphRecord
from seqdraft.export.graphs.builder import Builder
from seqdraft.export.graphs.cpu import shortlist
from seqdraft.export.graphs.cpu.twin import twin_graph
from seqdraft.export.graphs.speech import source_graphs
from seqdraft.export.quantize import LINEAR, balanced_head, by_block
from seqdraft.export.weights import Weights, write_weights


def write_cpu_graphs(folder: Path, architecture: Architecture) -> dict[str, GraphRecord]:
    full = Weights(folder / WEIGHTS)
    loaders = full.loaders()
    in_a_step = {
        name: load
        for name, load in loaders.items()
        if name.endswith(LINEAR) and not name.startswith("encoder.") and ".cross.kv." not in name
    }

    def store(name: str, weight: np.ndarray) -> dict[str, np.ndarray]:
        if name != "head.weight":
            return by_block(name.removesuffix(".weight"), weight, 8)
        rest, shift, smoothing = balanced_head(loaders, architecture, weight)
        bias = loaders["head.bias"]() if "head.bias" in loaders else np.zeros(1)
        balance = {"head.shift.weight": shift, "head.smoothing": smoothing}
        return balance | shortlist.shortlist_weights(rest, shift, bias) | by_block("head", rest, 4)

    with np.errstate(invalid="ignore"):  # weights that are not finite are reported when they give such scores
        write_weights(folder / CPU_WEIGHTS, in_a_step, store)
    both = {**full, **Weights(folder / CPU_WEIGHTS)}
    roles = [(role, build, full) for role, build in source_graphs(architecture).items()]
    roles += [("body", shortlist.body_graph, full), ("head", shortlist.head_graph, full), ("twin", twin_graph, both)]
    if not architecture.logit_cap:  # under a cap, scores that the bound tells apart can round to the same
        roles.append(("shortlist", shortlist.shortlist_graph, both))
    records: dict[str, GraphRecord] = {}
    for role, build, weights in roles:
        build(graph := Builder(weights, "cpu"), architecture)
        records |= graph.save(folder, role)
    return records
