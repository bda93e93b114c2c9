"""The weights of the drafters that `seqdraft train` makes. docs/training.md lists them."""

from functools import partial
from pathlib import Path

from seqdraft.bundle.drafters import POSITIONS, REACH, Config, damaged, read_config
from seqdraft.bundle.folder import WEIGHTS, Bundle
from seqdraft.bundle.manifest import Architecture
from seqdraft.export.drafters.plan import Plan, Shapes
from seqdraft.export.graphs import drafters as graphs
from seqdraft.export.weights import Weights

DRAFT_GRAPHS = {"ar": graphs.ar_graph, "nar": graphs.nar_graph, "blockwise": graphs.blockwise_graph}


def plan(bundle: Bundle, checkpoint: Path) -> Plan:
    config, verifier = read_config(checkpoint, Config), bundle.manifest.architecture
    if config.design != config.kind or config.width % config.heads:
        raise damaged(checkpoint, "its config's kind, design, width and heads do not agree")
    if max(config.shortlist) >= verifier.decoder.vocab_size:
        raise damaged(checkpoint, "its shortlist has tokens that the verifier does not")
    builders = {"source": graphs.source_graph, "draft": DRAFT_GRAPHS[config.kind]}
    return Plan(
        decoder_shapes(config, verifier) | (encoder_shapes(bundle) if config.own_encoder else {}),
        {name: partial(build, config=config, verifier=verifier) for name, build in builders.items()},
        _quantised(config),
    )


def _quantised(config: Config) -> tuple[str, ...]:
    """`ar` reads its weights once for every token, so on a CPU their size is most of its time."""
    if config.kind != "ar" or config.width < 128:
        return ()
    parts = ("self.qkv", "self.out", "cross.q", "cross.out", "ffn.in", "ffn.out")
    return ("head", "state", *(f"decoder.{layer}.{part}" for layer in range(config.layers) for part in parts))


def encoder_shapes(bundle: Bundle) -> Shapes:
    """A drafter's own encoder has the verifier's weights, in their float form."""
    weights = Weights(bundle.path / WEIGHTS)
    return {
        name: weights[name].shape.numpy()[:: -1 if weights[name].dtype.is_integer() else 1]
        for name in weights
        if name.startswith("encoder.") and not name.endswith(".scale")
    }


def decoder_shapes(config: Config, verifier: Architecture) -> Shapes:
    width, outputs = config.width, len(config.shortlist) + 1  # the last output stands for every other token
    own_tokens = config.block if config.kind == "nar" else 1  # its start token, then one mask for each place
    shapes: Shapes = {
        "decoder.embedding": (verifier.decoder.vocab_size + own_tokens, width),
        "decoder.final_norm.weight": (width,),
        "state.weight": (width, verifier.width),
        "state.bias": (width,),
        "head.weight": (outputs, width),
        "head.bias": (outputs,),
        "memory.weight": (width, verifier.width),
        "memory.bias": (width,),
        "memory.positions": (POSITIONS, width),
        "memory.norm.weight": (width,),
    }
    if config.copies:
        shapes["pointer.weight"] = (width, width)
    if config.kind == "blockwise":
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
