"""The weights file: safetensors, whose bytes the graphs also use as their external data."""

import hashlib
import json
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from seqdraft.bundle.folder import read_header
from seqdraft.bundle.int8 import per_channel
from seqdraft.bundle.layout import LINEAR, stored_precision
from seqdraft.bundle.manifest import Architecture, Precision, float_type
from seqdraft.errors import SeqdraftError
from seqdraft.export.quantize import smoothed_head
from seqdraft.export.readers.folder import Loader

_CODES = {
    "F32": float_type("fp32"),
    "F16": float_type("fp16"),
    "BF16": float_type("bf16"),
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
}
_MOST_PARTS = 8  # the most tensors that are stored for one weight
_HEADER_BYTES_PER_PART = 128  # the header's bytes for one tensor, beside its name

# A weight's name and float32 values -> the tensors that are stored for it
Storage = Callable[[str, np.ndarray], dict[str, np.ndarray]]


def storage(architecture: Architecture, precision: Precision, weights: Mapping[str, Loader] | None = None) -> Storage:
    """How each weight is stored. int8 needs the model's `weights`, to smooth its head."""

    def store(name: str, weight: np.ndarray) -> dict[str, np.ndarray]:
        if precision == "int8" and name == "head.weight":
            rest, shift, smoothing = smoothed_head(weights or {}, architecture, weight)
            return per_channel("head", rest) | per_channel("head.shift", shift) | {"head.smoothing": smoothing}
        if precision == "int8" and name.endswith(LINEAR):
            return per_channel(name.removesuffix(".weight"), weight)
        with np.errstate(over="ignore"):
            stored = weight.astype(float_type(stored_precision(name, architecture, precision)), copy=False)
        if stored.dtype == np.float16 and (np.isinf(stored) & np.isfinite(weight)).any():
            raise SeqdraftError(f"The weight {name} does not fit in fp16. Export in bf16 or fp32.")
        return {name: stored}

    return store


def write_weights(path: Path, weights: Mapping[str, Loader], store: Storage) -> str:
    """Write one weight at a time, each distinct tensor once. Return a fingerprint of their fp32 values.

    The safetensors library wants every weight in memory at once, so the file is laid out here: room
    for the header, the data, and then the header itself.
    """
    room = _MOST_PARTS * sum(_HEADER_BYTES_PER_PART + len(name) for name in weights) // 4096 * 4096 + 8192
    header: dict[str, object] = {}
    aliases: dict[str, str] = {}
    seen: dict[object, str] = {}
    hashes: dict[str, str] = {}
    with path.open("wb") as file:
        file.seek(room)
        # A head's bias is the one weight whose length is often odd, so it goes last and leaves the rest aligned.
        for source in sorted(weights, key=lambda name: (name.endswith("head.bias"), name)):
            array = np.ascontiguousarray(weights[source]())
            hashes[source] = hashlib.sha256(array.data).hexdigest()
            for name, stored in store(source, array).items():
                part = "" if name == source else name.removeprefix(source.removesuffix("weight"))
                content = (hashes[source], part, stored.shape, stored.dtype)
                if content in seen:
                    aliases[name] = seen[content]
                    continue
                seen[content], start = name, file.tell() - room
                file.write(stored.reshape(-1).view(np.uint8).data)
                code = next(code for code, dtype in _CODES.items() if dtype == stored.dtype)
                header[name] = {"dtype": code, "shape": stored.shape, "data_offsets": [start, start + stored.nbytes]}
        file.seek(0)
        text = json.dumps({"__metadata__": aliases, **header}).encode()
        file.write(struct.pack("<Q", room - 8) + text.ljust(room - 8))
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()


class Weights(Mapping[str, ir.ExternalTensor]):
    """A weights file's tensors as references into it. Tied weights give the same reference."""

    def __init__(self, path: Path) -> None:
        header, aliases, start = read_header(path)
        self._tensors = {
            name: ir.ExternalTensor(
                path.name,
                start + entry["data_offsets"][0],
                entry["data_offsets"][1] - entry["data_offsets"][0],
                ir.DataType.from_numpy(_CODES[entry["dtype"]]),
                shape=ir.Shape(entry["shape"]),
                name=name,
                base_dir=path.parent,
            )
            for name, entry in header.items()
        }
        self._tensors |= {name: self._tensors[stored] for name, stored in aliases.items()}

    def __getitem__(self, name: str) -> ir.ExternalTensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def read(self, name: str) -> np.ndarray:
        """A copy of one weight, as float32."""
        tensor = self[name]
        flat = np.fromfile(tensor.path, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0)
        return flat.reshape(tensor.shape.numpy()).astype(np.float32, copy=False)

    def loaders(self) -> dict[str, Loader]:
        return {name: partial(self.read, name) for name in self}
