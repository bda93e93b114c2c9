"""Planning the kernel calls that compute a graph, from its role and its tensors. Plans are device-independent."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from seqdraft.bundle.drafters import POSITIONS
from seqdraft.engines.base import Tensor
from seqdraft.engines.fused import calls
from seqdraft.engines.fused.calls import Buffer, Call, Norm, Operand, Weight
from seqdraft.engines.fused.layers import FLOAT, PlanBuilder
from seqdraft.engines.fused.network import NetworkSpec

Tensors = Mapping[str, Tensor]
INT32 = np.dtype(np.int32)


def plan(network: NetworkSpec, role: str, tensors: Tensors) -> list[Call]:
    """`tensors` has the graph's inputs and outputs, by name."""
    listed = ROLES[role](network, tensors)
    check_early_reads(listed)
    return listed


def has_plan(network: NetworkSpec, role: str) -> bool:
    """Whether the GPU's kernels run this role.

    An audio encoder always has one large shape, which suits the GEMMs of its ONNX graph. Only the CPU's kernels have
    the calls for a drafter's `source` and `chain`.
    """
    return role in ROLES and role not in ("source", "chain") and not (role == "encoder" and network.architecture.audio)


def unsupported_feature(network: NetworkSpec) -> str | None:
    """A feature of the network that the kernels do not implement, if there is one."""
    model, stacks = network.architecture, (network.architecture.encoder, network.architecture.decoder)
    features = {
        "rotary positions": model.rope_theta,
        "capped scores": model.attention_cap or model.logit_cap,
        "sliding windows": any(any(stack.windows) for stack in stacks),
        "heads that share their keys": any(stack.kv_heads not in (None, stack.heads) for stack in stacks),
        "an encoder of another width": model.encoder_width not in (None, model.width),
        "norms on its branches' outputs": "decoder.0.self.post_norm.weight" in network.weights,
    }
    return next((f"it has {name}" for name, present in features.items() if present), None)


def check_early_reads(listed: Sequence[Call]) -> None:
    """On a GPU, a call may start while earlier calls still run. So no call may write what another reads early."""
    written = {operand for call in listed for operand in call.written()}
    for early in {operand for call in listed for operand in call.read_early()}:
        if any(_overlap(early, operand) for operand in written):
            raise AssertionError(f"The plan writes {early}, which one of its calls may read too soon.")


def _overlap(first: Operand, second: Operand) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        lower, upper = (first, second) if first.address < second.address else (second, first)
        return upper.address < lower.address + lower.nbytes
    return first[0] == second[0]


def _encoder(network: NetworkSpec, tensors: Tensors) -> list[Call]:
    layers = PlanBuilder(network, "encoder", tensors["source"])
    if network.architecture.audio:
        layers.convolutional_stem(tensors["features"])
    for layer in range(layers.stack.layers):
        layers.encoder_attention(layer, tensors.get("source_lengths"))
        layers.feed_forward(layer)
    _project_memory(layers, layers.last_norm(fp32_output=tensors["memory"]), tensors)
    return layers.calls


def _project_memory(layers: PlanBuilder, memory: Norm, tensors: Tensors, prefix: str = "") -> None:
    """Write every decoder layer's cross-attention keys and values."""
    decoder = layers.architecture.decoder
    for layer in range(decoder.layers):
        keys, values = _cache(tensors, f"{prefix}cross.{layer}")
        places = {
            "capacity": layers.length,
            "key_width": decoder.heads * decoder.head_dim,
            "head_dim": decoder.head_dim,
        }
        layers.linear(memory, f"decoder.{layer}.cross.kv", "split", keys=keys, values=values, **places)


def _verify(network: NetworkSpec, tensors: Tensors) -> list[Call]:
    return [*_to_logits(network, tensors, "head"), _argmax(tensors)]


def _body(network: NetworkSpec, tensors: Tensors) -> list[Call]:
    layers, hidden = _to_hidden(network, tensors)
    return [*layers.calls, hidden]


def _head(network: NetworkSpec, tensors: Tensors) -> list[Call]:
    return [_from_hidden(network, tensors, "head", tensors["logits"]), _argmax(tensors)]


def _argmax(tensors: Tensors) -> Call:
    return calls.Argmax(logits=tensors["logits"], ids=tensors["ids"], not_finite=tensors["not_finite"])


def _twin(network: NetworkSpec, tensors: Tensors) -> list[Call]:
    """As export/graphs/cpu/twin.py defines it, but with a coarser head to find the few ids that are scored exactly."""
    rank = calls.Rank(**_rescoring(network, tensors), logits=tensors["logits"], logprobs=tensors["ranked_logprobs"])
    return [*_to_logits(network, tensors, "head.coarse"), rank]


def _shortlist(network: NetworkSpec, tensors: Tensors) -> list[Call]:
    """As export/graphs/cpu/shortlist.py defines it."""
    shared, (batch, length, _) = _rescoring(network, tensors), tensors["hidden"].shape
    logits = Buffer("logits", batch * length * shared["vocabulary"], FLOAT)
    approximate = _from_hidden(network, tensors, "shortlist", logits)  # the head's bias is in the bound
    smoothing, bound = Weight("head.smoothing", FLOAT), Weight("shortlist.bound", FLOAT)
    return [
        approximate,
        calls.Prove(**shared, logits=logits, smoothing=smoothing, bound=bound, proved=tensors["proved"]),
    ]


def _from_hidden(network: NetworkSpec, tensors: Tensors, head: str, logits: Operand) -> Call:
    architecture, (batch, length, width) = network.architecture, tensors["hidden"].shape
    return calls.Linear(
        input=Norm(input=tensors["hidden"], count=batch * length, width=width, scale=architecture.output_scale),
        weight=Weight(f"{head}.weight", network.dtype),
        bias=Weight(f"{head}.bias", FLOAT) if f"{head}.bias" in network.weights else None,
        count=batch * length,
        length=length,
        inputs=width,
        outputs=architecture.decoder.vocab_size,
        epilogue="add",
        result=logits,
    )


def _rescoring(network: NetworkSpec, tensors: Tensors) -> dict[str, Any]:
    return {
        "hidden": tensors["hidden"],
        "scale": network.architecture.output_scale,
        "weight": Weight("head.weight", FLOAT),
        "bias": Weight("head.bias", FLOAT) if "head.bias" in network.weights else None,
        "vocabulary": network.architecture.decoder.vocab_size,
        "ranked": tensors["ranked"],
        "scores": tensors["ranked_scores"],
    }


def _to_hidden(network: NetworkSpec, tensors: Tensors) -> tuple[PlanBuilder, Norm]:
    """The decoder's calls, and its final norm, which stores `hidden` unscaled and scales only the LM head's input."""
    mask = _derived_mask(tensors)
    ancestry = calls.Ancestry(tensors["starts"], tensors["parents"], mask)
    layers = PlanBuilder(network, "decoder", tensors["tokens"], ancestry=ancestry)
    _decode(layers, tensors, mask)
    return layers, layers.last_norm(fp32_output=tensors["hidden"], scale=network.architecture.output_scale)


def _derived_mask(tensors: Tensors) -> calls.AttentionMask:
    keys = tensors["parents"].shape[1]
    return calls.AttentionMask(Buffer("attention_mask", math.prod(tensors["tokens"].shape) * keys, INT32), keys)


def _to_logits(network: NetworkSpec, tensors: Tensors, head: str) -> list[Call]:
    layers, hidden = _to_hidden(network, tensors)
    layers.linear(hidden, head, "add", result=tensors["logits"], bias=layers.weight("head.bias"))
    return layers.calls


def _decode(layers: PlanBuilder, tensors: Tensors, mask: calls.AttentionMask, prefix: str = "") -> None:
    for layer in range(layers.stack.layers):
        layers.self_attention(layer, _cache(tensors, f"{prefix}self.{layer}"), tensors["starts"], mask)
        source, scales = f"{prefix}cross.{layer}", {}
        if f"int8_cross.{layer}.key" in tensors:
            source = f"int8_cross.{layer}"
            scales = {f"{part}_scales": tensors[f"{source}.{part}.scale"] for part in ("key", "value")}
        layers.cross_attention(layer, _cache(tensors, source), tensors["source_lengths"], **scales)
        layers.feed_forward(layer)


def _cache(tensors: Tensors, name: str) -> tuple[Tensor, Tensor]:
    return tensors[f"{name}.key"], tensors[f"{name}.value"]


def _drafter_source(network: NetworkSpec, tensors: Tensors) -> list[Call]:
    """A trained drafter's view of the verifier's encoder output, as export/graphs/drafters.py defines it."""
    config, source, memory = network.drafter, tensors["source"], tensors["memory"]
    assert config is not None
    layers = PlanBuilder(network, "decoder", source)
    layers.calls[:] = [
        calls.EmbedPositions(
            tokens=source,
            tokens_copy=tensors[f"{config.kind}.source"],
            position_table=Weight("memory.positions", FLOAT),
            last_position=POSITIONS - 1,
            width=config.width,
            result=layers.hidden,
        )
    ]
    encoded = Norm(input=memory, count=layers.count, width=memory.shape[-1])
    layers.linear(encoded, "memory", "add", result=layers.hidden, residual=layers.hidden)
    if config.attention_layers:
        _project_memory(layers, layers.norm("memory.norm"), tensors, f"{config.kind}.")
    if config.copies:
        layers.linear(layers.norm("memory.norm"), "pointer", "add", result=tensors[f"{config.kind}.pointer"])
    return layers.calls


def _draft(network: NetworkSpec, tensors: Tensors) -> list[Call]:
    """A trained drafter, as export/graphs/drafters.py defines it."""
    config, states = network.drafter, tensors["states"]
    logits_indices, first_state_node = tensors["logits_indices"], tensors["first_state_node"]
    assert config is not None
    layers = PlanBuilder(network, "decoder", tensors["tokens"], tensors.get("positions"))
    count = math.prod(logits_indices.shape)
    state = Norm(input=states, count=layers.count, width=states.shape[1], row_indices=tensors["state_places"])
    if config.attention_layers:
        layers.linear(state, "state", "add", result=layers.hidden, residual=layers.hidden, starts=first_state_node)
        # A masked drafter's tokens also attend to later ones, so the host gives the mask, except for a whole chain.
        given = tensors.get("attention_mask")
        mask = calls.AttentionMask(given, given.shape[2]) if given else _derived_mask(tensors)
        _decode(layers, tensors, mask, f"{config.kind}.")
        outputs, pitch = layers.hidden, layers.length
    else:
        from_state, inner = layers.buffer("from state", 2 * config.ffn, FLOAT), layers.buffer("inner", config.ffn)
        outputs, pitch = layers.buffer("heads", config.block * config.width, FLOAT), config.block
        layers.linear(state, "heads.state", "add", result=from_state, starts=first_state_node)
        layers.linear(layers.norm(None), "heads.token", "gate", result=inner, residual=from_state)
        layers.linear(state, "state", "add", result=layers.hidden, residual=layers.hidden, starts=first_state_node)
        layers.linear(inner, "heads.out", "add", result=outputs, residual=layers.hidden)
    listed = len(config.shortlist)
    hidden, logits = Buffer("hidden", count * config.width, FLOAT), Buffer("logits", count * (listed + 1), FLOAT)
    predicting = layers.last_norm(
        input=outputs, count=count, row_indices=logits_indices, pitch=pitch, fp32_output=hidden
    )
    layers.linear(predicting, "head", "add", result=logits)
    alternatives = calls.Alternatives(
        logits=logits,
        queries=hidden,
        keys=tensors.get(f"{config.kind}.pointer"),
        source=tensors.get(f"{config.kind}.source"),
        counts=tensors.get("source_lengths"),
        shortlist=Weight("shortlist", INT32),
        slots=Weight("slots", INT32),
        listed=listed,
        ids=tensors["ids"],
        confidence=tensors["confidence"],
    )
    return [*layers.calls, alternatives]


ROLES: dict[str, Callable[[NetworkSpec, Tensors], list[Call]]] = {
    "encoder": _encoder,
    "verify": _verify,
    "body": _body,
    "head": _head,
    "twin": _twin,
    "shortlist": _shortlist,
    "draft": _draft,
    "chain": _draft,
    "source": _drafter_source,
    "processed_argmax": lambda _, tensors: [calls.ProcessedArgmax(**tensors)],
    "choice": lambda _, tensors: [calls.ProcessedArgmax(**tensors)],
    "scores": lambda _, tensors: [calls.ProcessedTopK(**tensors)],
    "splice": lambda _, tensors: [calls.Splice(**tensors)],
}
