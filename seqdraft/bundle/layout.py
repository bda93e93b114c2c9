"""The weights that an architecture calls for, with their shapes and types. docs/bundle.md describes them."""

from collections.abc import Mapping
from typing import NamedTuple

from seqdraft.bundle.manifest import Architecture, Precision
from seqdraft.bundle.tensors import TensorFile

FLOAT_CODES: dict[Precision, str] = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "int8": "F32"}
LINEAR = (".qkv.weight", ".q.weight", ".kv.weight", ".in.weight", ".out.weight", "head.weight")

Shapes = dict[str, tuple[int, ...]]


class Expected(NamedTuple):
    shape: tuple[int, ...]
    code: str = "F32"
    optional: bool = False


def stored_precision(name: str, architecture: Architecture, precision: Precision) -> Precision:
    """The precision of a weight that is not quantised. A layer computes in its weight's type."""
    overflows = precision == "fp16" and architecture.wide_activations and ".ffn.out." in name
    if overflows or "norm." in name or name.endswith((".positions", ".position_bias")):
        return "fp32"
    return "fp16" if precision == "int8" and name.endswith(".embedding") else precision


def check_tensors(tensors: TensorFile, expected: Mapping[str, Expected]) -> None:
    for name, (shape, code, optional) in expected.items():
        if (tensor := tensors.get(name)) is None:
            if not optional:
                raise tensors.damaged(f"has no weight {name}")
        elif (tensor.code, tensor.shape) != (code, shape):
            found = f"{tensor.code} {list(tensor.shape)}"
            raise tensors.damaged(f"has {name} as {found}, where the model needs {code} {list(shape)}")
    for name in tensors.keys() - expected.keys():
        raise tensors.damaged(f"has a weight {name} that the model does not")


def model_layout(architecture: Architecture, precision: Precision, tensors: TensorFile) -> dict[str, Expected]:
    """The tensors that weights.safetensors must have."""
    layout: dict[str, Expected] = {}
    for name, (shape, _, optional) in float_layout(architecture, precision, tensors).items():
        if precision == "int8" and name.endswith(LINEAR):
            layout |= _int8(name.removesuffix(".weight"), *shape)
        else:
            layout[name] = Expected(shape, FLOAT_CODES[stored_precision(name, architecture, precision)], optional)
    if precision == "int8":
        layout |= _int8("head.shift", 1, architecture.width) | {"head.smoothing": Expected((architecture.width,))}
    return layout


def twin_layout(architecture: Architecture, tensors: TensorFile) -> dict[str, Expected]:
    """The tensors that cpu.safetensors must have, beside the fp32 `tensors`."""
    vocabulary, width = architecture.decoder.vocab_size, architecture.width
    layout = _int8("shortlist", vocabulary, width) | {
        "shortlist.bound": Expected((3, vocabulary)),
        "head.shift.weight": Expected((1, width)),
        "head.smoothing": Expected((width,)),
        "head.coarse.weight": Expected((-(-width // 8) * 4, vocabulary), "U8"),
        "head.coarse.scale": Expected((vocabulary,)),
    }
    for name, tensor in tensors.items():
        if name.startswith("decoder.") and name.endswith(LINEAR) and ".cross.kv." not in name:
            layout |= _int8(layer := name.removesuffix(".weight"), *tensor.shape)
            layout[f"{layer}.input_smoothing"] = Expected(tensor.shape[1:], optional=True)
    return layout


def float_layout(architecture: Architecture, precision: Precision, tensors: TensorFile) -> dict[str, Expected]:
    """Every weight in fp32. The manifest has no feed-forward widths and no bias's reach, so `tensors` gives those."""
    layout: dict[str, Expected] = {}

    def free_size(name: str, axis: int) -> int:
        return tensors[name].shape[axis] if name in tensors and len(tensors[name].shape) == 2 else 1

    def module(name: str, *shape: int, optional: bool = False) -> None:
        if not optional or f"{name}.weight" in tensors:
            layout[f"{name}.weight"], layout[f"{name}.bias"] = Expected(shape), Expected(shape[:1], optional=True)

    def position_bias(owner: str, heads: int) -> None:
        name = f"{owner}.position_bias"
        layout[name] = Expected((heads, free_size(name, 1) // 2 * 2 + 1), optional=True)

    source_width = architecture.encoder_width or architecture.width
    sides = {"encoder": (architecture.encoder, source_width), "decoder": (architecture.decoder, architecture.width)}
    for side, (stack, width) in sides.items():
        if side == "encoder" and (audio := architecture.audio):
            module("encoder.conv1", width, 3 * audio.mels)
            module("encoder.conv2", width, 3 * width)
            layout["encoder.positions"] = Expected((audio.positions, width))
        else:
            layout[f"{side}.embedding"] = Expected((stack.vocab_size, width))
            if architecture.max_positions:
                layout[f"{side}.positions"] = Expected((architecture.max_positions, width))
        position_bias(side, stack.heads)
        for norm in ("embedding_norm", "final_norm"):
            module(f"{side}.{norm}", width, optional=True)
        queries, keys = stack.heads * stack.head_dim, (stack.kv_heads or stack.heads) * stack.head_dim
        for layer in (f"{side}.{index}" for index in range(stack.layers)):
            position_bias(layer, stack.heads)
            inner = free_size(f"{layer}.ffn.out.weight", 0 if precision == "int8" else 1)
            branches = {"self": queries, "ffn": inner} | ({"cross": queries} if side == "decoder" else {})
            for branch, inputs in branches.items():
                module(f"{layer}.{branch}.norm", width)
                module(f"{layer}.{branch}.post_norm", width, optional=True)
                module(f"{layer}.{branch}.out", width, inputs)
            module(f"{layer}.self.qkv", queries + 2 * keys, width)
            module(f"{layer}.ffn.in", inner * (1 + architecture.gated), width)
            if side == "decoder":
                module(f"{layer}.cross.q", queries, width)
                module(f"{layer}.cross.kv", 2 * keys, source_width)
    module("head", architecture.decoder.vocab_size, architecture.width)
    return layout


def _int8(layer: str, outputs: int, inputs: int) -> dict[str, Expected]:
    return {f"{layer}.weight": Expected((inputs, outputs), "I8"), f"{layer}.scale": Expected((outputs,))}
