"""A fairseq `.pt` file: its training arguments and its weights."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from seqdraft.errors import SeqdraftError
from seqdraft.export.readers.pickled import Inert, PickledTensor, read_pickle

T = TypeVar("T")


class Saved:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name, self.path = os.fspath(path), Path(path).expanduser().absolute()
        if not self.path.is_file():
            raise SeqdraftError(f"There is no file {self.name}. Give the path of a fairseq checkpoint.")
        content = _fields(read_pickle(self.path))
        self.tensors: dict[str, PickledTensor] = {
            name: tensor
            for name, tensor in _fields(content.get("model")).items()
            if isinstance(name, str) and isinstance(tensor, PickledTensor)
        }
        self.arguments = _fields(content.get("args")) or dict(_flatten(_fields(content.get("cfg"))))
        if not self.tensors or not self.arguments:
            lacking = "`args` or `cfg`" if self.tensors else "`model`"
            raise SeqdraftError(
                f"{self.name} is not a fairseq checkpoint: it has no {lacking}. Give a file that fairseq-train "
                "saved, or the folder of a transformers checkpoint."
            )
        self.arch = self.get("arch", str, "")

    def get(self, name: str, kind: type[T] | Any, default: T | None = None) -> T:
        """An argument, checked against a type. Without a default it must be there."""
        if (value := self.arguments.get(name)) is None:
            if default is None:
                raise SeqdraftError(f"{self.name} does not record its {name}. Give a file that fairseq-train saved.")
            return default
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise SeqdraftError(
                f"The argument {name} in {self.name} is not valid: {error}. Save or download it again."
            ) from error

    def unsupported(self, name: str, detail: str = "") -> SeqdraftError:
        value = self.arguments.get(name)
        shown = repr(value)[:80] if isinstance(value, str | int | float | None) else "..."
        return SeqdraftError(
            f"{self.name} was trained with {name}={shown}{detail}, which seqdraft does not implement. "
            "docs/fairseq.md lists what it does."
        )


def _fields(value: Any) -> dict[Any, Any]:
    """The entries of a dict, an argparse Namespace or an omegaconf DictConfig; none for anything else."""
    if isinstance(value, Inert):
        state = value.state if isinstance(value.state, dict) else value.items
        value = state.get("_content", state)
    return {name: _unwrap(entry) for name, entry in value.items()} if isinstance(value, dict) else {}


def _unwrap(value: Any) -> Any:
    """omegaconf keeps each value in a node."""
    if isinstance(value, Inert) and isinstance(value.state, dict):
        return value.state.get("_val", value)
    return value


def _flatten(cfg: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    """The sections of `cfg` under the flat names that `args` used. Later entries win."""
    for section, named in (("bpe", "bpe"), ("model", "arch"), ("task", "task")):
        fields = _fields(cfg.get(section))
        nested = {
            f"{side}_{name}": value
            for side in ("encoder", "decoder")
            for name, value in _fields(fields.get(side)).items()
        }
        for name, value in ({named: fields.get("_name")} | nested | fields).items():
            # "${...}" refers to another section, which gives the value itself.
            if value is not None and not (isinstance(value, str) and value.startswith("${")):
                yield name, value
