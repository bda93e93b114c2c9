"""A checkpoint's tokenizer as transformers sets it up, in the form that a bundle holds."""

from seqdraft.bundle.through_transformers import load_tokenizer, quiet_transformers
from seqdraft.errors import SeqdraftError
from seqdraft.export.readers.folder import Checkpoint
from seqdraft.export.tokenizers.files import archived, gather
from seqdraft.export.tokenizers.schemes import StoredTokenizer, store


def read_text(checkpoint: Checkpoint) -> StoredTokenizer:
    holder = checkpoint.tokenizer_holder()
    files = gather(holder, checkpoint.config)
    try:
        with quiet_transformers():
            return store(load_tokenizer(archived(files)), files)
    except ImportError as error:
        needed = " ".join(str(error).split())[:300]
        raise SeqdraftError(f"The tokenizer of {holder.name} needs a package that is missing. {needed}") from error
    except Exception as error:  # transformers' errors share no other base class, and tokenizers raises the bare one
        raise SeqdraftError(
            f"transformers cannot make a tokenizer from the {', '.join(files)} of {holder.name} "
            f"({type(error).__name__}: {' '.join(str(error).split())[:200]}). Save the tokenizer again."
        ) from error
