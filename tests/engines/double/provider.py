"""ONNX Runtime's CUDA provider, computing on the CPU: the values that the null GPU cannot give."""

from pathlib import Path

import onnxruntime as ort
from onnxruntime import InferenceSession

from seqdraft.engines.ort.cuda import PROVIDER
from tests.engines.double.driver import imitates, require
from tests.engines.double.kernel import kernel

CANNOT_CAPTURE = (
    "This session cannot use the graph capture feature as requested by the user  as all compute graph "
    "nodes have not been partitioned to the CUDAExecutionProvider"
)


class Provider:
    """Stands in for `InferenceSession`, and leaves CPU sessions to the real one."""

    def __init__(self, device):
        self.device = device
        self.starts = True  # otherwise it gives a CPU session, as the real one does without its libraries
        self.has_every_kernel = True

    def __call__(self, graph, options=None, providers=None, **more):
        if not isinstance(providers[0], tuple) or not self.starts:
            return InferenceSession(graph, options, ["CPUExecutionProvider"], **more)
        ((name, settings),) = providers
        require(name == PROVIDER and settings["use_tf32"] == "0", "TF32 is on")
        require(settings["enable_cudnn"] == "0", "attention would depend on whether torch has been imported")
        require(int(settings["device_id"]) == self.device.contexts[-1], "the stream is another GPU's")
        if settings["enable_cuda_graph"] == "1" and not self.has_every_kernel:
            raise RuntimeError(CANNOT_CAPTURE)
        return Session(self.device, kernel(Path(options.logid)), settings)


@imitates(ort.InferenceSession)
class Session:
    def __init__(self, device, graph, settings):
        self._device, self._kernel, self._settings = device, graph, settings

    def get_providers(self):
        return [PROVIDER, "CPUExecutionProvider"]

    def io_binding(self):
        return Binding(self)

    def run_with_iobinding(self, binding, options=None):
        stream, state = int(self._settings["user_compute_stream"]), (dict(binding._shapes), dict(binding._addresses))
        require(self._kernel.shapes(state[0]) == state[0], "an output is bound at the wrong shape")
        if self._settings["enable_cuda_graph"] == "1":
            require(options.get_run_config_entry("gpu_graph_id") == "-1", "the provider would capture in global mode")
        self._device.calls["enqueues"] += 1
        self._device.enqueue(stream, self._kernel.work(self._device, *state))
        if not options or options.get_run_config_entry("disable_synchronize_execution_providers") != "1":
            self._device.drain(stream)


@imitates(ort.IOBinding)
class Binding:
    def __init__(self, session):
        self._kernel, self._index = session._kernel, int(session._settings["device_id"])
        self._shapes, self._addresses = {}, {}

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        require((device_type, device_id) == ("cuda", self._index), f"{name} would be copied at every call")
        require(element_type == self._kernel.element_types[name], f"{name} has the wrong type")
        self._shapes[name], self._addresses[name] = tuple(shape), buffer_ptr

    bind_output = bind_input
