"""What a plan needs to know of a bundle's model, or of one of its trained drafters."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seqdraft.bundle import drafters
from seqdraft.bundle.folder import WEIGHTS, Bundle
from seqdraft.bundle.graphs import aligned
from seqdraft.bundle.manifest import FLOAT_TYPES, Architecture
from seqdraft.engines.fused.weights import StoredWeights, shortlist_tables


@dataclass(frozen=True, eq=False)
class Network:
    architecture: Architecture
    weights: StoredWeights
    dtype: np.dtype  # of the activations between kernels, and of the caches
    longest: int  # the most tokens in one output's cache
    drafter: drafters.DrafterConfig | None = None


def read_network(bundle: Bundle, folder: Path) -> Network | None:
    """`folder` is the bundle's or a drafter's. -> None for a drafter of a design that has no plan"""
    manifest = bundle.manifest
    model, shared = manifest.architecture, (FLOAT_TYPES[manifest.precision], aligned(manifest.capacity.cache))
    if folder == bundle.path:
        return Network(model, StoredWeights(folder / WEIGHTS), *shared)
    if not drafters.design_of(folder, drafters.read_config(folder, drafters.Header)).network:
        return None
    config = drafters.read_config(folder, drafters.DrafterConfig)
    weights = StoredWeights(folder / drafters.CONVERTED, shortlist_tables(config, model.decoder.vocab_size))
    return Network(config.architecture(model), weights, *shared, config)
