"""Reading a checkpoint's files from a folder or the Hugging Face Hub. No code in them is ever run."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from seqdraft.bundle.cache import digest
from seqdraft.bundle.manifest import Origin
from seqdraft.errors import Option, OptionError, SeqdraftError
from seqdraft.export.readers import hub
from seqdraft.export.readers.pickled import PickledTensor, read_pickle

Loader = Callable[[], np.ndarray]  # reads one weight as float32, so that a model never has to fit in memory

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Checkpoint:
    """A checkpoint whose files are fetched when they are first needed.

    With `latest` off, a Hub id that has been downloaded before means that commit, and no request is made.
    """

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None, *, latest: bool = True) -> None:
        self.name = os.fspath(model)
        path = Path(model).expanduser()
        if self.name and path.is_dir():
            if revision is not None:
                raise OptionError(Option("revision"), f" applies only to a Hub id, and {self.name} is a folder.")
            self.folder = path.resolve()
            self.origin = Origin(str(self.folder))
        elif self.name and path.exists():
            raise SeqdraftError(f"{self.name} is a file. Give the folder that holds the checkpoint.")
        elif isinstance(model, str) and hub.is_hub_id(model):
            self.folder = (None if latest else hub.cached_snapshot(model, revision)) or hub.snapshot(model, revision)
            self.origin = Origin(model, revision=self.folder.name)
        else:
            raise SeqdraftError(f"There is no folder {self.name!r}. Give a checkpoint, a bundle or a Hub id.")
        self._found: dict[str, Path | None] = {}

    def identity(self) -> str:
        """A value that changes whenever the checkpoint does."""
        if self.origin.revision:
            return digest(self.origin)
        files = [(file.name, file.stat()) for file in sorted(self.folder.iterdir()) if file.is_file()]
        return digest(self.origin, [(name, stat.st_size, stat.st_mtime_ns) for name, stat in files])

    def has(self, name: str) -> bool:
        """Whether a file is on this machine already."""
        return (self.folder / name).is_file()

    def find(self, name: str) -> Path | None:
        if self.has(name):
            return self.folder / name
        if self.origin.revision and name not in self._found:
            self._found[name] = hub.fetch(self.origin.model, name, self.origin.revision)
        return self._found.get(name)

    def first(self, names: tuple[str, ...], advice: str) -> Path:
        """The first of several alternative files, preferring one that is already downloaded."""
        for name in sorted(names, key=lambda name: not self.has(name)):
            if path := self.find(name):
                return path
        raise SeqdraftError(f"{self.name} has no {' or '.join(names)}. {advice}")

    def require(self, name: str, advice: str = "Save the model and its tokenizer in one folder.") -> Path:
        return self.first((name,), advice)

    def json(self, name: str) -> dict[str, Any]:
        """A JSON file's object, or an empty one if there is no such file."""
        if (path := self.find(name)) is None:
            return {}
        try:
            fields = json.loads(path.read_bytes())
            if not isinstance(fields, dict):
                raise ValueError("it is not a JSON object")
        except (OSError, ValueError, RecursionError) as error:
            raise unreadable(path, error) from error
        return fields

    def tokenizer_holder(self) -> "Checkpoint":
        return self

    def licence(self) -> str | None:
        """The licence that the model card names. No output depends on it, so an unreadable card is not an error."""
        import yaml
        from huggingface_hub import metadata_load

        with suppress(SeqdraftError, OSError, ValueError, yaml.YAMLError):
            fields = (metadata_load(card) if (card := self.find("README.md")) else None) or {}
            named = fields.get("license_name") or fields.get("license")
            return (", ".join(map(str, named)) if isinstance(named, list) else str(named)) if named else None
        return None

    @cached_property
    def config(self) -> dict[str, Any]:
        if not self.has("config.json") and (inner := sorted(self.folder.glob("*/config.json"))):
            self.require("config.json", f"Give one of the folders in it, such as {inner[-1].parent}.")
        self.require("config.json")
        return self.json("config.json")

    @cached_property
    def tensors(self) -> dict[str, Loader]:
        files = [self.first(WEIGHT_FILES, "Save the model there with save_pretrained.")]
        if (index := files[0]).suffix == ".json":
            shards = self.json(index.name).get("weight_map")
            if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
                raise unreadable(index, "it has no weight_map of names and files")
            advice = f"Its {index.name} lists that shard, so copy it there."
            files = [self.require(Path(shard).name, advice) for shard in sorted(set(shards.values()))]
        return {name: load for file in files for name, load in read_tensors(file).items()}


def read_tensors(file: Path) -> dict[str, Loader]:
    if file.suffix == ".safetensors":
        return {name: partial(_read, file, name) for name in _open(file).keys()}  # noqa: SIM118
    state = read_pickle(file)
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(tensor, PickledTensor) for name, tensor in state.items()
    ):
        raise SeqdraftError(f"{file} holds something other than named weights. Save the model with save_pretrained.")
    return {name: tensor.load for name, tensor in state.items()}


def is_lfs_pointer(file: Path) -> bool:
    small = os.access(file, os.R_OK) and file.stat().st_size < 1024
    return small and file.read_bytes().startswith(b"version https://git")


def unreadable(file: Path, reason: object) -> SeqdraftError:
    if is_lfs_pointer(file):
        return SeqdraftError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return SeqdraftError(f"{file} cannot be read: {str(reason)[:200]}. Save or download it again.")


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise unreadable(file, error) from error


def _read(file: Path, name: str) -> np.ndarray:
    import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, the bfloat16 type)

    with _open(file) as tensors:
        if (kind := tensors.get_slice(name).get_dtype()) not in ("F32", "F16", "BF16"):
            raise SeqdraftError(f"{name} in {file} is {kind}. Export needs fp32, fp16 or bf16 weights.")
        return tensors.get_tensor(name).astype(np.float32, copy=False)
