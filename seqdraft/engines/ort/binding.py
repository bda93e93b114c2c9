"""An ONNX Runtime session whose inputs and outputs stay bound to an engine's buffers."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from seqdraft.bundle.folder import WEIGHTS, Bundle, damaged, read_header
from seqdraft.bundle.graphs import Graph
from seqdraft.bundle.manifest import float_type
from seqdraft.engines.base import Tensor
from seqdraft.errors import SeqdraftError

# onnx.TensorProto's numbers. NumPy's own types cannot name bfloat16.
ELEMENT_TYPES = {"float32": 1, "int8": 3, "int32": 6, "int64": 7, "bool": 9, "float16": 10, "bfloat16": 16}


class BoundSession:
    def __init__(
        self, graph: Graph, options: Any, providers: Sequence[Any], memory: tuple[str, int] = ("cpu", 0)
    ) -> None:
        options.log_severity_level = 4  # failures are raised; logging them too would say it twice
        try:
            self.session = ort.InferenceSession(str(graph.path), options, providers=providers, enable_fallback=0)
        except Exception as error:  # ONNX Runtime's errors share no other base class
            raise SeqdraftError(f"ONNX Runtime could not load {graph.path}: {error}") from error
        self._memory, self._binding = memory, self.session.io_binding()
        self._names, self._inputs = graph.inputs + graph.outputs, len(graph.inputs)
        self._bound: tuple[Tensor | None, ...] = (None,) * len(self._names)

    def run(self, tensors: tuple[Tensor, ...], options: Any = None) -> None:
        """Rebind only what has moved or changed shape since the last call, and run."""
        if tensors is not self._bound:
            earlier, self._bound = self._bound, (None,) * len(tensors)  # until all of it is done
            for index, tensor in enumerate(tensors):
                if tensor != earlier[index]:
                    bind = self._binding.bind_input if index < self._inputs else self._binding.bind_output
                    bind(self._names[index], *self._memory, element_type(tensor), tensor.shape, tensor.address)
            self._bound = tensors
        self.session.run_with_iobinding(self._binding, options)

    def unbind(self) -> None:
        """Make the next run bind everything again."""
        self._bound = (None,) * len(self._names)


def element_type(tensor: Tensor) -> int:
    return ELEMENT_TYPES[tensor.dtype.type.__name__]


def mapped_weights(bundle: Bundle, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Embeddings of a float bundle, mapped from their file, under the names that they are stored by."""
    path, dtype = bundle.path / WEIGHTS, float_type(bundle.manifest.precision)
    try:
        entries, aliases, start = read_header(path)
        return {
            name: np.memmap(path, dtype, "r", start + entries[name]["data_offsets"][0], tuple(entries[name]["shape"]))
            for name in {aliases.get(name, name) for name in names} & entries.keys()
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(bundle.path, f"{WEIGHTS} cannot be read ({error})") from error
