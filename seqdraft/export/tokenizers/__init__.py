"""A checkpoint's tokenizer as transformers sets it up, in the form that a bundle holds."""

from seqdraft.bundle.through_transformers import load_tokenizer, quiet_transformers
from seqdraft.export.readers.folder import Checkpoint
from seqdraft.export.tokenizers.files import archived, gather
from seqdraft.export.tokenizers.schemes import StoredTokenizer, store


def read_text(checkpoint: Checkpoint) -> StoredTokenizer:
    holder = checkpoint.tokenizer_holder()
    files = gather(holder, checkpoint.config)
    with quiet_transformers():
        return store(load_tokenizer(archived(files), holder.name), files)
