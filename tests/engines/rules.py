"""TensorRT's rules for a graph, where TensorRT-RTX's builder is more lenient or stays silent."""

import onnx
from onnx import TensorProto

from seqdraft.bundle.graphs import updated

DIMENSIONS = {"batch", "block", "source", "capacity", "keys", "edits", "predictions", "guesses", "nodes"}
# Control flow and shapes that depend on data cannot be captured in a CUDA graph.
UNCAPTURABLE = {"If", "Loop", "Scan", "NonZero", "Unique", "Compress", "NonMaxSuppression"}
# operator -> the inputs whose values decide its output's shape
SHAPING = {"Reshape": [1], "Expand": [1], "Tile": [1], "TopK": [1], "Pad": [1], "ConstantOfShape": [0]}
SHAPING |= {"Range": [0, 1, 2], "Slice": [1, 2, 3, 4]}
MAX_TOP_K = 3840


def breaches(model):
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    graph = model.graph
    types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    if [(opset.domain, opset.version <= 24) for opset in model.opset_import] != [("", True)]:
        yield "only the default domain, up to opset 24"
    if any(kind.elem_type == TensorProto.DOUBLE for kind in types.values()):
        yield "no float64"
    for value in graph.input:
        if any(not dim.dim_value and dim.dim_param not in DIMENSIONS for dim in types[value.name].shape.dim):
            yield f"{value.name}: every dynamic dimension has a name that the profile knows"
        if not any(value.name in node.input for node in graph.node):
            yield f"{value.name}: no input is unused"
    data = {value.name for value in graph.input}  # tensors that depend on an input's values
    for node in graph.node:
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        rules = {"no control flow and no shape that depends on data": node.op_type not in UNCAPTURABLE}
        shaping = [name for index, name in enumerate(node.input) if index in SHAPING.get(node.op_type, ())]
        rules["no shape comes from an input's values"] = data.isdisjoint(shaping)
        if node.op_type == "Attention":
            rules |= _attention(node, attributes, types)
        elif node.op_type == "TensorScatter":
            rules |= _cache_write(node, attributes, types, graph)
        elif node.op_type in ("ScatterElements", "ScatterND"):
            rules["no reduction"] = attributes.get("reduction", b"none") == b"none"
        elif node.op_type == "TopK":
            k = constants.get(node.input[1])
            rules["K is a small constant"] = k is not None and onnx.numpy_helper.to_array(k).item() <= MAX_TOP_K
        yield from (f"{node.op_type}: {rule}" for rule, kept in rules.items() if not kept)
        if node.op_type != "Shape" and not data.isdisjoint(node.input):
            data.update(node.output)


def _attention(node, attributes, types):
    operands = [types[name] for name in node.input[:4] if name]
    return {
        "a query, keys, values and a mask, and nothing else": len(operands) == len(node.input) == 4,
        "one output": len(node.output) == 1,
        "every operand is 4-D": all(len(operand.shape.dim) == 4 for operand in operands),
        "operands share one type": len({operand.elem_type for operand in operands}) == 1,
        "no attribute but the scale": attributes.keys() <= {"scale"},
    }


def _cache_write(node, attributes, types, graph):
    cache = node.input[0]
    readers = [other for other in graph.node if cache in other.input and other.op_type != "Shape"]
    dims = [dim.dim_value or dim.dim_param for dim in types[cache].shape.dim]
    outputs = [value.name for value in graph.output]
    return {
        "the cache is an input": cache in [value.name for value in graph.input],
        "the result is the output that is bound over it": node.output[0] == updated(cache) in outputs,
        "the old cache is written once and never read": len(readers) == 1,
        "the cache is 4-D, and static but for the batch": len(dims) == 4
        and all(isinstance(dim, int) or dim == "capacity" for dim in dims[1:]),
        "linear, along the positions": attributes.get("axis", -2) in (-2, 2)
        and attributes.get("mode", b"linear") == b"linear",
    }
