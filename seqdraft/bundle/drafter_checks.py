"""Whether a trained drafter's config, weights and graphs fit each other and their bundle."""

from pathlib import Path

from seqdraft.bundle import drafters
from seqdraft.bundle.drafters import POSITIONS, REACH, Contents, DrafterConfig, Header, SpecDecConfig, damaged
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import memory_width
from seqdraft.bundle.layout import FLOAT_CODES, Expected, Shapes, check_tensors, float_layout, stored_precision
from seqdraft.bundle.manifest import Architecture
from seqdraft.bundle.tensors import TensorFile
from seqdraft.bundle.validation import check_graphs
from seqdraft.errors import SeqdraftError


def check_drafter(bundle: Bundle, kind: str) -> Contents:
    """Check all of a drafter in an open bundle, before anything runs it."""
    folder, manifest = bundle.drafters[kind], bundle.manifest
    contents, header = drafters.check_files(folder), drafters.read_config(folder, Header)
    drafters.check_verifier(folder.path, header, bundle)
    if (contents.precision, contents.graph_version) != (manifest.precision, manifest.graph_version):
        raise SeqdraftError(
            f"The graphs in {folder.path} were written for another bundle. Write them again with "
            f"`seqdraft export {bundle.path} -o {bundle.path}`."
        )
    if header.kind != kind:
        raise folder.damaged(f"it holds a drafter of the kind {header.kind}")
    in_half = manifest.precision in ("fp16", "bf16")
    weights = drafters.CONVERTED if in_half else drafters.CHECKPOINT
    needed = {drafters.CONFIG, weights, "source.onnx", "draft.onnx", *contents.graphs}
    for name in sorted(needed - contents.files.keys() | {"source.onnx", "draft.onnx"} - contents.graphs.keys()):
        raise folder.damaged(f"{drafters.FILES} does not list {name}")
    if drafters.design_of(folder.path, header).network:
        config = drafters.read_config(folder, DrafterConfig)
        precision = manifest.precision if in_half else "fp32"
        layout = {
            name: Expected(shape, FLOAT_CODES[stored_precision(name, manifest.architecture, precision)])
            for name, shape in trained_shapes(folder.path, config, bundle).items()
        }
        check_tensors(TensorFile(folder, weights), layout)
        own = config.architecture(manifest.architecture)
    else:
        own = drafters.read_config(folder, SpecDecConfig).architecture
    check_graphs(folder, contents.graphs, manifest.architecture, own.decoder, manifest.precision)
    return contents


def trained_shapes(folder: Path, config: DrafterConfig, bundle: Bundle) -> Shapes:
    """Every weight of a drafter that `seqdraft train` made. docs/training.md lists them."""
    verifier = bundle.manifest.architecture
    if config.design != config.kind or config.width % config.heads:
        raise damaged(folder, "its config's kind, design, width and heads do not agree")
    if max(config.shortlist) >= verifier.decoder.vocab_size:
        raise damaged(folder, "its shortlist has tokens that the verifier does not")
    return decoder_shapes(config, verifier) | (encoder_shapes(bundle) if config.own_encoder else {})


def encoder_shapes(bundle: Bundle) -> Shapes:
    """A drafter's own encoder has the verifier's weights, in their float form."""
    layout = float_layout(bundle.manifest.architecture, bundle.manifest.precision, bundle.weights)
    return {name: each.shape for name, each in layout.items() if name.startswith("encoder.") and name in bundle.weights}


def decoder_shapes(config: DrafterConfig, verifier: Architecture) -> Shapes:
    width, outputs = config.width, len(config.shortlist) + 1  # the last output stands for every other token
    # The start token, and then one mask token for each position.
    own_tokens = config.block if config.kind == "nar" else 1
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
