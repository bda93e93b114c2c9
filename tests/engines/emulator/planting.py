"""Planting a fault in the emulator, by spoiling what a kernel has just written."""

import ctypes
import struct
from types import SimpleNamespace

# The arrays of each kernel's argument, in order, where a number stands for that many bytes of something else.
LINEAR = (112, "input", "weight", "bias", "residual", "sum", "result", "keys", "values", "starts")
ATTENTION = ("queries", "result", "keys", "values", "bias", "counts", "attention_mask", "partials", "arrivals")
ARRAYS = {
    "linear": LINEAR,
    "tiled_linear": LINEAR,
    **dict.fromkeys(("encoder_attention", "cross_attention", "self_attention"), ATTENTION),
    "scores": (144, "targets", "top_k_index", "beams", "tied", "top_ids", "top_scores", "top_logprobs", 16, "mass"),
    "alternatives": (112, "ids"),
}
LINEAR_SIZES = "count length inputs columns residual_width epilogue activation capacity query_width key_width"


class Argument:
    """A kernel's argument, read back from its bytes."""

    def __init__(self, device, kernel, packed, grid):
        self._device, self._spans, self.grid, end = device, {}, grid, 0
        for field in ARRAYS[kernel.partition("<")[0]]:
            if isinstance(field, str):
                self._spans[field] = struct.unpack_from("Qq", packed, end)
            end += 16 if isinstance(field, str) else field
        numbers = memoryview(packed[end:]).cast("i")
        self.linear = SimpleNamespace(**dict(zip(LINEAR_SIZES.split(), numbers, strict=False)))
        self.attention = SimpleNamespace(length=numbers[0])

    def array(self, name, dtype):
        address, size = self._spans[name]
        return self._device.view(address, size * dtype().itemsize)[0].view(dtype)


def after_each(emulated, kernels, spoil):
    """Call `spoil(argument)` whenever a kernel has run whose name starts with one of `kernels`."""
    emulator, work = emulated.device.emulator, emulated.device.emulator.work

    def spoiling(function, sizes, address, overlaps):
        run, (name, size) = work(function, sizes, address, overlaps), emulator.describe(function)
        if not name.startswith(kernels):
            return run
        argument = Argument(emulated.device, name, ctypes.string_at(address, size) + bytes(4), sizes[:3])
        return lambda: (run(), spoil(argument))

    emulator.work = spoiling
