"""An ONNX Runtime session whose inputs and outputs stay bound to an engine's buffers."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graph
from seqdraft.bundle.held import HeldFolder
from seqdraft.engines import exiting
from seqdraft.engines.base import Tensor
from seqdraft.engines.ort.external_data import provide_weights
from seqdraft.errors import SeqdraftError

# onnx.TensorProto's numbers. NumPy's own types cannot name bfloat16.
ELEMENT_TYPES = {"float32": 1, "int8": 3, "int32": 6, "int64": 7, "bool": 9, "float16": 10, "bfloat16": 16}


class BoundSession:
    def __init__(
        self,
        graph: Graph,
        options: Any,
        providers: Sequence[Any],
        memory: tuple[str, int] = ("cpu", 0),
        *,
        folder: HeldFolder,
    ) -> None:
        """`folder` holds the graph."""
        options.log_severity_level = 4  # failures are raised, so logging them would report each twice
        options.logid = str(graph.path)
        self._copies, buffers = provide_weights(options, folder, graph.path.name, on_cpu=memory[0] == "cpu")
        model, self._options = folder.contents(graph.path.name), ort.RunOptions()
        try:
            with exiting.NativeCall(self._options):
                self.session = ort.InferenceSession(model, options, providers=providers, enable_fallback=0)
        except Exception as error:  # ONNX Runtime's errors share no other base class
            raise SeqdraftError(f"ONNX Runtime could not load {graph.path}: {error}") from error
        for copy in self._copies:
            copy.drop_pages()
        self.has_weights, self._shrinks = bool(buffers), False
        self._memory, self._binding = memory, self.session.io_binding()
        self._names, self._inputs = graph.inputs + graph.outputs, len(graph.inputs)
        self._bound: tuple[Tensor | None, ...] = (None,) * len(self._names)

    def run(self, tensors: tuple[Tensor, ...], options: Any = None) -> None:
        """Rebind only what has moved or changed shape since the last call, and run."""
        if tensors is not self._bound:
            earlier, self._bound = self._bound, (None,) * len(tensors)  # in case binding fails part-way
            for index, tensor in enumerate(tensors):
                if tensor != earlier[index]:
                    bind = self._binding.bind_input if index < self._inputs else self._binding.bind_output
                    bind(self._names[index], *self._memory, element_type(tensor), tensor.shape, tensor.address)
            self._bound = tensors
        if options is None and self._memory[0] == "cpu":
            options = self._options
        with exiting.NativeCall(options or self._options):
            self.session.run_with_iobinding(self._binding, options)
        if self._shrinks:
            self._options, self._shrinks = ort.RunOptions(), False

    def cancel(self, cancelled: bool) -> None:
        """While this is set, a run on the CPU fails at its next node."""
        self._options.terminate = cancelled

    def shrink_after_next_run(self) -> None:
        """ONNX Runtime gives a CPU session's arena back only at the end of a run."""
        if not self._shrinks:
            self._options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._shrinks = True

    def unbind(self) -> None:
        """Make the next run bind everything again."""
        self._bound = (None,) * len(self._names)


def element_type(tensor: Tensor) -> int:
    return ELEMENT_TYPES[tensor.dtype.type.__name__]


def mapped_weights(bundle: Bundle, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Copies of the named weights, by their stored names. Names that the bundle lacks are skipped."""
    stored = {bundle.weights[name].name for name in names if name in bundle.weights}
    return {name: bundle.weights.read(name) for name in stored}
