"""The weights of the drafters that `seqdraft train` makes. docs/training.md lists them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from seqdraft.bundle.drafter_checks import trained_shapes
from seqdraft.bundle.drafters import DrafterConfig, read_config
from seqdraft.bundle.folder import Bundle
from seqdraft.export.drafters.parts import DrafterParts
from seqdraft.export.graphs import drafters as graphs


def ar_plan(bundle: Bundle, checkpoint: Path) -> DrafterParts:
    """The `ar` drafter reads its weights once for every token, so on a CPU it gets a quantised copy."""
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
    builders = {"source": graphs.source_graph, "draft": draft_graph}
    return DrafterParts(
        trained_shapes(checkpoint, config, bundle),
        {name: partial(build, config=config, verifier=verifier) for name, build in builders.items()},
    )
