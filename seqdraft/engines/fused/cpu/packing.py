"""A network's weights in the CPU's memory, each once and in the form that the kernels read."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seqdraft.bundle.folder import damaged
from seqdraft.engines.fused import calls
from seqdraft.engines.fused.cpu.library import kernels
from seqdraft.engines.fused.weights import StoredWeights

PADDING, GROUP = 64, 8  # columns, as the kernels have them
ALIGNMENT = 64  # bytes
HEADS = ("head", "head.coarse", "shortlist")  # the forms of quantize.balanced_head


class Packed(NamedTuple):
    """A linear layer, with its fields in the order of kernels/program.h."""

    panels: np.ndarray
    scales: np.ndarray  # [padded outputs]
    sums: np.ndarray
    bias: np.ndarray
    balance: np.ndarray | None  # [inputs]: multiplies the input before it is rounded
    shift: np.ndarray | None  # [inputs]: its product with that input is added to every output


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
        sizes = [self._stored[layer.weight.name].shape for layer in layers]
        ends = np.cumsum([0, *(rows * _padded(columns) for rows, columns in sizes)])
        memory = np.zeros(ends[-1] + ALIGNMENT, np.int8)
        ends += -memory.ctypes.data % ALIGNMENT
        return {layer.weight: self._pack(layer, memory[ends[at] : ends[at + 1]]) for at, layer in enumerate(layers)}

    def _pack(self, layer: calls.Linear, panels: np.ndarray) -> Packed:
        name, gated = layer.weight.name.removesuffix(".weight"), layer.ending == "gate"
        integers = self._stored[layer.weight.name]
        if integers.dtype.itemsize != 1:
            raise damaged(self._stored.path.parent, f"{layer.weight.name} has the wrong type")
        rows, columns = integers.shape
        sums = np.zeros(_padded(columns), np.int32)
        arrays = panels.ctypes.data, sums.ctypes.data
        kernels().seqdraft_pack(integers.ctypes.data, rows, columns, 8 * rows // layer.inputs, gated, *arrays)
        bias = self._stored[layer.bias.name] if layer.bias else np.zeros(columns)
        scales, bias = (_by_packed_column(each, gated) for each in (self._stored[f"{name}.scale"], bias))
        if name not in HEADS:
            balance = self.floats(f"{name}.balance") if f"{name}.balance" in self._stored else None
            return Packed(panels, scales, sums, bias, balance, None)
        shift = self.floats("head.shift.weight").reshape(-1)
        if "head.shift.scale" in self._stored:
            shift = shift * self.floats("head.shift.scale")
        return Packed(panels, scales, sums, bias, self.floats("head.smoothing"), shift)


def _padded(columns: int) -> int:
    return -(-columns // PADDING) * PADDING


def _by_packed_column(values: np.ndarray, gated: bool) -> np.ndarray:
    packed = np.zeros(_padded(len(values)), np.float32)
    packed[: len(values)] = values.reshape(2, -1, GROUP).swapaxes(0, 1).reshape(-1) if gated else values
    return packed
