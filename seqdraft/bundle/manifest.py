"""A bundle's description of itself, as manifest.json holds it."""

from typing import Annotated, Any, ClassVar, Literal, get_args

import msgspec
import numpy as np

FORMAT_VERSION = 3  # the version of the lasting part: the manifest, the weights and the tokenizers


LANGUAGE = -1  # stands for the language's token in a `TextFormat` template

Target = Literal["portable", "cpu", "cuda"]  # the form of a graph. Every engine runs the portable one
Task = Literal["text", "speech"]  # what a model reads
Precision = Literal["fp32", "fp16", "bf16", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)

Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 22)]


def numpy_type(name: str) -> np.dtype:
    """ml_dtypes teaches NumPy bfloat16. It takes longer to import than all the rest, so only bf16 pays for it."""
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def float_type(precision: Precision) -> np.dtype:
    """The float type of attention and its caches."""
    return numpy_type({"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "float32"}[precision])


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A piece of JSON whose types and ranges are checked as it is read."""


class Stack(Record, frozen=True):
    """The encoder's or the decoder's sizes."""

    layers: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    heads: Size
    head_dim: Size
    vocab_size: Size
    kv_heads: Size | None = None  # set for grouped-query attention
    windows: tuple[int, ...] = ()  # by layer: the sliding window, within which a query sees keys. 0 is no window.


class Tokens:
    """The source of a model whose encoder reads token ids. `Audio` is the other kind, and has the same attributes."""

    task: ClassVar[Task] = "text"
    timestamps: ClassVar[bool] = False  # the output has timestamp tokens, which Whisper's rules constrain
    fixed_length: ClassVar[None] = None  # the length of the encoder's output, if that is the same for every source


class Audio(Record, frozen=True):
    """The source of a model whose encoder reads a window of log-mel features."""

    task: ClassVar[Task] = "speech"
    timestamps: ClassVar[bool] = True

    mels: Size
    positions: Size  # in the encoder's output
    encoder_sha256: str  # of the encoder's weights, so that a draft model with the same encoder need not run it again
    # The layer and head of each cross-attention head that gives word times.
    alignment_heads: tuple[tuple[int, int], ...] = ()

    @property
    def fixed_length(self) -> int:
        return self.positions

    @property
    def frames(self) -> int:
        return 2 * self.positions


class Architecture(Record, frozen=True):
    """What the graph builder needs beside the weights. Biases and outer norms exist if their weights do."""

    family: str
    width: Size
    encoder: Stack
    decoder: Stack
    norm: Literal["rms", "layer"]
    norm_first: bool
    epsilon: float
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"]
    gated: bool
    max_positions: Size | None  # rows of the position table; None for a relative bias or rotary positions
    scale_attention: bool
    embedding_scale: float = 1.0
    output_scale: float = 1.0
    wide_activations: bool = False  # the feed-forward output can leave fp16's range
    encoder_width: Size | None = None  # where it is not the decoder's `width`
    encoder_embedding_scale: float | None = None  # where it is not the decoder's `embedding_scale`
    rope_theta: float | None = None  # the base of rotate-half rotary positions in self-attention
    attention_scale: float | None = None  # multiplies attention scores, in place of `scale_attention`'s rule
    attention_cap: float | None = None  # scores become cap * tanh(scores / cap), before the mask
    logit_cap: float | None = None  # the same, for the head's scores
    audio: Audio | None = None

    @property
    def source(self) -> Tokens | Audio:
        """What the encoder reads. Released manifests store this as `audio`, which is null for tokens."""
        return self.audio or Tokens()

    @property
    def task(self) -> Task:
        return self.source.task


class Capacity(Record, frozen=True):
    """The most tokens in a source, in an output and in one draft."""

    source: Size
    output: Size
    block: Size

    @property
    def cache(self) -> int:
        """Positions in a full self-attention cache: a whole block fits after the last token."""
        return self.output + self.block


class TextFormat(Record, frozen=True):
    """The ids that surround a tokenised source, and how decoded text is tidied."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    clean_up_spaces: bool = False
    unknown: int | None = None  # replaces a tokenizer's ids that lie past the model's vocabulary
    unknown_token: str = "<unk>"  # for a tokenizer whose own model names none
    languages: dict[str, int] = {}  # code -> token, for multilingual models
    source_language: str | None = None
    # Where the token of `tgt_lang` goes: into a generation setting, or at the start of the source.
    target_language_setting: Literal["forced_bos_token_id", "decoder_start_token_id", "source"] = "forced_bos_token_id"
    # Any scheme but the first takes only the vocabulary from tokenizer.json, and splits text in its own way.
    scheme: Literal["tokenizers", "marian", "m2m100", "bytes", "transformers"] = "tokenizers"


class Origin(Record, frozen=True):
    """The checkpoint that the bundle came from. Only `verify` and `bench` go back to it."""

    model: str
    revision: str | None = None
    licence: str | None = None  # as the checkpoint's model card names it


class FileRecord(Record, frozen=True):
    size: int
    sha256: str


class GraphRecord(Record, frozen=True, omit_defaults=True):
    """What an ONNX file is for."""

    role: str
    target: Target
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    types: tuple[str, ...] = ()  # of the inputs and then the outputs, as in "int64[batch,block]". From format 3


class Manifest(Record, frozen=True):
    format: Literal["seqdraft"]
    format_version: int
    graph_version: int
    origin: Origin
    fingerprint: str  # of the checkpoint's weights: the same at every precision
    precision: Precision
    architecture: Architecture
    capacity: Capacity
    text: TextFormat
    generation: dict[str, Any]  # the checkpoint's settings, under transformers' names
    files: dict[Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]{0,99}\Z")], FileRecord]
    architecture_sha256: str  # the graphs were written for this architecture, so it must not be edited
    graphs: dict[str, GraphRecord] = {}  # by file
    graphs_sha256: str = ""  # format 1 has neither
    prefix: str = ""  # goes before each text, unless a call gives its own
