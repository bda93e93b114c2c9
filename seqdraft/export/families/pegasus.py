"""Pegasus."""

from seqdraft.export.families import bart
from seqdraft.export.families.description import Model, read_config
from seqdraft.export.readers.folder import Checkpoint

LAYOUT = bart.Layout(bart.sinusoidal, norm_first=True, embedding_norm=False)


def read(checkpoint: Checkpoint) -> Model:
    return bart.describe(checkpoint, read_config(checkpoint, bart.BartConfig), LAYOUT)
