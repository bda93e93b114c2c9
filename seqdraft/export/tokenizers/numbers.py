"""A tokenizer for models whose tokens are not text, such as pixel values or audio codes."""

from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

from seqdraft.bundle.through_transformers import quiet_transformers
from seqdraft.errors import Option, OptionError

MOST = 1 << 22  # tokens in a bundle's vocabulary


def id_tokenizer(size: int) -> Any:
    """A transformers tokenizer whose text is the ids themselves, from 0 to `size - 1`, as in "12 0 255".

    It adds no special tokens. Save it beside a model that has no tokenizer, or pass it as `tokenizer`.
    """
    if isinstance(size, bool) or not hasattr(size, "__index__") or not 1 <= size <= MOST:
        raise OptionError(
            Option("size"), f" must be a whole number from 1 to {MOST:,}, not {size!r}. Give the model's vocab_size."
        )
    # With no token for unknown words, a word that is not an id is an error.
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(size)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    with quiet_transformers() as transformers:
        return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
