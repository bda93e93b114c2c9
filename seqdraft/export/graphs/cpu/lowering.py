"""What an fp32 bundle holds for the CPU alone: the twin, a shortlisted head, and leaner forms of the rest."""

from pathlib import Path

import numpy as np

from seqdraft.bundle.folder import WEIGHTS
from seqdraft.bundle.graphs import BODY, CPU_WEIGHTS, ENCODER, HEAD, SHORTLIST, TWIN
from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import Builder
from seqdraft.export.graphs.cpu import shortlist
from seqdraft.export.graphs.cpu.twin import twin_graph
from seqdraft.export.graphs.transformer import encoder_graph
from seqdraft.export.quantize import LINEAR, balanced_head, by_block
from seqdraft.export.weights import Weights, write_weights


def write_cpu_graphs(folder: Path, architecture: Architecture) -> None:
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
    for name, build, weights in (
        (ENCODER, encoder_graph, full),
        (BODY, shortlist.body_graph, full),
        (HEAD, shortlist.head_graph, full),
        (SHORTLIST, shortlist.shortlist_graph, both),
        (TWIN, twin_graph, both),
    ):
        graph = Builder(weights, cpu=True)
        build(graph, architecture)
        graph.save(folder / f"{name}.onnx")
