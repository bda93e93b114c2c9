"""M2M-100 and NLLB, which differ only in their tokenizers."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta

from seqdraft.export.families import bart
from seqdraft.export.families.description import ModelDescription, read_config
from seqdraft.export.families.renamer import Renamer
from seqdraft.export.readers.folder import Checkpoint, Loader


class M2M100Config(bart.BartConfig):
    d_model: Annotated[int, Meta(ge=4, le=1 << 22)]
    pad_token_id: int = 1


def positions(names: Renamer, module: str, config: bart.BartConfig) -> Loader:
    """fairseq's sinusoids, whose positions count from just after the padding token's id."""
    assert isinstance(config, M2M100Config)
    names.find(f"{module}.weights")  # old checkpoints store the table, and transformers ignores it
    half, first = config.d_model // 2, config.pad_token_id + 1

    def table() -> np.ndarray:
        # Each step rounds to float32, as torch's does: a late position magnifies any difference in the rate.
        exponents = np.arange(half, dtype=np.float32) * np.float32(-math.log(10000) / (half - 1))
        rates = np.exp(exponents.astype(np.float64)).astype(np.float32)
        angles = np.arange(first, first + config.max_position_embeddings, dtype=np.float32)[:, None] * rates
        waves = np.hstack([wave(angles.astype(np.float64)) for wave in (np.sin, np.cos)])
        return np.pad(waves, ((0, 0), (0, config.d_model % 2))).astype(np.float32)

    return table


def read(checkpoint: Checkpoint) -> ModelDescription:
    variant = bart.BartVariant(positions, norm_first=True, embedding_norm=False)
    return bart.describe(checkpoint, read_config(checkpoint, M2M100Config), variant)
