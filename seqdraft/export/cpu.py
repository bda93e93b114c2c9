"""What an fp32 bundle holds for the CPU alone: the twin, a shortlisted head, and leaner forms of the rest."""

from pathlib import Path

import numpy as np

from seqdraft import bundle
from seqdraft.bundle import Architecture
from seqdraft.export import shortlist
from seqdraft.export.builder import Builder
from seqdraft.export.quantize import LINEAR, balanced_head, by_block
from seqdraft.export.transformer import encoder_graph
from seqdraft.export.twin import twin_graph
from seqdraft.export.weights import Weights, write_weights


def write_cpu_graphs(folder: Path, architecture: Architecture) -> None:
    full = Weights(folder / bundle.WEIGHTS)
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
        write_weights(folder / bundle.CPU_WEIGHTS, in_a_step, store)
    both = {**full, **Weights(folder / bundle.CPU_WEIGHTS)}
    for name, build, weights in (
        (bundle.ENCODER, encoder_graph, full),
        (bundle.BODY, shortlist.body_graph, full),
        (bundle.HEAD, shortlist.head_graph, full),
        (bundle.SHORTLIST, shortlist.shortlist_graph, both),
        (bundle.TWIN, twin_graph, both),
    ):
        graph = Builder(weights, cpu=True)
        build(graph, architecture)
        graph.save(folder / f"{name}.onnx")
