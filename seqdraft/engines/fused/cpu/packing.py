"""A network's weights in the CPU's memory, each once and in the form that the kernels read."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seqdraft.bundle.folder import damaged
from seqdraft.engines.fused import calls
from seqdraft.engines.fused.cpu.library import kernels
from seqdraft.engines.fused.weights import StoredWeights

PADDING, GROUP, BLOCK = 64, 8, 128  # columns, columns and inputs, as the kernels have them
ALIGNMENT = 64  # bytes
HEADS = ("head", "head.coarse", "shortlist")  # the forms of quantize.balanced_head


class Packed(NamedTuple):
    """A linear layer, with its fields in the order of kernels/program.h."""

    panels: np.ndarray
    bias: np.ndarray  # [padded outputs]
    bits: int  # of a weight. Only integers have the fields below
    scales: np.ndarray | None = None  # [padded outputs]
    sums: np.ndarray | None = None
    balance: np.ndarray | None = None  # [inputs]: multiplies the input before it is rounded
    shift: np.ndarray | None = None  # [inputs]: its product with that input is added to every output


class HeldWeights:
    def __init__(self, stored: StoredWeights, mapped: Mapping[str, np.ndarray]) -> None:
        """`mapped` has the tables that others have mapped already, by their stored names."""
        self._stored, self._arrays = stored, dict(mapped)

    def table(self, name: str, *dtypes: type) -> np.ndarray:
        """An embedding stays in its file, since few of its rows are ever read."""
        if (stored := self._stored.stored_name(name)) not in self._arrays:
            self._arrays[stored] = self._stored[name]
        if self._arrays[stored].dtype not in dtypes:
            raise damaged(self._stored.path.parent, f"{name} has the wrong type")
        self._arrays[stored] = np.require(self._arrays[stored], requirements="A")
        return self._arrays[stored]

    def floats(self, name: str) -> np.ndarray:
        if (stored := self._stored.stored_name(name)) not in self._arrays:
            self._arrays[stored] = np.array(self._stored[name], np.float32)
        return self._arrays[stored]

    def pack(self, layers: Sequence[calls.Linear]) -> dict[calls.Weight, Packed]:
        """They lie in the order of their use, in one allocation, for which NumPy asks for huge pages."""
        ends = np.cumsum([0, *(_packed_bytes(self._stored[layer.weight.name]) for layer in layers)])
        memory = np.zeros(ends[-1] + ALIGNMENT, np.int8)
        ends += -memory.ctypes.data % ALIGNMENT
        return {layer.weight: self._pack(layer, memory[ends[at] : ends[at + 1]]) for at, layer in enumerate(layers)}

    def _pack(self, layer: calls.Linear, panels: np.ndarray) -> Packed:
        name, gated = layer.weight.name.removesuffix(".weight"), layer.ending == "gate"
        stored, columns = np.require(self._stored[layer.weight.name], requirements="A"), layer.outputs * (1 + gated)
        bias = _by_packed_column(self._stored[layer.bias.name] if layer.bias else np.zeros(columns), gated)
        if stored.dtype == np.float32:
            kernels().seqdraft_pack_floats(stored.ctypes.data, layer.inputs, columns, gated, panels.ctypes.data)
            return Packed(panels, bias, 32)
        if stored.dtype.itemsize != 1:
            raise damaged(self._stored.path.parent, f"{layer.weight.name} has the wrong type")
        bits, sums = 8 * len(stored) // layer.inputs, np.zeros(len(bias), np.int32)
        kernels().seqdraft_pack(stored.ctypes.data, *stored.shape, bits, gated, panels.ctypes.data, sums.ctypes.data)
        packed = Packed(panels, bias, bits, _by_packed_column(self._stored[f"{name}.scale"], gated), sums)
        if name not in HEADS:
            return packed._replace(
                balance=self.floats(f"{name}.balance") if f"{name}.balance" in self._stored else None
            )
        shift = self.floats("head.shift.weight").reshape(-1)
        if "head.shift.scale" in self._stored:
            shift = shift * self.floats("head.shift.scale")
        return packed._replace(balance=self.floats("head.smoothing"), shift=shift)


def _packed_bytes(stored: np.ndarray) -> int:
    """Floats are stored by output, and integers by input."""
    rows, columns = stored.shape
    return 4 * _padded(rows) * _padded(columns, BLOCK) if stored.dtype == np.float32 else rows * _padded(columns)


def _padded(size: int, multiple: int = PADDING) -> int:
    return -(-size // multiple) * multiple


def _by_packed_column(values: np.ndarray, gated: bool) -> np.ndarray:
    packed = np.zeros(_padded(len(values)), np.float32)
    packed[: len(values)] = values.reshape(2, -1, GROUP).swapaxes(0, 1).reshape(-1) if gated else values
    return packed
