"""An ONNX Runtime session whose inputs and outputs stay bound to an engine's buffers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort

from seqdraft.engines.base import Tensor
from seqdraft.errors import SeqdraftError

# onnx.TensorProto's numbers. NumPy's own types cannot name bfloat16.
ELEMENT_TYPES = {"float32": 1, "int32": 6, "int64": 7, "bool": 9, "float16": 10, "bfloat16": 16}


class BoundSession:
    def __init__(
        self, graph: Path, options: Any, providers: Sequence[Any], memory: tuple[str, int] = ("cpu", 0)
    ) -> None:
        options.log_severity_level = 4  # failures are raised; logging them too would say it twice
        try:
            self.session = ort.InferenceSession(str(graph), options, providers=providers, enable_fallback=0)
        except Exception as error:  # ONNX Runtime's errors share no other base class
            raise SeqdraftError(f"ONNX Runtime could not load {graph}: {error}") from error
        self._memory = memory
        self._binding = self.session.io_binding()
        inputs, outputs = self.session.get_inputs(), self.session.get_outputs()
        self.names = [value.name for value in (*inputs, *outputs)]
        self._inputs = len(inputs)
        self._bound: list[Tensor | None] = [None] * len(self.names)

    def run(self, tensors: Mapping[str, Tensor], options: Any = None) -> None:
        """Rebind only what has moved or changed shape since the last call, and run."""
        if (wanted := list(map(tensors.__getitem__, self.names))) != self._bound:
            for index, (name, tensor) in enumerate(zip(self.names, wanted, strict=True)):
                if tensor != self._bound[index]:
                    bind = self._binding.bind_input if index < self._inputs else self._binding.bind_output
                    bind(name, *self._memory, _element_type(tensor), tensor.shape, tensor.address)
                    self._bound[index] = tensor
        self.session.run_with_iobinding(self._binding, options)

    def unbind(self) -> None:
        """Make the next run bind everything again."""
        self._bound = [None] * len(self.names)


def _element_type(tensor: Tensor) -> int:
    return ELEMENT_TYPES[tensor.dtype.type.__name__]
