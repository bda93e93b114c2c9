"""What an fp32 bundle holds for the CPU alone: the twin, a shortlisted head, and leaner forms of the rest."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from seqdraft.bundle.folder import WEIGHTS
from seqdraft.bundle.graphs import CPU_WEIGHTS
from seqdraft.bundle.layout import LINEAR
from seqdraft.bundle.manifest import Architecture, GraphRecord
from seqdraft.export.graphs.builder import Builder
from seqdraft.export.graphs.cpu import int8_source, shortlist
from seqdraft.export.graphs.cpu.outliers import channel_peaks
from seqdraft.export.graphs.cpu.twin import twin_graph
from seqdraft.export.graphs.speech import source_graphs
from seqdraft.export.quantize import int4_per_channel, smoothed_head, smoothed_int8
from seqdraft.export.weights import Weights, write_weights

Tensors = Mapping[str, ir.ExternalTensor]


def write_cpu_graphs(folder: Path, architecture: Architecture) -> dict[str, GraphRecord]:
    stored = Weights(folder / WEIGHTS)
    full, loaders = dict(stored), stored.loaders()
    peaks = channel_peaks(folder, stored, architecture)
    in_a_step = {
        name: load
        for name, load in loaders.items()
        if name.endswith(LINEAR) and not name.startswith("encoder.") and ".cross.kv." not in name
    }

    def store(name: str, weight: np.ndarray) -> dict[str, np.ndarray]:
        if name != "head.weight":
            layer = name.removesuffix(".weight")
            return smoothed_int8(layer, weight, peaks.get(layer))
        rest, shift, smoothing = smoothed_head(loaders, architecture, weight)
        bias = loaders["head.bias"]() if "head.bias" in loaders else np.zeros(1)
        smoothed = {"head.shift.weight": shift, "head.smoothing": smoothing}
        return smoothed | shortlist.shortlist_weights(rest, shift, bias) | int4_per_channel("head.coarse", rest)

    with np.errstate(invalid="ignore"):  # weights that are not finite are reported when they give such scores
        write_weights(folder / CPU_WEIGHTS, in_a_step, store)
    both = {**full, **Weights(folder / CPU_WEIGHTS)}
    roles: list[tuple[str, Callable[[Builder, Architecture], None], Tensors]]
    roles = [(role, build, full) for role, build in source_graphs(architecture).items()]
    roles += [("body", shortlist.body_graph, full), ("head", shortlist.head_graph, full)]
    heads = {f"head.{part}": both[f"shortlist.{part}"] for part in ("weight", "scale")}
    heads["exact.weight"] = full["head.weight"]
    roles.append(("twin", twin_graph, both | heads))
    if architecture.audio:
        roles.append(("twin_source", int8_source.twin_source_graph, {}))
    # Under a logit cap, scores that the bound tells apart can round to the same value. The timestamp rules need all the
    # logits. So neither kind of model gets a shortlist.
    if not architecture.logit_cap and not architecture.source.timestamps:
        roles.append(("shortlist", shortlist.shortlist_graph, both))
    records: dict[str, GraphRecord] = {}
    for role, build, weights in roles:
        build(graph := Builder(weights, "cpu"), architecture)
        records |= graph.save(folder, role)
    return records
