"""Whether a bundle's manifest, weights and graphs describe one model. The kernels trust every size that passes here.

Checksums catch damage in transit. These checks also hold for a bundle whose checksums were made after the damage.
"""

import math
import re
from collections.abc import Iterator, Mapping

from seqdraft.bundle.graphs import ALTERNATIVES, CANDIDATES, CPU_WEIGHTS, GRAPH_VERSION, RANKED, memory_width
from seqdraft.bundle.held import HeldFolder
from seqdraft.bundle.layout import check_tensors, model_layout, twin_layout
from seqdraft.bundle.manifest import LANGUAGE, Architecture, GraphRecord, Manifest, Precision, Stack, Target
from seqdraft.bundle.onnx_file import OnnxFile
from seqdraft.bundle.tensors import TensorFile

CACHE_TYPES: dict[Precision, str] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "float32"}
MOST_TOKENS = 1 << 20  # the most that export allows for any capacity
NODES = r"(batch,block|1,nodes)"
OTHER_TYPES = r"(float32|int64)\[[\w,]+\]"
CACHE = re.compile(r"(?:\w+\.)?(self|cross|int8_cross)\.(\d+)\.(?:key|value)(\.updated|\.scale)?")


def check_model(manifest: Manifest, folder: HeldFolder, weights: TensorFile) -> None:
    architecture = manifest.architecture
    for problem in _manifest_problems(manifest):
        raise folder.damaged(f"its manifest has {problem}")
    check_tensors(weights, model_layout(architecture, manifest.precision, weights))
    # Older graphs are written again before anything runs, so they need no check.
    if manifest.graph_version != GRAPH_VERSION:
        return
    if manifest.precision == "fp32":
        check_tensors(TensorFile(folder, CPU_WEIGHTS), twin_layout(architecture, weights))
    for role, target in sorted(
        _needed_graphs(manifest) - {(each.role, each.target) for each in manifest.graphs.values()}
    ):
        raise folder.damaged(f"its manifest lists no {target} graph for {role}")
    check_graphs(folder, manifest.graphs, architecture, architecture.decoder, manifest.precision)
    # The graphs define the model, so they say which optional weights it has, and where each weight lies.
    for role in ("encoder", "verify"):
        name = _graph_file(role, "cpu" if manifest.precision == "int8" else "portable")
        for weight in OnnxFile(folder, name).weights():
            # The graph's weight may be a run of a stored weight's rows.
            whole = weights.get(weight.name) or weights.get(weight.name.rpartition(".")[0])
            if not whole or not whole.offset <= weight.offset <= whole.offset + whole.nbytes - weight.length:
                raise weights.damaged(f"does not have {weight.name} where {name} reads it")


def check_graphs(
    folder: HeldFolder, graphs: Mapping[str, GraphRecord], model: Architecture, cached: Stack, precision: Precision
) -> None:
    """`cached` is the decoder whose caches the graphs use: the model's own, or a drafter's."""
    types = _tensor_types(model)
    for name, record in graphs.items():
        if name != _graph_file(record.role, record.target):
            raise folder.damaged(f"{name} is listed as the {record.target} graph for {record.role}")
        graph, tensors = OnnxFile(folder, name), record.inputs + record.outputs
        if (graph.inputs, graph.outputs, len(tensors)) != (record.inputs, record.outputs, len(record.types)):
            raise folder.damaged(f"{name} does not have the tensors that are listed for it")
        for tensor, declared in zip(tensors, record.types, strict=True):
            wanted = _cache_type(tensor, cached, precision, record.target) or types.get(tensor, OTHER_TYPES)
            if not re.fullmatch(wanted, declared):
                raise folder.damaged(f"{tensor} in {name} is listed as {declared}, which does not fit the model")


def _graph_file(role: str, target: str) -> str:
    return f"{role}.onnx" if target == "portable" else f"{role}.{target}.onnx"


def _needed_graphs(manifest: Manifest) -> set[tuple[str, str]]:
    """The graphs that the bundle must have, each as its role and target."""
    speech = manifest.architecture.task == "speech"
    lowered = ["encoder", "verify", *["project"] * speech]
    targets = ["cpu"] if manifest.precision == "int8" else ["portable", "cuda"]
    needed = {(role, target) for role in lowered for target in targets}
    needed |= {(role, "portable") for role in ("processed_argmax", "choice", "scores", "splice", *["silence"] * speech)}
    if manifest.precision == "fp32":
        needed |= {(role, "cpu") for role in ("encoder", "body", "head", "twin", *["twin_source"] * speech)}
    return needed


def _manifest_problems(manifest: Manifest) -> Iterator[str]:
    model, capacity, text = manifest.architecture, manifest.capacity, manifest.text
    for side, stack in (("encoder", model.encoder), ("decoder", model.decoder)):
        if stack.heads % (stack.kv_heads or 1):
            yield f"{stack.heads} {side} heads in groups of {stack.kv_heads}"
        if stack.windows and (len(stack.windows) != stack.layers or min(stack.windows) < 0):
            yield f"attention windows that do not fit the {side}'s {stack.layers} layers"
    if not all(map(math.isfinite, (model.epsilon, model.embedding_scale, model.output_scale))) or model.epsilon < 0:
        yield "an epsilon or a scale that is out of range"
    positions = model.max_positions or MOST_TOKENS
    fixed = model.source.fixed_length
    sources = range(fixed, fixed + 1) if fixed else range(positions + 1)
    if capacity.source not in sources or capacity.output > positions or capacity.block > MOST_TOKENS:
        yield f"the capacities {capacity.source}, {capacity.output} and {capacity.block}, which do not fit the model"
    for layer, head in model.audio.alignment_heads if model.audio else ():
        if not (0 <= layer < model.decoder.layers and 0 <= head < model.decoder.heads):
            yield f"an alignment head {head} in layer {layer}, which the decoder lacks"
    for token in text.before + text.after:
        if not (0 <= token < model.encoder.vocab_size or (token == LANGUAGE and text.languages)):
            yield f"the token {token} around each source, which is not in the vocabulary"
    for token in (text.unknown or 0, *text.languages.values()):
        if not 0 <= token < max(model.encoder.vocab_size, model.decoder.vocab_size):
            yield f"the token {token}, which is not in the vocabulary"
    for name in sorted(manifest.graphs.keys() - manifest.files.keys()):
        yield f"no checksum for {name}"


def _cache_type(tensor: str, stack: Stack, precision: Precision, target: Target) -> str | None:
    """The pattern of a cache's type, or None if the tensor is no cache."""
    if not (cache := CACHE.fullmatch(tensor)):
        return None
    if int(cache[2]) >= stack.layers:
        return "no such layer"
    dtype, axis = CACHE_TYPES[precision], "capacity" if cache[1] == "self" else "source"
    if cache[1] == "int8_cross":
        dtype, axis = ("float32", "1") if cache[3] else ("int8", axis)
    heads, width = stack.kv_heads or stack.heads, stack.head_dim
    side_by_side = f"|1,{axis},{heads * width}" if target == "cuda" else ""
    return rf"{dtype}\[batch,({heads},{axis},{width}{side_by_side})\]"


def _tensor_types(model: Architecture) -> dict[str, str]:
    """The pattern of each tensor's type, for the tensors that kernels or the host read by their addresses."""
    vocabulary, audio = model.decoder.vocab_size, model.audio
    ranked, candidates = min(RANKED, vocabulary), min(CANDIDATES, vocabulary)
    types = {
        ("int64", "batch"): "source_lengths starts first_state_node",
        ("int32", "batch"): "counts",
        ("int64", "batch,source"): "source",
        ("int64", "nodes"): "places",
        ("int64", f"({NODES}|batch,keys|batch,1)"): "tokens",
        ("int64", NODES): "positions spread targets top_k_index processed_ids given",
        ("int64", f"({NODES}|batch,predictions,{ALTERNATIVES})"): "ids",
        ("int32", "batch,block,keys"): "attention_mask",
        ("bool", NODES): "not_finite beams tied deferred",
        ("float32", NODES): "processed_logprobs margins target_logprobs mass",
        ("int64", f"{NODES},edits"): "edit_ids",
        ("float32", f"{NODES},edits"): "edit_penalties edit_biases",
        ("float32", f"{NODES},{model.width}"): "hidden",
        ("float32", f"{NODES},{vocabulary}"): "logits",
        ("float32", f"batch,1,source,{memory_width(model)}"): "memory",
        ("float32", f"batch,{audio.frames},{audio.mels}" if audio else "none"): "features",
        ("int32", f"{NODES},{candidates}"): "top_ids",
        ("float32", f"{NODES},{candidates}"): "top_scores top_logprobs",
        ("int64", f"{NODES},{ranked}"): "ranked",
        ("bool", f"{NODES},{ranked}"): "proved",
        ("float32", f"{NODES},{ranked}"): "ranked_scores ranked_logprobs",
    }
    return {name: rf"{dtype}\[{dims}\]" for (dtype, dims), names in types.items() for name in names.split()}
