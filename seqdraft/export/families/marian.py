"""Marian, the architecture of OPUS-MT."""

from seqdraft.bundle.manifest import Size
from seqdraft.export.families import bart
from seqdraft.export.families.description import ModelDescription, read_config
from seqdraft.export.readers.folder import Checkpoint

LAYOUT = bart.BartVariant(bart.sinusoidal, norm_first=False, embedding_norm=False)


class MarianConfig(bart.BartConfig):
    decoder_vocab_size: Size | None = None
    share_encoder_decoder_embeddings: bool = True

    @property
    def target_vocabulary(self) -> int | None:
        return None if self.share_encoder_decoder_embeddings else self.decoder_vocab_size or self.vocab_size


def read(checkpoint: Checkpoint) -> ModelDescription:
    return bart.describe(checkpoint, read_config(checkpoint, MarianConfig), LAYOUT)
