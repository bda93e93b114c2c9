"""Reading a checkpoint's files from a folder or the Hugging Face Hub. No code in them is ever run."""

import json
import os
import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, the bfloat16 type)
import numpy as np
from safetensors import SafetensorError, safe_open

from seqdraft.bundle import Origin
from seqdraft.errors import SeqdraftError
from seqdraft.files import digest

Loader = Callable[[], np.ndarray]  # reads one weight as float32, so that a model never has to fit in memory


class Checkpoint:
    """A checkpoint whose files are fetched when they are first needed."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(model)
        path = Path(model).expanduser()
        if path.is_dir():
            if revision is not None:
                raise SeqdraftError(f"A revision applies only to a Hub id, and {self.name} is a folder.")
            self.folder = path.resolve()
            self.origin = Origin(str(self.folder))
        elif path.exists():
            raise SeqdraftError(f"{self.name} is a file. Give the folder that holds the checkpoint.")
        elif isinstance(model, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
            self.folder = _download(model, "config.json", revision).parent
            self.origin = Origin(model, revision=self.folder.name)  # the snapshot is named by its commit
        else:
            raise SeqdraftError(f"There is no folder {self.name}. Give a checkpoint, a bundle or a Hub id.")

    def identity(self) -> str:
        """Changes whenever the checkpoint does."""
        if self.origin.revision:
            return digest(self.origin)
        files = [(file.name, file.stat()) for file in sorted(self.folder.iterdir()) if file.is_file()]
        return digest(self.origin, [(name, stat.st_size, stat.st_mtime_ns) for name, stat in files])

    def find(self, name: str) -> Path | None:
        if (self.folder / name).is_file():
            return self.folder / name
        if self.origin.revision is None:
            return None
        try:
            return _download(self.origin.model, name, self.origin.revision)
        except FileNotFoundError:
            return None

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise SeqdraftError(f"{self.name} has no {name}. Save the model and its tokenizer in one folder.")
        return path

    def json(self, name: str) -> dict[str, Any]:
        """A JSON file's object, or an empty one if there is no such file."""
        if (path := self.find(name)) is None:
            return {}
        try:
            fields = json.loads(path.read_bytes())
            if not isinstance(fields, dict):
                raise ValueError("it is not a JSON object")
        except (OSError, ValueError, RecursionError) as error:
            raise SeqdraftError(f"{path} cannot be read: {error}. Save or download it again.") from error
        return fields

    @cached_property
    def config(self) -> dict[str, Any]:
        self.require("config.json")
        return self.json("config.json")

    @cached_property
    def tensors(self) -> dict[str, Loader]:
        if single := self.find("model.safetensors"):
            files = [single]
        elif shards := self.json("model.safetensors.index.json").get("weight_map"):
            files = [self.require(Path(shard).name) for shard in sorted(set(shards.values()))]
        else:
            files = [self.require("model.safetensors")]
        return {name: partial(_read, file, name) for file in files for name in _open(file).keys()}  # noqa: SIM118


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise SeqdraftError(f"{file} cannot be read: {error}. Save or download it again.") from error


def _read(file: Path, name: str) -> np.ndarray:
    with _open(file) as tensors:
        if (kind := tensors.get_slice(name).get_dtype()) not in ("F32", "F16", "BF16"):
            raise SeqdraftError(f"{name} in {file} is {kind}. Export needs fp32, fp16 or bf16 weights.")
        return tensors.get_tensor(name).astype(np.float32, copy=False)


class _MissingFile(SeqdraftError, FileNotFoundError):
    pass


def _download(repository: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        raise _MissingFile(
            f"{repository} is not a folder here, its {name} is not in the Hub cache, and the Hub did not "
            "supply it. Check the name and the connection, and that HF_HUB_OFFLINE is not set."
        ) from error
    except errors.EntryNotFoundError as error:
        raise _MissingFile(f"{repository} has no {name} on the Hugging Face Hub. Check the name.") from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise SeqdraftError(
            f"{repository} is neither a folder here nor a model that the Hugging Face Hub will serve "
            f"({str(error).strip().splitlines()[0]}). Check the name; for a private model, run `hf auth login`."
        ) from error
