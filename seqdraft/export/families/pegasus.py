"""Pegasus."""

from seqdraft.export.families import bart
from seqdraft.export.families.description import ModelDescription, read_config
from seqdraft.export.readers.folder import Checkpoint

LAYOUT = bart.BartVariant(bart.sinusoidal, norm_first=True, embedding_norm=False)


def read(checkpoint: Checkpoint) -> ModelDescription:
    return bart.describe(checkpoint, read_config(checkpoint, bart.BartConfig), LAYOUT)
