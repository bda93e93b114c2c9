"""The caller's own code in a search: `logits_processor` and `prefix_allowed_tokens_fn`."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from seqdraft.errors import Option, OptionError
from seqdraft.runtime.ids import Ids

# An observer is given an input's index, an output so far, and the model's logits [vocabulary] after that output.
Observer = Callable[[int, Ids, np.ndarray], None]

# As in transformers, a built-in processor that the caller passes replaces the one that its setting would make.
REPLACES = {
    "RepetitionPenaltyLogitsProcessor": "repetition_penalty",
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "EncoderNoRepeatNGramLogitsProcessor": "encoder_no_repeat_ngram_size",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "MinLengthLogitsProcessor": "min_length",
    "MinNewTokensLengthLogitsProcessor": "min_new_tokens",
    "ForcedBOSTokenLogitsProcessor": "forced_bos_token_id",
    "ForcedEOSTokenLogitsProcessor": "forced_eos_token_id",
    "ExponentialDecayLengthPenalty": "exponential_decay_length_penalty",
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
}


class Callbacks:
    """One call's callbacks. Their exceptions go to `fail`, since raising would fail every call in the step."""

    def __init__(
        self, options: Mapping[str, Any], fail: Callable[[Exception], None], observer: Observer | None = None
    ) -> None:
        given, self.allow = options.get("logits_processor"), options.get("prefix_allowed_tokens_fn")
        self.processors = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
        for name, functions in (("logits_processor", self.processors), ("prefix_allowed_tokens_fn", [self.allow])):
            for wrong in (each for each in functions if each is not None and not callable(each)):
                raise OptionError(Option(name), f" takes a function, not {type(wrong).__name__}.")
        self.observer, self._fail = observer, fail

    def __bool__(self) -> bool:
        return bool(self.processors) or self.allow is not None or self.observer is not None

    def replaced(self) -> dict[str, None]:
        """The settings to turn off, because one of the caller's processors replaces them."""
        names = (type(each).__name__ for each in self.processors if _wants_tensors(each))
        return {REPLACES[name]: None for name in names if name in REPLACES}

    def mask(self, index: int, read: Ids, size: int) -> np.ndarray:
        """-> [size]: 0 for the tokens that may follow the decoder's input `read`, and -inf for the rest"""
        mask = np.full(size, -np.inf, np.float32)
        try:
            assert self.allow is not None
            ids = _token_ids(self.allow(index, np.array(read, np.int64)))
            if ids is None or ids.min() < 0 or ids.max() >= size:
                raise OptionError(
                    Option("prefix_allowed_tokens_fn"),
                    f" must return a list of at least one token id, each a whole number from 0 to {size - 1}. "
                    f"For input {index} it did not.",
                )
        except Exception as error:
            self._fail(error)
            return np.zeros_like(mask)
        mask[ids] = 0
        return mask

    def process(self, read: Ids, scores: np.ndarray) -> np.ndarray:
        """`scores` [vocabulary] after each processor, which is given input_ids [1, read] and scores [1, vocabulary]."""
        ids, changed = np.array([read], np.int64), scores.astype(np.float32)[None]
        try:
            for processor in self.processors:
                wrap = sys.modules["torch"].from_numpy if _wants_tensors(processor) else np.asarray
                changed = np.asarray(processor(wrap(ids), wrap(changed)), np.float32)
                if changed.shape != (1, len(scores)) or np.isnan(changed).any():
                    raise OptionError(
                        Option("logits_processor"), f" must return scores of the shape (1, {len(scores)}), with no NaN."
                    )
        except Exception as error:
            self._fail(error)
            return scores
        return np.minimum(changed[0], np.finfo(np.float32).max).astype(scores.dtype)


def _token_ids(answer: Any) -> np.ndarray | None:
    """None unless the answer is a flat collection of integers, with at least one."""
    if not isinstance(answer, Iterable) or isinstance(answer, str | bytes):
        return None
    given = answer if hasattr(answer, "__array__") else list(answer)
    try:
        ids = np.asarray(given)
    except (TypeError, ValueError):
        return None
    return ids if ids.ndim == 1 and len(ids) and ids.dtype.kind in "iu" else None


def _wants_tensors(processor: object) -> bool:
    """Whether a processor is one of transformers'. A caller who has one has already imported transformers and torch."""
    module = sys.modules.get("transformers.generation.logits_process")
    return module is not None and isinstance(processor, module.LogitsProcessor | module.LogitsProcessorList)
