"""Pegasus."""

from seqdraft.export.checkpoint import Checkpoint
from seqdraft.export.families import bart
from seqdraft.export.model import Model, read_config

LAYOUT = bart.Layout("Pegasus", bart.sinusoidal, norm_first=True, embedding_norm=False)


def read(checkpoint: Checkpoint) -> Model:
    return bart.describe(checkpoint, read_config(checkpoint, bart.Config), LAYOUT)
