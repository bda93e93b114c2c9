"""Reading `torch.save` files without torch.

A pickle is a program. Python's own unpickler never sees it here: its opcodes are followed by hand, so
nothing that it names is imported or called, and objects come back as `Inert` records of their data.
"""

import io
import math
import mmap
import os
import pickletools
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from seqdraft.bundle.manifest import numpy_type
from seqdraft.errors import SeqdraftError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_FLOATS = {"Float": "float32", "Half": "float16", "BFloat16": "bfloat16"}
_ITEM_BYTES = {
    **{"Float": 4, "Half": 2, "BFloat16": 2},
    **{"Double": 8, "Long": 8, "Int": 4, "Short": 2, "Char": 1, "Byte": 1, "Bool": 1},
    **{"ComplexFloat": 8, "ComplexDouble": 16, "Untyped": 1},
}
_LITERALS = {"int", "int_or_bool", "float", "str", "bytes", "bytes_or_str", "bytearray"}  # pickletools' names
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(eq=False)
class Inert:
    """A class or function that the file names, or what calling one would have made. Neither is looked up."""

    name: str  # such as "argparse.Namespace"
    arguments: Any = field(default=(), repr=False)
    state: Any = field(default=None, repr=False)  # usually a dict of its attributes
    items: dict[Any, Any] = field(default_factory=dict, repr=False)  # if it is a subclass of dict


@dataclass(eq=False)
class _Storage:
    path: Path
    kind: str  # a key of _ITEM_BYTES
    size: int  # in elements
    place: str | int | None = None  # the name of its zip entry, or its offset in a legacy file

    def read(self, start: int, count: int) -> bytes:
        width = _ITEM_BYTES[self.kind]
        if isinstance(self.place, str):
            # zipfile compares the checksum when an entry is read to its end.
            with zipfile.ZipFile(self.path) as archive, archive.open(self.place) as entry:
                entry.seek(start * width)
                return entry.read(count * width)
        assert self.place is not None
        with self.path.open("rb") as file:
            file.seek(self.place + start * width)
            return file.read(count * width)


@dataclass(frozen=True, eq=False)
class PickledTensor:
    """A tensor that is still in its file."""

    _storage: _Storage = field(repr=False)
    _offset: int = field(repr=False)
    shape: tuple[int, ...]
    _strides: tuple[int, ...] = field(repr=False)

    def __post_init__(self) -> None:
        numbers = (self._offset, *self.shape, *self._strides)
        if not isinstance(self._storage, _Storage) or not all(type(n) is int and n >= 0 for n in numbers):
            raise ValueError("a tensor's layout is not valid")
        if self._span and self._offset + self._span > self._storage.size:
            raise ValueError("a tensor reaches outside its storage")

    @property
    def _span(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self._strides, strict=True))
        return last + 1 if all(self.shape) else 0

    def load(self) -> np.ndarray:
        """A float32 copy."""
        storage = self._storage
        if storage.kind not in _FLOATS:
            raise SeqdraftError(
                f"A weight in {storage.path} is a {storage.kind}Tensor. Export needs fp32, fp16 or bf16 weights."
            )
        dtype = numpy_type(_FLOATS[storage.kind])
        with _reading(storage.path):
            if math.prod(self.shape) > self._span:
                raise ValueError("a tensor has more elements than are stored for it")
            flat = np.frombuffer(storage.read(self._offset, self._span), dtype, self._span)
            view = np.ndarray(self.shape, dtype, flat.view(np.uint8), 0, [n * dtype.itemsize for n in self._strides])
            return np.array(view, np.float32, order="C")


def read_pickle(path: str | os.PathLike[str]) -> Any:
    """What `torch.load` would give, as dicts, lists, tuples, scalars, `PickledTensor`s and `Inert`s."""
    path = Path(path).absolute()
    with _reading(path), path.open("rb") as file:
        start = file.read(64)
        if start.startswith(b"PK"):
            return _read_zip(path)
        if start.startswith(b"version https://git-lfs"):
            raise SeqdraftError(f"{path} is a Git LFS pointer, not the checkpoint itself. Run `git lfs pull`.")
        if not start.startswith(b"\x80"):
            raise ValueError("torch.save did not write it" if start else "it is empty")
        # Unlike a file, a memory map does not allocate a buffer for a false length that it is asked to read.
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _read_legacy(path, data)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except SeqdraftError:
        raise
    except Exception as error:  # damage can make zipfile, pickletools or NumPy raise almost anything
        known = isinstance(error, ValueError | OSError | zipfile.BadZipFile)
        reason = str(getattr(error, "strerror", None) or error)[:200] if known else "it is damaged"
        raise SeqdraftError(
            f"{path} cannot be read as a PyTorch checkpoint: {reason}. Save or download it again."
        ) from error


def _read_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        entries, length = {entry.filename: entry for entry in archive.infolist()}, path.stat().st_size
        root = next(iter(entries)).partition("/")[0]

        def stored(name: str) -> zipfile.ZipInfo:
            if (entry := entries.get(f"{root}/{name}")) is None:
                raise ValueError(f"it is a zip archive with no {name}")
            if entry.compress_type != zipfile.ZIP_STORED or not entry.file_size == entry.compress_size <= length:
                raise ValueError(f"its {name} is compressed or cut short")
            return entry

        if f"{root}/byteorder" in entries and archive.read(stored("byteorder")) != b"little":
            raise ValueError("it is not little-endian")
        machine = _Machine(path)
        content = machine.run(io.BytesIO(archive.read(stored("data.pkl"))))
        for key, storage in machine.storages.items():
            entry = stored(f"data/{key}")
            if entry.file_size < storage.size * _ITEM_BYTES[storage.kind]:
                raise ValueError(f"its data/{key} is cut short")
            storage.place = entry.filename
        return content


def _read_legacy(path: Path, data: mmap.mmap) -> Any:
    """Before PyTorch 1.6: five pickles, then each storage after its length."""
    machine = _Machine(path)
    if machine.run(data) != _LEGACY_MAGIC:
        raise ValueError("torch.save did not write it")
    _version, _system, content, keys = (machine.run(data) for _ in range(4))
    for key in keys:
        storage = machine.storages[_key(key)]
        size, storage.place = int.from_bytes(data.read(8), "little"), data.tell()
        if size != storage.size or (end := storage.place + size * _ITEM_BYTES[storage.kind]) > len(data):
            raise ValueError("it is cut short")
        data.seek(end)
    if any(storage.place is None for storage in machine.storages.values()):
        raise ValueError("a tensor's storage is missing")
    return content


class _Machine:
    """The pickle machine's opcodes for protocols 2 to 5, short of importing and calling."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.storages: dict[str, _Storage] = {}

    def run(self, data: Any) -> Any:
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[Any, Any] = {}
        for opcode, argument, _ in pickletools.genops(data):
            name, taken = opcode.name, opcode.stack_before
            if pickletools.markobject in taken:
                start = marks.pop() - taken.index(pickletools.markobject)
            else:
                start = len(stack) - len(taken)
            if start < 0:
                raise IndexError(name)
            operands, stack[start:] = stack[start:], []
            match name:
                case "MARK":
                    marks.append(len(stack))
                case "PROTO" | "FRAME" | "POP" | "POP_MARK":
                    pass
                case "BINPUT" | "LONG_BINPUT":
                    memo[argument] = stack[-1]
                case "MEMOIZE":
                    memo[len(memo)] = operands[0]
                    stack += operands
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case "STOP":
                    return operands[0]
                case _:
                    literal = opcode.arg and opcode.stack_after and opcode.stack_after[0].name in _LITERALS
                    stack.append(argument if literal else self._make(name, argument, operands))

    def _make(self, name: str, argument: Any, operands: list[Any]) -> Any:
        match name, operands:
            case _ if name in _CONSTANTS:
                return _CONSTANTS[name]
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "FROZENSET", _:
                return tuple(operands)
            case "EMPTY_LIST" | "EMPTY_SET", _:
                return []
            case "EMPTY_DICT", _:
                return {}
            case "APPEND" | "APPENDS" | "ADDITEMS", [list() | Inert() as target, *items]:
                if isinstance(target, list):
                    target += items
                return target
            case "SETITEM" | "SETITEMS", [dict() | Inert() as target, *items]:
                pairs = zip(map(_key, items[::2]), items[1::2], strict=True)
                (target if isinstance(target, dict) else target.items).update(pairs)
                return target
            case "GLOBAL", _:
                return Inert(argument.replace(" ", "."))
            case "STACK_GLOBAL", [str(module), str(attribute)]:
                return Inert(f"{module[:200]}.{attribute[:200]}")
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX", [Inert() as called, tuple(arguments), *_]:
                return _rebuild(called, arguments)
            case "BUILD", [target, state]:
                if isinstance(target, Inert):
                    target.state = state
                return target
            case "BINPERSID", [("storage", Inert() as kind, str(key), _, int(size), *view)] if view in ([], [None]):
                element = kind.name.rpartition(".")[2].removesuffix("Storage")
                if element not in _ITEM_BYTES or size < 0:
                    raise ValueError(f"it holds tensors of the unknown type {kind.name!r}")
                return self.storages.setdefault(key, _Storage(self.path, element, size))
        raise ValueError(f"its pickle has a {name} that torch.save does not write")


def _key(key: Any) -> Any:
    """Hashing a deeply nested tuple can crash Python, so such a key is kept only by identity."""
    nested = isinstance(key, tuple) and any(isinstance(part, tuple) for part in key)
    return Inert("tuple", key) if nested else key


def _tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *_: object) -> PickledTensor:
    return PickledTensor(storage, offset, tuple(shape), tuple(strides))


_REBUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": lambda pairs=(): {_key(key): value for key, value in pairs},
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda called, _type, arguments, _state: _rebuild(called, arguments),
}


def _rebuild(called: Inert, arguments: tuple[Any, ...]) -> Any:
    return _REBUILDERS[called.name](*arguments) if called.name in _REBUILDERS else Inert(called.name, arguments)
