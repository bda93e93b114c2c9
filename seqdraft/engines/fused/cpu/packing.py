"""A network's weights in the CPU's memory, each once and in the form that the kernels read."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from seqdraft.bundle.held import HeldFile
from seqdraft.bundle.int8 import per_channel
from seqdraft.bundle.tensors import StoredTensor
from seqdraft.engines.fused import calls
from seqdraft.engines.fused.cpu.library import kernels
from seqdraft.engines.fused.weights import StoredWeights

# These sizes must match the kernels.
PADDING = 64  # a layer's outputs are padded to a multiple of this many columns
GROUP = 8  # the columns of a gate that are packed together, before the columns that they multiply
BLOCK = 128  # the inputs whose float weights are packed together
INTEGER, FP32, FP16, BF16 = range(4)  # weight formats, which must match kernels/program.h
SAMPLED = 256  # this many of a matrix's first values are tried first, which rules out most lossy 16-bit formats
ALIGNMENT = 64  # bytes
READ_BYTES = 2 << 20  # floats are read in chunks of this size, and packed while they are in the CPU's cache
HEADS = ("head", "head.coarse", "shortlist")  # the LM heads that quantize.smoothed_head makes


class Packed(NamedTuple):
    """A linear layer, with its fields in the order of kernels/program.h."""

    panels: np.ndarray
    bias: np.ndarray  # [padded outputs]
    format: int
    bits: int  # per weight. Only the format INTEGER has the fields below
    scales: np.ndarray | None = None  # [padded outputs]
    sums: np.ndarray | None = None
    smoothing: np.ndarray | None = None  # [inputs]: multiplies the input before quantisation, as in SmoothQuant
    shift: np.ndarray | None = None  # [inputs]: its dot product with the smoothed input is added to every output


class PackedWeights:
    """The packed weights of one file. Packed arrays never change, so engines and forked children share them."""

    _shared: ClassVar[WeakValueDictionary[HeldFile, "PackedWeights"]] = WeakValueDictionary()

    def __init__(self, stored: StoredWeights, quantise: bool) -> None:
        """With `quantise`, float matrices are rounded to 8 bits, as suits a drafter."""
        self._stored, self._quantise = stored, quantise
        self._floats: dict[str, np.ndarray] = {}
        self._packed: dict[tuple[calls.Weight, ...], dict[calls.Weight, Packed]] = {}

    @classmethod
    def of(cls, stored: StoredWeights, *, quantise: bool) -> "PackedWeights":
        return cls._shared.setdefault(stored.tensors.file, cls(stored, quantise))

    def floats(self, name: str) -> np.ndarray:
        if (stored := self._stored.stored_name(name)) not in self._floats:
            self._floats.setdefault(stored, self._stored[name].astype(np.float32, copy=False))
        return self._floats[stored]

    def pack(self, layers: Sequence[calls.Linear]) -> dict[calls.Weight, Packed]:
        """Pack the layers in their order of use into one allocation, for which NumPy asks for huge pages."""
        if (key := tuple(layer.weight for layer in layers)) not in self._packed:
            sizes = [_packed_bytes(self._stored.locate(weight.name)[1]) for weight in key]
            memory = np.zeros(sum(sizes) + ALIGNMENT, np.int8)  # what 16-bit layers leave untouched takes no pages
            start, packed = -memory.ctypes.data % ALIGNMENT, []
            for layer, most in zip(layers, sizes, strict=True):
                packed.append(self._pack(layer, memory[start : start + most]))
                start += packed[-1].panels.nbytes
            self._packed.setdefault(key, dict(zip(key, packed, strict=True)))
        return self._packed[key]

    def _pack(self, layer: calls.Linear, panels: np.ndarray) -> Packed:
        name, gated = layer.weight.name.removesuffix(".weight"), layer.epilogue == "gate"
        (file, tensor), columns = self._stored.locate(layer.weight.name), layer.outputs * (1 + gated)
        bias = _by_packed_column(self._stored[layer.bias.name] if layer.bias else np.zeros(columns), gated)
        if tensor.dtype == np.float32 and not self._quantise:
            for narrow in (FP16, BF16):
                if _pack_floats(file, tensor, gated, narrow, half := panels[: len(panels) // 2]):
                    return Packed(half, bias, narrow, 16)
            _pack_floats(file, tensor, gated, FP32, panels)
            return Packed(panels, bias, FP32, 32)
        stored = self._stored[layer.weight.name]
        stored, scales = (
            per_channel(name, stored).values() if self._quantise else (stored, self._stored[f"{name}.scale"])
        )
        stored, panels = np.ascontiguousarray(stored), panels[: len(stored) * len(bias)]
        bits, sums = 8 * len(stored) // layer.inputs, np.zeros(len(bias), np.int32)
        kernels().seqdraft_pack(stored.ctypes.data, *stored.shape, bits, gated, panels.ctypes.data, sums.ctypes.data)
        packed = Packed(panels, bias, INTEGER, bits, _by_packed_column(scales, gated), sums)
        if self._quantise or name not in HEADS:
            return packed._replace(
                smoothing=self.floats(f"{name}.input_smoothing") if f"{name}.input_smoothing" in self._stored else None
            )
        shift = self.floats("head.shift.weight").reshape(-1)
        if "head.shift.scale" in self._stored:
            shift = shift * self.floats("head.shift.scale")
        return packed._replace(smoothing=self.floats("head.smoothing"), shift=shift)


def _pack_floats(file: HeldFile, tensor: StoredTensor, gated: bool, format: int, panels: np.ndarray) -> bool:
    """Pack a chunk of outputs at a time, so that a large head is never in memory twice. A gate's halves interleave.

    If the format would change any value, `panels` is left as zeros. -> whether the matrix was packed
    """
    columns, inputs = tensor.shape
    step, bits = columns if gated else _padded(READ_BYTES // (4 * inputs) + 1), 32 if format == FP32 else 16
    buffer = np.empty((min(step, columns), inputs), np.float32)
    converted = buffer if format == FP32 else np.empty(buffer.shape, np.uint16)

    def read(values: np.ndarray, offset: int) -> bool:
        file.read_into(values, tensor.offset + offset)
        return format == FP32 or kernels().seqdraft_narrow(
            values.ctypes.data, values.size, format, converted.ctypes.data
        )

    if not read(buffer.reshape(-1)[:SAMPLED], 0):
        return False
    for first in range(0, columns, step):
        part, done = buffer[: columns - first], bits // 8 * first * _padded(inputs, BLOCK)
        if not read(part, 4 * first * inputs):
            panels[:done] = 0
            return False
        kernels().seqdraft_pack_floats(converted.ctypes.data, inputs, len(part), bits, gated, panels[done:].ctypes.data)
    return True


def _packed_bytes(stored: StoredTensor) -> int:
    """Float matrices are stored output-major, and integer matrices input-major."""
    rows, columns = stored.shape
    return 4 * _padded(rows) * _padded(columns, BLOCK) if stored.dtype == np.float32 else rows * _padded(columns)


def _padded(size: int, multiple: int = PADDING) -> int:
    return -(-size // multiple) * multiple


def _by_packed_column(values: np.ndarray, gated: bool) -> np.ndarray:
    packed = np.zeros(_padded(len(values)), np.float32)
    packed[: len(values)] = values.reshape(2, -1, GROUP).swapaxes(0, 1).reshape(-1) if gated else values
    return packed
