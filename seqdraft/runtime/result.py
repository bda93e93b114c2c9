"""What generating returns."""

from dataclasses import dataclass, field
from functools import cached_property

from seqdraft.runtime.text.edits import Edit, edits


@dataclass(frozen=True)
class Step:
    """One verifier call, as token ids: the accepted draft tokens, the rejected ones, and the verifier's own token."""

    accepted: tuple[int, ...]
    rejected: tuple[int, ...]
    token: int


@dataclass(frozen=True, kw_only=True)
class Result:
    """The output for one input. It owns its data: later calls never change it."""

    text: str
    token_ids: list[int]  # without the start token, with the end token
    steps: int  # verifier calls that this input took part in
    finish_reason: str  # "stop" at an end token or a stop string, "length" at a limit
    truncated: bool = False  # the source was cut to `truncate` tokens
    lossy: bool = False  # a relaxed acceptance rule was on, so this may not be the model's own output
    logprobs: list[float] | None = None  # the model's log-probability of each token, with logprobs=True
    score: float | None = None  # the beam score, after the length penalty
    hypotheses: "tuple[Result, ...]" = ()  # all returned sequences, this one first, with num_return_sequences above 1
    trace: tuple[Step, ...] = ()  # with trace=True
    source: str | None = field(default=None, repr=False, compare=False)  # the input's text, without the prefix
    unknown_source: int = 0  # tokens that stand for characters which the tokenizer lacks
    unknown_output: int = 0
    restored_source: int = 0  # the tokens of `unknown_source` whose characters are back in `text`
    restored_output: int = 0  # the tokens of `unknown_output` that were replaced by the source's characters

    @property
    def lost_source(self) -> int:
        """Unknown tokens of the source whose characters `text` lacks."""
        return self.unknown_source - self.restored_source

    @property
    def lost_output(self) -> int:
        """Unknown tokens of the output that match nothing in the source, and so left a gap in `text`."""
        return self.unknown_output - self.restored_output

    @cached_property
    def edits(self) -> tuple[Edit, ...] | None:
        """What changed between `source` and `text`. None for a result that was saved without its source."""
        return None if self.source is None else edits(self.source, self.text)
