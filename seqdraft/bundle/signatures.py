"""Each role's signature: its tensors' names, types and dimensions. The ONNX graphs and our kernels both follow these.

A graph leaves out any input that its model does not need, such as `positions` where positions are relative.
"""

from typing import NamedTuple

import msgspec
import numpy as np

from seqdraft.bundle.drafters import DrafterConfig
from seqdraft.bundle.graphs import (
    ALTERNATIVES,
    CANDIDATES,
    NO_TIMESTAMPS,
    RANKED,
    Graph,
    TensorType,
    memory_width,
    updated,
)
from seqdraft.bundle.manifest import Architecture, Manifest, Target, float_type

FLOAT, INT, INT32, INT8, BOOL = map(np.dtype, (np.float32, np.int64, np.int32, np.int8, np.bool_))
DECODER_ROLES = ("verify", "body", "twin")
ROLES = ("encoder", *DECODER_ROLES, "head", "shortlist", "processed_argmax", "choice", "scores", "splice")

Types = dict[str, TensorType]
Dims = tuple[int | str, ...]
TOKENS: Dims = ("batch", "block")


class Signature(NamedTuple):
    inputs: Types
    outputs: Types


def on_kernels(manifest: Manifest, graph: Graph) -> Graph:
    """The same role of the bundle's own model, with the tensors that our kernels take."""
    if graph.role not in ROLES:
        return graph
    inputs, outputs = signature(manifest, graph.role, graph.target, kernels=True)
    types = tuple(map(str, (*inputs.values(), *outputs.values())))
    return graph._replace(inputs=tuple(inputs), outputs=tuple(outputs), types=types)


def signature(manifest: Manifest, role: str, target: Target, *, kernels: bool = False) -> Signature:
    model = manifest.architecture
    hidden = {"hidden": TensorType(FLOAT, (*TOKENS, model.width))}
    match role:
        case "encoder":
            inputs = {"source": TensorType(INT, ("batch", "source")), "source_lengths": TensorType(INT, ("batch",))}
            if model.audio:
                inputs["features"] = TensorType(FLOAT, ("batch", model.audio.frames, model.audio.mels))
            memory = TensorType(FLOAT, ("batch", 1, "source", memory_width(model)))
            return Signature(inputs, _caches(manifest, "cross", target) | {"memory": memory})
        case "verify" | "body" | "twin":
            return _decoder(manifest, role, target, kernels)
        case "head":
            return Signature(hidden, _argmax(model, TOKENS))
        case "shortlist":
            return Signature(hidden, _ranked(model, TOKENS, ranked=INT, proved=BOOL, ranked_scores=FLOAT))
        case "splice":
            drafted = {"drafted": TensorType(INT, ("batch", "guesses"))}
            return Signature(_each(TOKENS, given=INT, deferred=BOOL) | drafted, _each(TOKENS, tokens=INT))
    return _after_logits(model, role)


def drafter_tensors(manifest: Manifest, config: DrafterConfig) -> Types:
    """The tensors of a trained drafter's `source` and `draft` roles on a CPU. `nodes` counts the verifier's states."""
    model, kind = manifest.architecture, config.kind
    tensors = _each(TOKENS if config.attention_layers else ("batch", 1), tokens=INT, positions=INT)
    tensors |= _each(("batch",), source_lengths=INT, starts=INT, first_state_node=INT, state_places=INT)
    tensors |= _each((*TOKENS, "keys"), attention_mask=INT32) | _each(("nodes", model.width), states=FLOAT)
    tensors |= _each(("batch", "predictions"), logits_indices=INT) | _each(
        ("batch", "predictions", ALTERNATIVES), ids=INT, confidence=FLOAT
    )
    tensors |= _each(("batch", "source"), source=INT) | _each(("batch", 1, "source", memory_width(model)), memory=FLOAT)
    tensors[f"{kind}.pointer"] = TensorType(FLOAT, ("batch", 1, "source", config.width))
    tensors[f"{kind}.source"] = TensorType(INT, ("batch", 1, "source", 1))
    own = msgspec.structs.replace(manifest, architecture=config.architecture(model))
    caches = _caches(own, "self", "portable") | _caches(own, "cross", "portable")
    return tensors | {f"{kind}.{name}": cache for name, cache in caches.items()}


def chain_graph(graph: Graph) -> Graph:
    """An autoregressive drafter's graph as our CPU kernels repeat it, to draft a whole greedy chain in one run.

    The rows' `tokens` are packed end to end, and take `counts` and `parents` as a decoder's do. Each later pass reads
    the previous pass's likeliest token. A row ends after its entry in `limits`, or at one of the `end_tokens`. The run
    ends once the mean probability of the rows' chains, with 0 for an ended row, is at most `min_probability`.
    `chain_length` counts the passes, whose `ids` and `confidence` lie in `chain_ids` and `chain_confidence`.
    """
    kinds = dict(zip(graph.inputs + graph.outputs, graph.types, strict=True))
    added = _each(("batch", "keys"), parents=INT32) | _each(("batch",), counts=INT32, limits=INT)
    added |= _each(("end_tokens",), end_tokens=INT) | _each((1,), min_probability=FLOAT)
    made = _each(("batch", "chain_steps", ALTERNATIVES), chain_ids=INT, chain_confidence=FLOAT)
    made |= _each((1,), chain_length=INT)
    kinds |= {name: str(kind) for name, kind in (added | made).items()}
    inputs = (*[name for name in graph.inputs if name not in ("positions", "attention_mask")], *added)
    outputs = (*graph.outputs, *made)
    types = tuple(kinds[name] for name in inputs + outputs)
    return graph._replace(role="chain", inputs=inputs, outputs=outputs, types=types)


def _decoder(manifest: Manifest, role: str, target: Target, kernels: bool) -> Signature:
    """On a CPU the rows' tokens are packed end to end, and `counts` says how many each row has.

    A graph takes its attention mask and positions from the host. Our kernels work both out from `parents`, which gives
    for each place in a row's KV cache the place of the token before it, or -1 for the first token.
    """
    model, packed = manifest.architecture, target == "cpu"
    tokens: Dims = (1, "nodes") if packed else TOKENS
    inputs = _each(tokens, tokens=INT) | _each(("batch",), source_lengths=INT, starts=INT)
    if kernels:
        inputs |= _each(("batch", "keys"), parents=INT32)
    else:
        inputs |= _each(tokens, positions=INT) | _each((*TOKENS, "keys"), attention_mask=INT32)
    if packed:
        inputs |= _each(("batch",), counts=INT32)
    if packed and not kernels:
        inputs |= _each(TOKENS, spread=INT) | _each(("nodes",), places=INT)
    own, cross = _caches(manifest, "self", target), _caches(manifest, "cross", target)
    inputs |= own | (_int8_copies(cross) if kernels and role == "twin" and model.audio else cross)

    outputs = {updated(name): kind for name, kind in own.items()} | _each((*tokens, model.width), hidden=FLOAT)
    if role == "verify":
        outputs |= _argmax(model, tokens)
    if role == "twin":
        outputs |= _each((*tokens, model.decoder.vocab_size), logits=FLOAT)
        outputs |= _ranked(model, tokens, ranked=INT, ranked_scores=FLOAT, ranked_logprobs=FLOAT)
    return Signature(inputs, outputs)


def _after_logits(model: Architecture, role: str) -> Signature:
    """`processed_argmax`, `choice` or `scores`, which apply the logits processors."""
    vocabulary, timestamps = model.decoder.vocab_size, TensorType(INT, (*TOKENS, len(NO_TIMESTAMPS)))
    inputs = _each((*TOKENS, vocabulary), logits=FLOAT)
    inputs |= _each((*TOKENS, "edits"), edit_ids=INT, edit_penalties=FLOAT, edit_biases=FLOAT)
    if role == "processed_argmax":
        return Signature(inputs, _each(TOKENS, processed_ids=INT))
    inputs |= {"timestamps": timestamps} if model.source.timestamps else {}
    if role == "choice":
        outputs = _each(TOKENS, processed_ids=INT, processed_logprobs=FLOAT, margins=FLOAT)
        return Signature(inputs, outputs | ({"next_timestamps": timestamps} if model.source.timestamps else {}))
    inputs |= _each(TOKENS, targets=INT, beams=BOOL, top_k_index=INT)
    outputs = _each((*TOKENS, min(CANDIDATES, vocabulary)), top_ids=INT32, top_scores=FLOAT, top_logprobs=FLOAT)
    return Signature(inputs, outputs | _each(TOKENS, target_logprobs=FLOAT, mass=FLOAT, tied=BOOL))


def _caches(manifest: Manifest, kind: str, target: Target) -> Types:
    """The keys and values of every layer's `self` or `cross` attention. On CUDA the heads lie side by side."""
    stack, axis = manifest.architecture.decoder, "capacity" if kind == "self" else "source"
    heads = stack.kv_heads or stack.heads
    dims = ("batch", 1, axis, heads * stack.head_dim) if target == "cuda" else ("batch", heads, axis, stack.head_dim)
    cache = TensorType(FLOAT if manifest.precision == "int8" else float_type(manifest.precision), dims)
    return {f"{kind}.{layer}.{part}": cache for layer in range(stack.layers) for part in ("key", "value")}


def _int8_copies(cross: Types) -> Types:
    """What the graph `twin_source` makes of the cross-attention caches, with a scale for each head's channel."""
    copies = {}
    for name, (_, dims) in cross.items():
        copies[quantised := name.replace("cross", "int8_cross")] = TensorType(INT8, dims)
        copies[f"{quantised}.scale"] = TensorType(FLOAT, (*dims[:2], 1, dims[3]))
    return copies


def _argmax(model: Architecture, tokens: Dims) -> Types:
    return _each((*tokens, model.decoder.vocab_size), logits=FLOAT) | _each(tokens, ids=INT, not_finite=BOOL)


def _ranked(model: Architecture, tokens: Dims, **dtypes: np.dtype) -> Types:
    return _each((*tokens, min(RANKED, model.decoder.vocab_size)), **dtypes)


def _each(dims: Dims, /, **dtypes: np.dtype) -> Types:
    return {name: TensorType(dtype, dims) for name, dtype in dtypes.items()}
