"""The tensors of a safetensors file that is held open."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from seqdraft.bundle.held import Damaged, HeldFolder
from seqdraft.bundle.manifest import Record, numpy_type

TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "I8": "int8", "U8": "uint8"}
ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I8": 1, "U8": 1}
LONGEST_HEADER = 1 << 27  # bytes


class HeaderEntry(Record, frozen=True):
    dtype: Literal["F32", "F16", "BF16", "I8", "U8"]
    shape: tuple[Annotated[int, msgspec.Meta(ge=1, le=1 << 30)], ...]
    data_offsets: tuple[int, int]


class StoredTensor(NamedTuple):
    name: str  # the name that the tensor is stored under, which tied weights share
    code: str  # its type, as the header spells it
    shape: tuple[int, ...]
    offset: int  # from the start of the file

    @property
    def dtype(self) -> np.dtype:
        return numpy_type(TYPES[self.code])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.code]


class TensorFile(Mapping[str, StoredTensor]):
    """Opening checks that the header's tensors fill the file exactly, with no gap and no overlap."""

    def __init__(self, folder: HeldFolder, name: str) -> None:
        self.folder, self.name, self.file = folder, name, folder.file(name)
        length = int.from_bytes(self._bytes(0, min(8, self.file.size)), "little")
        if length > min(LONGEST_HEADER, self.file.size - 8):
            raise self.damaged("has no header")
        try:
            header = msgspec.json.decode(self._bytes(8, length), type=dict)
            aliases = msgspec.convert(header.pop("__metadata__", {}), dict[str, str])
            entries = msgspec.convert(header, dict[str, HeaderEntry])
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise self.damaged(f"cannot be read ({error})") from error
        self._tensors: dict[str, StoredTensor] = {}
        start, end = 8 + length, 0
        for stored, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
            tensor = self._tensors[stored] = StoredTensor(stored, entry.dtype, entry.shape, start + end)
            if entry.data_offsets != (end, end := end + tensor.nbytes):
                raise self.damaged(f"has a header that does not fit its data, at or just before {stored}")
        if start + end != self.file.size:
            raise self.damaged("has a header that does not fit its size")
        for alias, stored in aliases.items():
            if alias in entries or stored not in entries:
                raise self.damaged(f"has a header that ties {alias} to {stored}")
            self._tensors[alias] = self._tensors[stored]

    def __getitem__(self, name: str) -> StoredTensor:
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def read(self, name: str) -> np.ndarray:
        """A copy that the caller owns."""
        tensor = self[name]
        self.file.read_into(array := np.empty(tensor.shape, tensor.dtype), tensor.offset)
        return array

    def damaged(self, problem: str) -> Damaged:
        return self.folder.damaged(f"{self.name} {problem}")

    def _bytes(self, offset: int, count: int) -> bytes:
        self.file.read_into(buffer := np.empty(count, np.uint8), offset)
        return buffer.tobytes()
