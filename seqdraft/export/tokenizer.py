"""A checkpoint's tokenizer, as transformers would set it up, in the `tokenizers` format."""

from tokenizers import AddedToken, Tokenizer

from seqdraft.bundle import TOKENIZER, TextFormat
from seqdraft.errors import SeqdraftError
from seqdraft.export.checkpoint import Checkpoint

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    path = checkpoint.require("tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises the bare class
        raise SeqdraftError(f"{path} cannot be read: {error}. Save or download it again.") from error
    # A Trainer saves whatever padding and truncation its last batch used.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    added = checkpoint.json("tokenizer_config.json").get("added_tokens_decoder") or {}
    for _, token in sorted(added.items(), key=lambda entry: int(entry[0])):
        tokenizer.add_tokens([AddedToken(token["content"], **{f: token[f] for f in _FLAGS if f in token})])
    return tokenizer


def describe_text(checkpoint: Checkpoint, tokenizer: Tokenizer) -> tuple[dict[str, str], TextFormat]:
    """The bundle's tokenizer file, and the special tokens that its template puts around a source."""
    probe = tokenizer.encode("a")
    own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    clean_up = checkpoint.json("tokenizer_config.json").get("clean_up_tokenization_spaces", False)
    text = TextFormat(
        before=tuple(probe.ids[: own[0]]),
        after=tuple(probe.ids[own[-1] + 1 :]),
        # transformers ignores the setting for BPE, where it would remove spaces that the model wrote.
        clean_up_spaces=bool(clean_up) and type(tokenizer.model).__name__ != "BPE",
    )
    return {TOKENIZER: tokenizer.to_str()}, text
