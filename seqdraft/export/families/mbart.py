"""mBART and mBART-50, which differ only in their tokenizers."""

from seqdraft.export.families import bart
from seqdraft.export.families.description import ModelDescription, read_config
from seqdraft.export.readers.folder import Checkpoint

LAYOUT = bart.BartVariant(bart.learned, norm_first=True, embedding_norm=True)


def read(checkpoint: Checkpoint) -> ModelDescription:
    return bart.describe(checkpoint, read_config(checkpoint, bart.BartConfig), LAYOUT)
