"""What a plan needs to know of a bundle's model, or of one of its trained drafters."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from seqdraft.bundle import drafters
from seqdraft.bundle.drafter_checks import check_drafter
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import CPU_WEIGHTS, aligned
from seqdraft.bundle.manifest import Architecture, float_type
from seqdraft.bundle.tensors import TensorFile
from seqdraft.engines.fused.weights import StoredWeights, shortlist_tables


@dataclass(frozen=True, eq=False)
class NetworkSpec:
    architecture: Architecture
    weights: StoredWeights
    dtype: np.dtype  # of the activations between kernels, and of the caches
    longest: int  # the most tokens in one output's cache
    drafter: drafters.DrafterConfig | None = None


def read_model(bundle: Bundle) -> NetworkSpec:
    manifest, weights = bundle.manifest, StoredWeights(bundle.weights)
    return NetworkSpec(manifest.architecture, weights, float_type(manifest.precision), aligned(manifest.capacity.cache))


def read_network(bundle: Bundle, folder: Path) -> NetworkSpec | None:
    """`folder` is the bundle's or a drafter's. -> None for a drafter of a design that has no plan"""
    model = read_model(bundle)
    if folder == bundle.path:
        return model
    check_drafter(bundle, folder.name)
    held = bundle.drafters[folder.name]
    if not drafters.design_of(folder, drafters.read_config(held, drafters.Header)).network:
        return None
    config = drafters.read_config(held, drafters.DrafterConfig)
    tables = shortlist_tables(config, model.architecture.decoder.vocab_size)
    in_half = bundle.manifest.precision in ("fp16", "bf16")
    weights = StoredWeights(TensorFile(held, drafters.CONVERTED if in_half else drafters.CHECKPOINT), tables)
    return replace(model, architecture=config.architecture(model.architecture), weights=weights, drafter=config)


def network_for(bundle: Bundle, role: str) -> NetworkSpec:
    """The network for a role on a CPU. The twin and the shortlist read an fp32 bundle's quantised weights."""
    model = read_model(bundle)
    if role not in ("twin", "shortlist"):
        return model
    return replace(model, weights=StoredWeights(TensorFile(bundle.folder, CPU_WEIGHTS), under=bundle.weights))
