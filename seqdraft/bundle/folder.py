"""A bundle's folder: its files, and opening and checking them."""

import hashlib
import json
import os
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from seqdraft.bundle.background import in_background
from seqdraft.bundle.held import Damaged, HeldFolder
from seqdraft.bundle.manifest import FORMAT_VERSION, FileRecord, GraphRecord, Manifest
from seqdraft.bundle.tensors import TensorFile
from seqdraft.bundle.validation import check_model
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


class Bundle:
    """A bundle as it was when it was opened. Everything that runs a model reads from this object, never by path."""

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, read_manifest(path)
        self.folder = HeldFolder(path, self.manifest.files, damaged)
        for name in sorted({WEIGHTS, TOKENIZER} - self.manifest.files.keys()):
            raise damaged(path, f"{name} is missing")
        self.folder.check(self.manifest.files, weights=False)
        self.weights = TensorFile(self.folder, WEIGHTS)
        check_model(self.manifest, self.folder, self.weights)
        self.drafters = {folder.name: hold_drafter(folder) for folder in drafter_folders(path)}  # checked on first use
        self._checking: dict[int, Future[None]] = {}  # by process, since a forked child lacks its parent's thread
        self._checked = False
        # One entry for each user, starting with whoever opened the bundle. Appending to a list and popping need no
        # lock.
        self._users = [None]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Bundle":
        """Take a bundle's files, and check all but the checksums of its weights."""
        return cls(Path(path).expanduser().absolute())

    def __reduce__(self) -> tuple[type["Bundle"], tuple[Path]]:
        return Bundle, (self.path,)

    def start_checking_weights(self) -> None:
        """Hash the weights on another thread, so that the caller can load them meanwhile."""
        if not self._checked and os.getpid() not in self._checking:
            records = {name: record for name, record in self.manifest.files.items() if name.endswith(".safetensors")}
            future = self._checking[os.getpid()] = Future()
            in_background(partial(self.folder.check, records, weights=True), "seqdraft-checksum", future)

    def check_weights(self) -> None:
        """Until this has returned, nothing that was computed from the weights may be used or kept."""
        if not self._checked:
            self.start_checking_weights()
            self._checking[os.getpid()].result()
            self._checked = True

    def folder_at(self, path: Path) -> HeldFolder:
        """`path` is the bundle's folder or one of its drafters'."""
        return self.folder if path == self.path else self.drafters[path.name]

    @property
    def closed(self) -> bool:
        return not self._users

    def retain(self) -> None:
        """Count one more user, who must call `release`."""
        self._users.append(None)

    def release(self) -> None:
        """Count one user less.

        The last closes the files, which frees any that were deleted, as garbage collection does.
        """
        self._users.pop()
        if not self._users:
            for folder in (self.folder, *self.drafters.values()):
                folder.close()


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


def hold_drafter(path: Path) -> HeldFolder:
    names = [file.name for suffix in ("json", "onnx", "safetensors") for file in path.glob(f"*.{suffix}")]
    return HeldFolder(path, names, damaged_drafter)


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, str], int]:
    """A safetensors file's entries, the other names of tensors that are stored once, and where the data starts."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(min(length, 1 << 27)))
    return entries, entries.pop("__metadata__", {}), 8 + length


def checksum(record: object) -> str:
    """The checksum of a piece of JSON, which does not depend on its layout."""
    return hashlib.sha256(msgspec.json.encode(msgspec.to_builtins(record), order="sorted")).hexdigest()


def graphs_checksum(graphs: dict[str, GraphRecord]) -> str:
    return checksum(graphs) if graphs else ""


def describe_file(path: Path) -> FileRecord:
    with path.open("rb") as file:
        return FileRecord(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def damaged(path: Path, problem: str) -> Damaged:
    return Damaged(f"The bundle {path} is damaged: {problem}. Copy it again, or export it again.")


def damaged_drafter(folder: Path, problem: str) -> Damaged:
    return Damaged(f"The drafter {folder} is damaged: {problem}. Copy or train it again, or remove that folder.")
