"""SpecDec's `block` drafter: from its `.pt` file to a drafter's checkpoint, and from that to a `DrafterParts`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from seqdraft.bundle import drafters as files
from seqdraft.bundle.drafters import SpecDecConfig
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.layout import Shapes
from seqdraft.bundle.manifest import Architecture, Size
from seqdraft.errors import SeqdraftError
from seqdraft.export.drafters.parts import DrafterParts
from seqdraft.export.graphs.specdec import draft_graph, source_graph
from seqdraft.export.readers.fairseq import is_fairseq
from seqdraft.export.readers.fairseq.network import SIDES, FairseqNetwork
from seqdraft.export.readers.fairseq.saved import Saved
from seqdraft.export.weights import storage, write_weights

RELEASED_BLOCK = 25  # for a file that does not record its own
NORMS: tuple[Any, ...] = ("encoder.embedding_norm", "encoder.final_norm", "decoder.final_norm")


def claims(path: Path) -> bool:
    """Whether this is meant as a `.pt` file. A link to one may have been followed to a name without a suffix."""
    return is_fairseq(path) or (path.is_file() and not path.suffix)


@contextmanager
def converted(bundle: Bundle, path: Path) -> Iterator[Path]:
    """A temporary checkpoint folder with the drafter from `path`, marked as being for the bundle's verifier."""
    saved, manifest = Saved(path), bundle.manifest
    if not saved.arch.startswith("block"):
        raise SeqdraftError(
            f"{path} is not a SpecDec drafter: its arch is {saved.arch[:60]!r}, not 'block'. Give the NAT drafter's "
            "file here, and the autoregressive verifier's as the model."
        )
    network = FairseqNetwork(saved, scaled=False)  # the authors' code ignores no_scale_embedding
    architecture = network.architecture
    if manifest.architecture.family != "fairseq" or _sizes(architecture) != _sizes(manifest.architecture):
        source, target = _sizes(architecture)
        raise SeqdraftError(
            f"{path} cannot draft for {manifest.origin.model}. It needs a fairseq verifier that was trained with the "
            f"same dictionaries, of {source:,} source and {target:,} target symbols."
        )
    if copies := saved.get("src_embedding_copy", bool, "decoder.copy_attn.weight" in saved.tensors):
        network.weights["copy.weight"] = network.loader("decoder.copy_attn.weight", (architecture.width,) * 2)
    encoder_ffn, decoder_ffn = (saved.tensors[f"{side}.layers.0.fc1.weight"].shape[0] for side in SIDES)
    weights = network.finish()
    config = SpecDecConfig(
        format="seqdraft-drafter",
        format_version=files.FORMAT_VERSION,
        kind="nar",
        design="specdec",
        verifier=manifest.fingerprint,
        architecture=architecture,
        ffn=(encoder_ffn, decoder_ffn),
        norms=tuple(name for name in NORMS if f"{name}.weight" in weights),
        block=saved.get("block_size", Size, RELEASED_BLOCK),
        copies=copies,
    )
    # The folder is beside the bundle's files, since the system's temporary folder may be too small.
    with TemporaryDirectory(prefix=f".{path.name[:100]}.", dir=bundle.path) as folder:
        files.write_config(Path(folder), config)
        # This leaves out the decoder's embedding norm, which the authors' code never applies.
        used = {name: weights[name] for name in _shapes(config)}
        write_weights(Path(folder) / files.CHECKPOINT, used, storage(architecture, "fp32"))
        yield Path(folder)


def plan(bundle: Bundle, checkpoint: Path) -> DrafterParts:
    config = files.read_config(checkpoint, SpecDecConfig)
    architecture = config.architecture
    widths = {stack.heads * stack.head_dim for stack in (architecture.encoder, architecture.decoder)}
    usable = config.kind == "nar" and widths == {architecture.width} and architecture.max_positions
    if not usable or architecture.gated or _sizes(architecture) != _sizes(bundle.manifest.architecture):
        raise files.damaged(checkpoint, "its config does not describe a SpecDec drafter for this verifier")
    graphs = {"source": source_graph, "draft": draft_graph}
    return DrafterParts(_shapes(config), {name: partial(build, config=config) for name, build in graphs.items()})


def _sizes(architecture: Architecture) -> tuple[int, int]:
    return architecture.encoder.vocab_size, architecture.decoder.vocab_size


def _shapes(config: SpecDecConfig) -> Shapes:
    architecture, width = config.architecture, config.architecture.width
    shapes: Shapes = {"head.weight": (architecture.decoder.vocab_size, width)}
    if config.copies:
        shapes["copy.weight"] = (width, width)
    modules: Shapes = dict.fromkeys(config.norms, (width,))
    for side, stack, ffn in zip(SIDES, (architecture.encoder, architecture.decoder), config.ffn, strict=True):
        shapes[f"{side}.embedding"] = (stack.vocab_size, width)
        shapes[f"{side}.positions"] = (architecture.max_positions or 0, width)
        layer: Shapes = {"self.norm": (width,), "self.qkv": (3 * width, width), "self.out": (width, width)}
        layer |= {"ffn.norm": (width,), "ffn.in": (ffn, width), "ffn.out": (width, ffn)}
        if side == "decoder":
            layer |= {"cross.norm": (width,), "cross.q": (width, width)}
            layer |= {"cross.kv": (2 * width, width), "cross.out": (width, width)}
        modules |= {f"{side}.{index}.{name}": shape for index in range(stack.layers) for name, shape in layer.items()}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes
