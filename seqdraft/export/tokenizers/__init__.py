"""A checkpoint's tokenizer as transformers would set it up, in the form that a bundle holds."""

from collections.abc import Callable

import msgspec

from seqdraft.errors import SeqdraftError
from seqdraft.export.readers.folder import Checkpoint
from seqdraft.export.tokenizers import pieces, subwords
from seqdraft.export.tokenizers.settings import Settings, Text

TOKENIZER_FILES = {
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("spiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
    *("vocab.json", "target_vocab.json", "merges.txt"),
}

# transformers' class, without "Tokenizer" or "TokenizerFast"
READERS: dict[str, Callable[[Settings], Text]] = {
    "Bart": subwords.bart,
    "ByT5": pieces.byt5,
    "M2M100": pieces.m2m100,
    "MBart": subwords.mbart,
    "MBart50": subwords.mbart50,
    "MT5": subwords.t5,
    "Marian": pieces.marian,
    "Nllb": subwords.nllb,
    "Pegasus": subwords.pegasus,
    "Roberta": subwords.bart,
    "T5": subwords.t5,
}


def read_text(checkpoint: Checkpoint, usual: str) -> Text:
    """The bundle's tokenizer files and their format. `usual` is the class for a checkpoint that names none."""
    settings = Settings(checkpoint)
    named = str(settings.get("tokenizer_class") or checkpoint.config.get("tokenizer_class") or usual)
    reader = READERS.get(named.removesuffix("Fast").removesuffix("Tokenizer"))
    if reader is None:
        checkpoint.require("tokenizer.json", f"That is the only form of a {named} that seqdraft reads.")
    try:
        return (reader or subwords.as_saved)(settings)
    except (TypeError, ValueError, KeyError, AttributeError, OverflowError, msgspec.MsgspecError) as error:
        raise SeqdraftError(
            f"The tokenizer files of {checkpoint.name} do not describe a {named} ({type(error).__name__}: "
            f"{str(error)[:200]}). Save the tokenizer again."
        ) from error
