"""The kernel calls that a plan is made of. A call says what to compute, and each device decides how."""

from dataclasses import dataclass, fields
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from seqdraft.engines.base import Tensor


class Weight(NamedTuple):
    name: str
    dtype: np.dtype


class Buffer(NamedTuple):
    """Working memory that belongs to the plan, and that holds nothing from one run to the next."""

    name: str
    size: int
    dtype: np.dtype


Operand = Tensor | Weight | Buffer


@dataclass(frozen=True, kw_only=True)
class Call:
    WRITES: ClassVar[tuple[str, ...]]
    READ_EARLY: ClassVar[tuple[str, ...]] = ()  # a device may read these while earlier calls still run

    def written(self) -> list[Operand]:
        parts = [part for field in fields(self) if isinstance(part := getattr(self, field.name), Call)]
        return self._operands(self.WRITES) + [operand for part in parts for operand in part.written()]

    def read_early(self) -> list[Operand]:
        return self._operands(self.READ_EARLY)

    def _operands(self, names: tuple[str, ...]) -> list[Operand]:
        return [operand for name in names if (operand := getattr(self, name)) is not None]


class AttentionMask(NamedTuple):
    values: Tensor | Buffer  # [batch, length, keys]: 0 for a masked key, or 1 + `ahead` + how far back the key lies
    keys: int


class Ancestry(NamedTuple):
    """The token tree from which the kernels derive a block's attention mask and positions."""

    starts: Tensor  # [batch]: the place in the KV cache of each row's first token
    parents: Tensor  # [batch, keys]: for each place, the place of the token before it
    mask: AttentionMask  # written by the GPU's embedding kernel, which later kernels must therefore not overlap


@dataclass(frozen=True, kw_only=True)
class Embed(Call):
    WRITES = ("result",)

    tokens: Tensor  # [batch, length]
    positions: Tensor | None  # [batch, length]. With neither this nor `ancestry`, each row counts from 0
    ancestry: Ancestry | None
    table: Weight
    position_table: Weight | None
    last_position: int
    scale: float
    width: int
    result: Buffer


@dataclass(frozen=True, kw_only=True)
class EmbedPositions(Call):
    """The position embeddings of a drafter's view of the source. The drafter also keeps the source's tokens."""

    WRITES = ("result", "tokens_copy")

    tokens: Tensor  # [batch, length]
    tokens_copy: Tensor
    position_table: Weight
    last_position: int
    width: int
    result: Buffer


@dataclass(frozen=True, kw_only=True)
class Convolve(Call):
    """GELU of a linear layer over three frames, plus any positions: one layer of Whisper's convolutional stem."""

    WRITES = ("result",)

    input: Operand  # [batch, frames, channels]
    weight: Weight  # [outputs, 3 * channels]
    bias: Weight | None
    position_table: Weight | None
    frames: int
    channels: int
    outputs: int
    stride: int
    result: Buffer


@dataclass(frozen=True, kw_only=True)
class Norm(Call):
    """LayerNorm or RMSNorm of the fp32 hidden states. With no `weight` the values pass unchanged."""

    WRITES = ("fp32_output",)

    input: Operand
    count: int
    width: int
    weight: Weight | None = None
    bias: Weight | None = None
    subtract_mean: bool = False
    epsilon: float = 0.0
    fp32_output: Operand | None = None  # also receives the result in fp32, before `scale`
    scale: float = 1.0
    row_indices: Tensor | None = None  # [batch] or [batch, predictions]: the rows to read, in place of all in order
    pitch: int = 0  # a batch row's indices count from its index times this


@dataclass(frozen=True, kw_only=True)
class Linear(Call):
    """A GEMM with a fused epilogue. With `y = input @ weight.T + bias`, the epilogues are:

    add: `result = residual + y`, in fp32, with the product times `scale`. A row's tokens before `starts` get no y.
    activate: `result = activation(y + residual) * scale`.
    gate: `activate` on the first half of the outputs, times the second half, as in a gated linear unit.
    split: queries go to `result`, and keys and values into their caches at `starts`.
    """

    WRITES = ("result", "keys", "values")

    input: Buffer | Norm
    weight: Weight  # [outputs, inputs], with twice the rows for a gate
    bias: Weight | None
    count: int
    length: int  # tokens in a row of the batch
    inputs: int
    outputs: int
    epilogue: Literal["split", "add", "activate", "gate"]
    result: Operand | None = None
    residual: Buffer | None = None  # [count, outputs], or narrower and then repeated
    scale: float = 1.0
    activation: str = "relu"
    after_relu: bool = False  # no input is negative
    keys: Operand | None = None  # [batch, capacity, key_width], or on a CPU [batch, heads, capacity, head_dim]
    values: Operand | None = None
    starts: Tensor | None = None  # [batch]
    capacity: int = 0
    key_width: int = 0
    head_dim: int = 0


@dataclass(frozen=True, kw_only=True)
class Attention(Call):
    WRITES = ("result",)

    queries: Buffer  # [batch, length, heads * head_dim]
    keys: Operand  # as `Linear` leaves them
    values: Operand
    result: Buffer
    batch: int
    length: int
    capacity: int
    heads: int
    head_dim: int
    scale: float
    bias: Weight | None = None  # [heads, 2 * reach + 1]
    reach: int = 0


@dataclass(frozen=True, kw_only=True)
class EncoderAttention(Attention):
    READ_EARLY = ("counts",)

    counts: Tensor | None  # [batch]: how many keys each row has, if not all


@dataclass(frozen=True, kw_only=True)
class CrossAttention(Attention):
    READ_EARLY = ("counts", "keys", "values")

    counts: Tensor
    key_scales: Tensor | None = None  # [batch, heads, 1, head_dim], if the keys and values are int8
    value_scales: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Attention):
    READ_EARLY = ("attention_mask",)

    attention_mask: Tensor | Buffer  # as in AttentionMask
    places: int  # the last dimension of `attention_mask`
    ahead: int
    longest: int  # no token sees more keys than this


@dataclass(frozen=True, kw_only=True)
class Argmax(Call):
    WRITES = ("ids", "not_finite")

    logits: Tensor
    ids: Tensor
    not_finite: Tensor


@dataclass(frozen=True, kw_only=True)
class Rescore(Call):
    """The top k of a quantised head's `logits`, rescored with the full-precision `weight` and sorted."""

    logits: Tensor | Buffer
    hidden: Tensor
    scale: float  # of `hidden`
    weight: Weight
    bias: Weight | None
    vocabulary: int
    ranked: Tensor  # [batch, length, count]
    scores: Tensor


@dataclass(frozen=True, kw_only=True)
class Rank(Rescore):
    WRITES = ("logits", "ranked", "scores", "logprobs")

    logprobs: Tensor


@dataclass(frozen=True, kw_only=True)
class Prove(Rescore):
    """Rescores the ids with the best upper bounds. `proved` marks the ranks that no other id could take."""

    WRITES = ("logits", "ranked", "scores", "proved")

    smoothing: Weight
    bound: Weight  # [3, vocabulary]
    proved: Tensor


@dataclass(frozen=True, kw_only=True)
class LogitsCall(Call):
    """The logits and the logits processors' inputs. Every field has the name of its graph's tensor."""

    logits: Tensor
    edit_ids: Tensor
    edit_biases: Tensor
    edit_penalties: Tensor
    timestamps: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class ProcessedArgmax(LogitsCall):
    """The best id after the logits processors: the role `processed_argmax`, or with the further outputs, `choice`."""

    WRITES = ("processed_ids", "processed_logprobs", "margins", "next_timestamps")

    processed_ids: Tensor
    processed_logprobs: Tensor | None = None
    margins: Tensor | None = None
    next_timestamps: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class ProcessedTopK(LogitsCall):
    WRITES = ("top_ids", "top_scores", "top_logprobs", "target_logprobs", "mass", "tied")

    targets: Tensor
    top_k_index: Tensor
    beams: Tensor
    top_ids: Tensor
    top_scores: Tensor
    top_logprobs: Tensor
    target_logprobs: Tensor
    mass: Tensor
    tied: Tensor


@dataclass(frozen=True, kw_only=True)
class Splice(Call):
    WRITES = ("tokens",)

    given: Tensor
    deferred: Tensor
    drafted: Tensor
    tokens: Tensor


@dataclass(frozen=True, kw_only=True)
class Alternatives(Call):
    """A trained drafter's likeliest tokens, from its shortlist vocabulary and from its pointer over the source."""

    WRITES = ("ids", "confidence")

    logits: Buffer  # [batch, predictions, listed + 1]
    queries: Buffer  # [batch, predictions, width]
    keys: Tensor | None  # [batch, 1, source, width], if the drafter has a pointer over the source
    source: Tensor | None
    counts: Tensor | None
    shortlist: Weight
    slots: Weight
    listed: int
    ids: Tensor  # [batch, predictions, alternatives]
    confidence: Tensor
