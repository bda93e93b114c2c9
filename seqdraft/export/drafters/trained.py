"""The weights of the drafters that `seqdraft train` makes. docs/training.md lists them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from seqdraft.bundle.drafters import POSITIONS, REACH, DrafterConfig, damaged, read_config
from seqdraft.bundle.folder import WEIGHTS, Bundle
from seqdraft.bundle.graphs import memory_width
from seqdraft.bundle.manifest import Architecture
from seqdraft.export.drafters.parts import DrafterParts, Shapes
from seqdraft.export.graphs import drafters as graphs
from seqdraft.export.weights import Weights


def ar_plan(bundle: Bundle, checkpoint: Path) -> DrafterParts:
    """It reads its weights once for every token, so on a CPU their size is most of its time."""
    plan, config = _plan(bundle, checkpoint, graphs.decoder_graph), read_config(checkpoint, DrafterConfig)
    parts = ("self.qkv", "self.out", "cross.q", "cross.out", "ffn.in", "ffn.out")
    linear = ("head", "state", *(f"decoder.{layer}.{part}" for layer in range(config.layers) for part in parts))
    return plan._replace(quantised=linear) if config.width >= 128 else plan


def nar_plan(bundle: Bundle, checkpoint: Path) -> DrafterParts:
    return _plan(bundle, checkpoint, graphs.decoder_graph)


def blockwise_plan(bundle: Bundle, checkpoint: Path) -> DrafterParts:
    return _plan(bundle, checkpoint, graphs.blockwise_graph)


def _plan(bundle: Bundle, checkpoint: Path, draft_graph: Callable[..., None]) -> DrafterParts:
    config, verifier = read_config(checkpoint, DrafterConfig), bundle.manifest.architecture
    if config.design != config.kind or config.width % config.heads:
        raise damaged(checkpoint, "its config's kind, design, width and heads do not agree")
    if max(config.shortlist) >= verifier.decoder.vocab_size:
        raise damaged(checkpoint, "its shortlist has tokens that the verifier does not")
    builders = {"source": graphs.source_graph, "draft": draft_graph}
    return DrafterParts(
        decoder_shapes(config, verifier) | (encoder_shapes(bundle) if config.own_encoder else {}),
        {name: partial(build, config=config, verifier=verifier) for name, build in builders.items()},
    )


def encoder_shapes(bundle: Bundle) -> Shapes:
    """A drafter's own encoder has the verifier's weights, in their float form."""
    weights = Weights(bundle.path / WEIGHTS)
    return {
        name: weights[name].shape.numpy()[:: -1 if weights[name].dtype.is_integer() else 1]
        for name in weights
        if name.startswith("encoder.") and not name.endswith(".scale")
    }


def decoder_shapes(config: DrafterConfig, verifier: Architecture) -> Shapes:
    width, outputs = config.width, len(config.shortlist) + 1  # the last output stands for every other token
    own_tokens = config.block if config.kind == "nar" else 1  # its start token, then one mask for each place
    shapes: Shapes = {
        "decoder.embedding": (verifier.decoder.vocab_size + own_tokens, width),
        "decoder.final_norm.weight": (width,),
        "state.weight": (width, verifier.width),
        "state.bias": (width,),
        "head.weight": (outputs, width),
        "head.bias": (outputs,),
        "memory.weight": (width, memory_width(verifier)),
        "memory.bias": (width,),
        "memory.positions": (POSITIONS, width),
        "memory.norm.weight": (width,),
    }
    if config.copies:
        shapes["pointer.weight"] = (width, width)
    if not config.attention_layers:
        return shapes | {
            "heads.state.weight": (2 * config.ffn, verifier.width),
            "heads.state.bias": (2 * config.ffn,),
            "heads.token.weight": (2 * config.ffn, width),
            "heads.out.weight": (config.block * width, config.ffn),
        }
    layer = {
        "self.norm": (width,),
        "self.qkv": (3 * width, width),
        "self.out": (width, width),
        "cross.norm": (width,),
        "cross.q": (width, width),
        "cross.kv": (2 * width, width),
        "cross.out": (width, width),
        "ffn.norm": (width,),
        "ffn.in": (2 * config.ffn, width),
        "ffn.out": (width, config.ffn),
    }
    shapes |= {"decoder.positions": (POSITIONS, width), "decoder.position_bias": (config.heads, 2 * REACH + 1)}
    return shapes | {
        f"decoder.{index}.{name}.weight": shape for index in range(config.layers) for name, shape in layer.items()
    }
