"""Whether a model's activations fit in fp16 on given inputs.

Running the fp16 graphs cannot tell: the CPU provider computes them in fp32 and hides an overflow. So
they are widened to fp32 here, with a probe on every tensor that a GPU would hold in fp16.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graph, Graphs
from seqdraft.export.entry import open_bundle
from seqdraft.runtime.model.block import causal_mask
from seqdraft.runtime.model.caches import output_fields, source_fields
from seqdraft.runtime.row import Features

FP16_MAX = float(np.finfo(np.float16).max)
_FLOAT, _FLOAT16 = 1, 10  # onnx.TensorProto's numbers
WIDE_INPUT, WIDE_OUTPUT = "scaled input", "scaled output"  # in fp32 here, and in fp16 with headroom on CUDA
_ONLY_MOVE = {"Reshape", "Transpose", "Split", "TensorScatter", "Unsqueeze", "Squeeze", "Gather"}


class Range(NamedTuple):
    name: str  # the layer and the tensor, such as "encoder.3.self scores"
    peak: float  # the largest magnitude that it reached
    limit: float

    @property
    def masked(self) -> bool:
        """Whether it holds a mask. Hidden positions are -60,000 there, so it always comes near the limit."""
        return self.name.endswith((" mask", " masked scores"))


def check_ranges(bundle: Bundle, sources: Sequence[Any], outputs: list[list[int]]) -> list[Range]:
    """Each fp16 tensor's peak while the model reads these sources and outputs, the largest first.

    Outputs have no start token. An fp32 bundle is measured as it would be once exported in fp16.
    """
    bundle = open_bundle(bundle.path, "fp16")
    graphs = Graphs(bundle.path, bundle.manifest.graphs, ["portable"])
    stack = bundle.manifest.architecture.decoder
    start = bundle.manifest.generation.get("decoder_start_token_id") or 0
    encoder, decoder = _Probed(graphs["encoder"]), _Probed(graphs["verify"])
    for source, output in zip(sources, outputs, strict=True):
        # Each side ends in padding, whose overflow would spread to real positions as NaN.
        lengths, tokens = np.array([len(source)], np.int64), np.array([[start, *output[:-1], 0]], np.int64)
        if isinstance(source, Features):
            feeds = {"source": np.zeros((1, len(source) + 1), np.int64), "features": source.values[None]}
        else:
            feeds = {"source": np.array([[*source, 0]], np.int64)}
        cross = encoder.run(
            feeds | {"source_lengths": lengths}, [field.name for field in source_fields(graphs["encoder"])]
        )
        empty = np.zeros((1, stack.kv_heads or stack.heads, tokens.shape[1], stack.head_dim), np.float32)
        feeds = {"tokens": tokens, "positions": np.arange(tokens.shape[1])[None], "source_lengths": lengths}
        feeds |= {"starts": np.zeros(1, np.int64), "attention_mask": causal_mask(tokens.shape[1])[None].copy()}
        decoder.run(feeds | cross | {field.name: empty for field in output_fields(graphs["verify"])}, [])
    return sorted([*encoder.ranges(), *decoder.ranges()], key=lambda found: -found.peak)


class _Probed:
    """An fp16 graph that runs in fp32 and remembers its tensors' peaks."""

    def __init__(self, graph: Graph) -> None:
        import onnx
        import onnxruntime as ort

        model = onnx.shape_inference.infer_shapes(onnx.load(graph.path, load_external_data=False), strict_mode=True)
        self._inputs = graph.inputs
        self._names = _add_probes(model.graph)
        _widen(model.graph)
        options = ort.SessionOptions()
        options.log_severity_level = 3  # it warns at every call that the unbound caches are copied
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(graph.path.parent))
        self._session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self._peaks = np.zeros(len(self._names))

    def run(self, feeds: dict[str, np.ndarray], wanted: list[str]) -> dict[str, np.ndarray]:
        peaks, *arrays = self._session.run(["peaks", *wanted], {name: feeds[name] for name in self._inputs})
        self._peaks = np.maximum(self._peaks, np.where(np.isnan(peaks), np.inf, peaks))
        return dict(zip(wanted, arrays, strict=True))

    def ranges(self) -> Iterator[Range]:
        from seqdraft.export.graphs.cuda import GATE_HEADROOM, HEADROOM

        headroom = {WIDE_INPUT: GATE_HEADROOM, WIDE_OUTPUT: HEADROOM}
        for name, peak in zip(self._names, self._peaks.tolist(), strict=True):
            yield Range(name, peak, FP16_MAX * headroom.get(name.partition(" ")[2], 1))


def _add_probes(graph: Any) -> list[str]:
    """Add the output `peaks`, and return the name of each of its entries."""
    from onnx import helper

    half = {info.name for info in (*graph.value_info, *graph.output) if info.type.tensor_type.elem_type == _FLOAT16}
    nodes, layers = list(graph.node), _layers(graph)
    fixed = {tensor.name for tensor in graph.initializer}
    probes: dict[str, str] = {}  # tensor -> its name for the user

    def add(kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"probe.{len(graph.node)}"
        graph.node.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    for node, layer in zip(nodes, layers, strict=True):
        if fixed.issuperset(node.input):  # a table, which no input changes
            fixed.update(node.output)
            continue
        if node.op_type == "Gemm" and layer.endswith("ffn.out") and node.output[0] not in half:
            probes |= {node.input[0]: f"{layer} {WIDE_INPUT}", node.output[0]: f"{layer} {WIDE_OUTPUT}"}
        if node.output[0] not in half or node.op_type in _ONLY_MOVE:
            continue
        probes[node.output[0]] = f"{layer} {node.op_type}"
        if node.op_type == "Attention":  # a fused kernel hides these two, but a decomposed one stores them
            query, key, _, mask = node.input
            scale = next(attribute.f for attribute in node.attribute if attribute.name == "scale")
            scores = add("MatMul", query, add("Transpose", key, perm=[0, 1, 3, 2]))
            masked = add("Add", add("Mul", scores, add("Constant", value_float=scale)), mask)
            probes |= {mask: f"{layer} mask", scores: f"{layer} scores", masked: f"{layer} masked scores"}
    flat = add("Constant", value_ints=[1])
    peaks = [add("Reshape", add("ReduceMax", add("Abs", tensor)), flat) for tensor in probes]
    graph.node.append(helper.make_node("Concat", peaks, ["peaks"], axis=0))
    graph.output.append(helper.make_tensor_value_info("peaks", _FLOAT, [len(peaks)]))
    return list(probes.values())


def _layers(graph: Any) -> list[str]:
    """For each node, the layer whose weights it or the latest node before it read."""
    weights = {tensor.name for tensor in graph.initializer if not tensor.name.startswith("constant.")}
    layers, layer = [], "input"
    for node in graph.node:
        layer = next((name.removesuffix(".weight") for name in node.input if name in weights), layer)
        layers.append(layer.rpartition(".")[0] if node.op_type == "Attention" else layer)
    return layers


def _widen(graph: Any) -> None:
    """Make every fp16 tensor fp32. The weights stay in their file, and are cast as they are loaded."""
    from onnx import helper

    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == _FLOAT16:
            value.type.tensor_type.elem_type = _FLOAT
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == _FLOAT16:
                attribute.i = _FLOAT
    for tensor in graph.initializer:
        if tensor.data_type == _FLOAT16:
            name, tensor.name = tensor.name, f"{tensor.name}.stored"
            graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], to=_FLOAT))
