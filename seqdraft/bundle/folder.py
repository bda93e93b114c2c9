"""A bundle's folder: its files, and opening and checking them."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from seqdraft.bundle.manifest import FORMAT_VERSION, FileRecord, GraphRecord, Manifest
from seqdraft.errors import SeqdraftError

MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
TOKENIZER = "tokenizer.json"
TARGET_TOKENIZER = "target_tokenizer.json"  # only where the target has a tokenizer of its own
SOURCE_PIECES, TARGET_PIECES = "source.spm", "target.spm"  # SentencePiece models, for the schemes that use them
TOKENIZER_ARCHIVE = "tokenizer.zip"  # the checkpoint's own files, where only transformers can run them
DRAFTERS = "drafters"
DrafterKind = Literal["ar", "nar", "blockwise"]
DRAFTER_KINDS: tuple[DrafterKind, ...] = get_args(DrafterKind)  # best first
TOKENIZERS = (TOKENIZER, TARGET_TOKENIZER, SOURCE_PIECES, TARGET_PIECES, TOKENIZER_ARCHIVE)
ENGINES = "engines"


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Bundle":
        """Read a bundle's manifest and check its files. The weights are checked by size alone."""
        path = Path(path).expanduser().absolute()
        bundle = cls(path, read_manifest(path))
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


def read_manifest(path: Path) -> Manifest:
    if not (path / MANIFEST).is_file():
        raise SeqdraftError(
            f"{path} is not a bundle: it has no {MANIFEST}. Make one with `seqdraft export`, "
            "which also copies one from the Hub."
        )
    try:
        fields = json.loads((path / MANIFEST).read_bytes())
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise SeqdraftError(
                f"{path} has bundle format {version}, newer than the {FORMAT_VERSION} that this "
                "seqdraft reads. Upgrade seqdraft, or export the checkpoint again."
            )
        manifest = msgspec.convert(fields, Manifest)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise damaged(path, f"{MANIFEST} cannot be read ({error})") from error
    if manifest.architecture_sha256 != checksum(fields["architecture"]):
        raise damaged(path, f"the architecture in {MANIFEST} does not match its checksum")
    if manifest.graphs_sha256 != graphs_checksum(manifest.graphs):
        raise damaged(path, f"the list of graphs in {MANIFEST} does not match its checksum")
    return manifest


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


def graphs_checksum(graphs: dict[str, GraphRecord]) -> str:
    return checksum(graphs) if graphs else ""


def describe_file(path: Path) -> FileRecord:
    with path.open("rb") as file:
        return FileRecord(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def damaged(path: Path, problem: str) -> SeqdraftError:
    return SeqdraftError(f"The bundle {path} is damaged: {problem}. Copy it again, or export it again.")
