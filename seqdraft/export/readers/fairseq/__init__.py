"""fairseq checkpoints: a Transformer or BART as the verifier, and SpecDec's `block` model as its drafter."""

from seqdraft.export.readers.fairseq.verifier import FairseqCheckpoint, is_fairseq

__all__ = ["FairseqCheckpoint", "is_fairseq"]
