"""ONNX Runtime on the CPU."""

import onnxruntime as ort

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graph
from seqdraft.engines.base import Axis
from seqdraft.engines.host import HostEngine
from seqdraft.engines.ort.binding import BoundSession


class CpuEngine(HostEngine):
    def __init__(self, bundle: Bundle, threads: int | None = None, name: str = "cpu") -> None:
        super().__init__(bundle, threads, name)
        self._int8 = bundle.manifest.precision == "int8"
        self.token_cost = 0.12 if self._int8 else 0.06

    def bucket(self, axis: Axis, size: int) -> int:
        if axis == "source" and self._int8:
            # Attention scores keys four at a time, and remainder keys round differently. int8 would magnify that error.
            return -(-size // 4) * 4
        return super().bucket(axis, size)

    def trim(self) -> None:
        for graph, session in list(self._programs.items()):
            assert isinstance(session, BoundSession)
            if session.has_weights:
                session.shrink_after_next_run()
            else:  # the session may never run again, and is quick to open
                del self._programs[graph]
        super().trim()

    def _open(self, graph: Graph) -> BoundSession:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1 if graph.single_threaded else self.threads
        options.enable_mem_pattern = graph.steady  # planned memory saves an allocation for every node
        # Each session has its own threads, and an idle session's spinning would take the others' cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        folder = self._bundle.folder_at(graph.path.parent)
        return BoundSession(graph, options, ["CPUExecutionProvider"], folder=folder)
