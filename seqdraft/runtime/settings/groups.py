"""The generation options, under transformers' names, with their types and ranges."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from seqdraft.bundle.graphs import TOP
from seqdraft.errors import Part

Notice = tuple[Part, ...]  # a warning, in the same parts as an error's message
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Factor = Annotated[float, Meta(ge=1e-30, le=1e30)]  # so that scaled scores stay finite
Share = Annotated[float, Meta(ge=0, le=1)]
Tokens = int | tuple[int, ...]
Word = Annotated[tuple[int, ...], Meta(min_length=1)]
Stop = Annotated[str, Meta(min_length=1, max_length=1024, pattern="^[^\ud800-\udfff]*$")]


class Group(msgspec.Struct, frozen=True):
    """Options that belong together. Each default is the value that does nothing."""


class Lengths(Group, frozen=True):
    max_new_tokens: Positive | None = None
    max_length: Annotated[int, Meta(ge=2)] | None = None  # counts the start token, as min_length does
    min_new_tokens: Count | None = None
    min_length: Count = 0


class Constraints(Group, frozen=True):
    decoder_start_token_id: int | None = None
    eos_token_id: Tokens = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Tokens = ()
    forced_decoder_ids: tuple[tuple[Positive, int | None], ...] = ()  # the positions count the start token
    repetition_penalty: Factor = 1.0
    encoder_repetition_penalty: Factor = 1.0
    exponential_decay_length_penalty: tuple[int, Factor] | None = None
    no_repeat_ngram_size: Count = 0
    encoder_no_repeat_ngram_size: Count = 0
    bad_words_ids: tuple[Word, ...] = ()
    sequence_bias: tuple[tuple[Word, float], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()


class Stopping(Group, frozen=True):
    stop_strings: Stop | tuple[Stop, ...] = ()
    max_time: Annotated[float, Meta(ge=0)] | None = None

    @property
    def strings(self) -> tuple[str, ...]:
        return (self.stop_strings,) if isinstance(self.stop_strings, str) else self.stop_strings


class Sampling(Group, frozen=True):
    do_sample: bool = False
    temperature: Factor = 1.0
    top_k: Count = 50
    top_p: Share = 1.0
    min_p: Share = 0.0
    typical_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    seed: int | None = None


class Beams(Group, frozen=True):
    num_beams: Positive = 1
    length_penalty: Annotated[float, Meta(ge=-50, le=50)] = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False


class Acceptance(Group, frozen=True):
    """Lossy rules that keep a drafted token although the verifier would have chosen another."""

    accept_top: Annotated[int, Meta(ge=1, le=TOP)] = 1
    accept_tolerance: Annotated[float, Meta(ge=0)] | None = None
    accept_distance: Count = 0
    accept_min_block: Positive = 1

    @property
    def lossy(self) -> bool:
        return self.accept_top > 1 or self.accept_distance > 0 or self.accept_min_block > 1


class Reporting(Group, frozen=True):
    num_return_sequences: Annotated[int, Meta(ge=1, le=1 << 16)] = 1
    logprobs: bool = False
    trace: bool = False


@dataclass(frozen=True)
class Settings:
    lengths: Lengths
    constraints: Constraints
    stopping: Stopping
    sampling: Sampling
    beams: Beams
    acceptance: Acceptance
    report: Reporting
    ignored: tuple[Notice, ...] = ()  # warnings about the call's settings that have no effect
    unapplied: tuple[Notice, ...] = ()  # the same for the checkpoint's settings


GROUPS = (Lengths, Constraints, Stopping, Sampling, Beams, Acceptance, Reporting)
