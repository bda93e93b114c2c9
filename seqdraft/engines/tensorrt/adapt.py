"""The few changes that a portable graph gets just before TensorRT parses it."""

from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper


def adapted_model(graph: Path, capacity: int, *, half_masks: bool = False) -> Any:
    """The ONNX model without its weights.

    `half_masks` is for a builder that fuses fp16 attention with fp32 accumulation. That builder needs the masks in
    fp16, although ONNX and the older builders want all four operands in one type.
    """
    model = onnx.load(graph, load_external_data=False)
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param == "capacity":  # TensorRT's caches have a fixed size
                dimension.dim_value = capacity
    types = {tensor.data_type for tensor in model.graph.initializer}
    precision = next((half for half in (TensorProto.FLOAT16, TensorProto.BFLOAT16) if half in types), TensorProto.FLOAT)
    nodes = _scale_queries(_slice_caches(list(model.graph.node)), precision)
    if precision == TensorProto.FLOAT16:
        nodes = _attend_in_fp32(nodes, 3 if half_masks else 4)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def _slice_caches(nodes: list[Any]) -> list[Any]:
    """Slice each KV cache to the width of `attention_mask`, so that attention skips the unused capacity."""
    written = {node.output[0] for node in nodes if node.op_type == "TensorScatter"}
    if not written:
        return nodes
    result = [
        helper.make_node("Shape", ["attention_mask"], ["keys.end"], start=2),
        helper.make_node("Constant", [], ["keys.start"], value_ints=[0]),
        helper.make_node("Constant", [], ["keys.axis"], value_ints=[2]),
    ]
    for node in nodes:
        node.input[:] = [f"{name}.used" if name in written else name for name in node.input]
        result.append(node)
        if (name := node.output[0]) in written:
            result.append(helper.make_node("Slice", [name, "keys.start", "keys.end", "keys.axis"], [f"{name}.used"]))
    return result


def _scale_queries(nodes: list[Any], precision: int) -> list[Any]:
    """Scale only the queries. The parser would multiply the queries and every key by sqrt(scale), and round both."""
    result = []
    for node in nodes:
        scale = next((each for each in node.attribute if node.op_type == "Attention" and each.name == "scale"), None)
        if scale and scale.f != 1:
            factor, scaled = f"{node.output[0]}.scale", f"{node.output[0]}.queries"
            result.append(
                helper.make_node("Constant", [], [factor], value=helper.make_tensor("", precision, [], [scale.f]))
            )
            result.append(helper.make_node("Mul", [node.input[0], factor], [scaled]))
            node.input[0], scale.f = scaled, 1.0
        result.append(node)
    return result


def _attend_in_fp32(nodes: list[Any], operands: int) -> list[Any]:
    """The fused fp16 attention accumulates in fp16 unless its operands are cast up."""
    result = []
    for node in nodes:
        if node.op_type != "Attention":
            result.append(node)
            continue
        name, narrow = node.output[0], node.input[:operands]
        node.input[:operands], node.output[0] = [f"{name}.{index}" for index in range(operands)], f"{name}.wide"
        for before, after in zip(narrow, node.input, strict=False):
            result.append(helper.make_node("Cast", [before], [after], to=TensorProto.FLOAT))
        result += [node, helper.make_node("Cast", [node.output[0]], [name], to=TensorProto.FLOAT16)]
    return result
