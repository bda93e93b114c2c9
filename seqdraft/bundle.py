"""The bundle's format: all that export and runtime share. docs/bundle.md describes it."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import ml_dtypes
import msgspec
import numpy as np

from seqdraft.errors import SeqdraftError

FORMAT_VERSION = 1  # of the lasting part: the manifest, the weights and the tokenizers
GRAPH_VERSION = 2  # of the graphs, which are written again from the lasting part when it differs

MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
TOKENIZER = "tokenizer.json"
TARGET_TOKENIZER = "target_tokenizer.json"  # only where the target has a tokenizer of its own
SOURCE_PIECES, TARGET_PIECES = "source.spm", "target.spm"  # SentencePiece models, for the schemes that use them
DRAFTERS = "drafters"
DrafterKind = Literal["ar", "nar", "blockwise"]
DRAFTER_KINDS: tuple[DrafterKind, ...] = get_args(DrafterKind)  # best first
TOKENIZERS = (TOKENIZER, TARGET_TOKENIZER, SOURCE_PIECES, TARGET_PIECES)
ENGINES = "engines"
# The graphs that an fp32 bundle holds for the CPU alone, and their quantised weights.
ENCODER, BODY, SHORTLIST, HEAD, TWIN = "encoder.cpu", "verify.cpu", "shortlist.cpu", "head.cpu", "twin.cpu"
CPU_GRAPHS = ENCODER, BODY, SHORTLIST, HEAD, TWIN
CPU_WEIGHTS = "cpu.safetensors"

TOP = 32  # candidates that the `scores` graph returns for each position
RANKED = 4  # ids that the shortlist puts in order, so that a ban on the best few needs no second look
UNDECIDED = -2  # the id that the shortlist gives where it cannot prove which is best
LANGUAGE = -1  # stands for the language's token in a `TextFormat` template

Precision = Literal["fp32", "fp16", "bf16", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
FLOAT_TYPES: dict[str, np.dtype] = {  # of attention and its caches
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "int8": np.dtype(np.float32),
}

Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 22)]


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A piece of JSON whose types and ranges are checked as it is read."""


class Stack(Record, frozen=True):
    """The encoder's or the decoder's sizes."""

    layers: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    heads: Size
    head_dim: Size
    vocab_size: Size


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
    max_positions: Size | None  # rows of the position table; None for a relative position bias
    scale_attention: bool
    embedding_scale: float = 1.0
    output_scale: float = 1.0
    wide_activations: bool = False  # the feed-forward output can leave fp16's range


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
    languages: dict[str, int] = {}  # code -> token, for multilingual models
    source_language: str | None = None
    # Who takes the token of `tgt_lang`: a generation setting, or the start of the source.
    target_language_setting: Literal["forced_bos_token_id", "decoder_start_token_id", "source"] = "forced_bos_token_id"
    # Any scheme but the first takes only the vocabulary from tokenizer.json, and splits text in its own way.
    scheme: Literal["tokenizers", "marian", "m2m100", "bytes"] = "tokenizers"


class Origin(Record, frozen=True):
    """The checkpoint that the bundle came from. Only `verify` and `bench` go back to it."""

    model: str
    revision: str | None = None


class FileRecord(Record, frozen=True):
    size: int
    sha256: str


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
    architecture_sha256: str  # the graphs were written for it, so it cannot be edited


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Bundle":
        """Read a bundle's manifest and check its files. The weights are checked by size alone."""
        path = Path(path).expanduser().absolute()
        if not (path / MANIFEST).is_file():
            raise SeqdraftError(f"{path} is not a bundle: it has no {MANIFEST}. Make one with `seqdraft export`.")
        try:
            fields = json.loads((path / MANIFEST).read_bytes())
            version = fields.get("format_version") if isinstance(fields, dict) else None
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise SeqdraftError(
                    f"{path} has bundle format {version}, newer than the {FORMAT_VERSION} that this "
                    "seqdraft reads. Upgrade seqdraft, or export the checkpoint again."
                )
            bundle = cls(path, msgspec.convert(fields, Manifest))
        except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise damaged(path, f"{MANIFEST} cannot be read ({error})") from error
        if bundle.manifest.architecture_sha256 != checksum(fields["architecture"]):
            raise damaged(path, f"the architecture in {MANIFEST} does not match its checksum")
        bundle.check_files(weights=False)
        return bundle

    def check_files(self, *, weights: bool) -> None:
        for name in sorted({WEIGHTS, TOKENIZER, *self.manifest.files}):
            file, record = self.path / name, self.manifest.files.get(name)
            if record is None or not file.is_file():
                raise damaged(self.path, f"{name} is missing")
            if (size := file.stat().st_size) != record.size:
                raise damaged(self.path, f"{name} has {size:,} bytes instead of {record.size:,}")
            if (weights or not name.endswith(".safetensors")) and describe_file(file) != record:
                raise damaged(self.path, f"{name} does not match its checksum")

    def graph(self, name: str) -> Path:
        return self.path / f"{name}.onnx"

    def graphs(self) -> list[Path]:
        """Every ONNX graph that all engines can run, the trained drafters' included."""
        found = [
            graph for folder in (self.path, *drafter_folders(self.path)) for graph in sorted(folder.glob("*.onnx"))
        ]
        return [graph for graph in found if not graph.name.endswith(".cpu.onnx")]


def is_bundle(path: Path) -> bool:
    """Whether a folder claims to be a bundle. Other programs write files called manifest.json too."""
    try:
        return json.loads((path / MANIFEST).read_bytes())["format"] == "seqdraft"
    except (OSError, ValueError, RecursionError, KeyError, TypeError):
        return (path / WEIGHTS).is_file() and (path / "verify.onnx").is_file()


def drafter_folders(path: Path) -> list[Path]:
    """The trained drafters in the bundle at `path`. Any other folder there, such as a backup, is the user's."""
    return [folder for kind in sorted(DRAFTER_KINDS) if (folder := path / DRAFTERS / kind).is_dir()]


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, str], int]:
    """A safetensors file's entries, the other names of tensors that are stored once, and where the data starts."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(min(length, 1 << 27)))
    return entries, entries.pop("__metadata__", {}), 8 + length


def checksum(record: object) -> str:
    """Of a piece of JSON, however it is laid out."""
    return hashlib.sha256(msgspec.json.encode(msgspec.to_builtins(record), order="sorted")).hexdigest()


def describe_file(path: Path) -> FileRecord:
    with path.open("rb") as file:
        return FileRecord(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def damaged(path: Path, problem: str) -> SeqdraftError:
    return SeqdraftError(f"The bundle {path} is damaged: {problem}. Copy it again, or export it again.")


def attention_names(kind: str, layers: int) -> list[str]:
    """Graph names of a cache's tensors: `self.0.key`, `self.0.value`, `self.1.key`, ..."""
    return [f"{kind}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def updated(name: str) -> str:
    """The graph output that must be bound to the same buffer as the cache input `name`."""
    return f"{name}.updated"
