"""One GPU through NVIDIA's driver API: its context, a stream, memory and graph capture."""

import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from seqdraft.engines.base import Copy, OutOfMemory
from seqdraft.errors import Option, SeqdraftError
from seqdraft.extras import install_command

CUDA_MAJOR = 13  # of the libraries that the extras install

# Loading and freeing synchronise the whole device, which is an error while any stream is being captured.
CAPTURE_LOCK = threading.RLock()

Transfer = tuple[int, int, int]  # the destination address, the source address and the bytes
LaunchConfig = tuple[tuple[int, ...], int, int]  # a launch's grid, threads per block, and bytes of shared memory


def driver_installed() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def load_bindings(extra: str) -> Any:
    if not driver_installed():
        raise SeqdraftError(
            "This machine has no NVIDIA driver, so no GPU can be used. Install the driver "
            "(in Docker, pass --gpus all), or use the device cpu."
        )
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise SeqdraftError(f"The GPU needs NVIDIA's libraries. Run: {install_command(extra)}") from error
    return driver


def out_of_memory(need: str) -> OutOfMemory:
    return OutOfMemory(
        f"The GPU ran out of memory for {need}. Lower ",
        Option("batch_size"),
        ", set ",
        Option("max_cache_bytes"),
        ", export in bf16 or with a smaller --max-source and --max-output, or stop other programs that use it.",
    )


class Gpu:
    """Every call must be made inside `with gpu:`, which makes the GPU's context current on the calling thread."""

    def __init__(self, index: int, extra: str) -> None:
        self.index = index
        self._api = api = load_bindings(extra)
        self._success = api.CUresult.CUDA_SUCCESS
        (status,) = api.cuInit(0)
        if status == api.CUresult.CUDA_ERROR_NO_DEVICE:
            raise SeqdraftError("NVIDIA's driver sees no GPU. Check CUDA_VISIBLE_DEVICES, or use the device cpu.")
        if status != api.CUresult.CUDA_SUCCESS:
            raise SeqdraftError(f"NVIDIA's driver did not start ({status.name}). Check that nvidia-smi works.")
        if (version := self._call("cuDriverGetVersion")) < CUDA_MAJOR * 1000:
            raise SeqdraftError(
                f"NVIDIA's driver supports CUDA {version // 1000}.{version % 1000 // 10}, but CUDA {CUDA_MAJOR} "
                "is needed. Upgrade the driver to release 580 or later."
            )
        if index >= (count := self._call("cuDeviceGetCount")):
            raise SeqdraftError(f"There is no GPU {index}: this machine shows {count}, numbered from 0.")
        self._device = self._call("cuDeviceGet", index)
        major, minor, self.multiprocessors = (
            self._call(
                "cuDeviceGetAttribute", getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self._device
            )
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        self.capability, self.version = (major, minor), f"CUDA {version // 1000}.{version % 1000 // 10}"
        model = self._call("cuDeviceGetName", 256, self._device).partition(b"\0")[0].decode()
        self.name = f"{model} (compute capability {major}.{minor})"
        # The primary context is the one that TensorRT, ONNX Runtime and torch use too.
        self._context = self._call("cuDevicePrimaryCtxRetain", self._device)
        with self:
            self._stream = self._call("cuStreamCreate", int(api.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.stream = int(self._stream)

    def __enter__(self) -> None:
        self._check("cuCtxPushCurrent", self._api.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        self._api.cuCtxPopCurrent()  # unchecked: after a fault it would hide the first error

    def allocate(self, size: int, zeroed: bool) -> int:
        address = int(self._call("cuMemAlloc", size, need=f"{size:,} bytes of buffers"))
        if zeroed:
            self.fill(address, size, 0)
        return address

    def fill(self, address: int, size: int, byte: int) -> None:
        self._call("cuMemsetD8Async", address, byte, size, self._stream)

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def free_memory(self) -> int:
        """Bytes that no library or process has taken."""
        self._check("cuMemGetInfo", results := self._api.cuMemGetInfo())
        return int(results[1])

    def allocate_pinned(self, size: int) -> int:
        return int(self._call("cuMemHostAlloc", size, 0, need=f"{size:,} bytes of pinned host memory"))

    def free_pinned(self, address: int) -> None:
        self._call("cuMemFreeHost", address)

    def exchange(self, up: Transfer | None, enqueue: Callable[[], None], down: Transfer | None) -> None:
        """Copy from pinned memory, enqueue, and copy back. Synchronise if there is a copy in either direction."""
        if up:
            self._check("cuMemcpyHtoDAsync", self._api.cuMemcpyHtoDAsync(*up, self._stream))
        enqueue()
        if down:
            self._check("cuMemcpyDtoHAsync", self._api.cuMemcpyDtoHAsync(*down, self._stream))
        if up or down:
            self.synchronize()

    def copy(self, operation: Copy) -> None:
        """A 3D copy of depth 1, since a 2D copy may refuse pitches that the driver did not choose."""
        copy = self._api.CUDA_MEMCPY3D()
        copy.srcMemoryType = copy.dstMemoryType = self._api.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcDevice, copy.srcPitch, copy.dstDevice, copy.dstPitch, copy.WidthInBytes, copy.Height = operation
        copy.srcHeight, copy.dstHeight, copy.Depth = operation.height, operation.height, 1
        self._call("cuMemcpy3DAsync", copy, self._stream)

    def load_module(self, code: bytes) -> Any:
        return self._call("cuModuleLoadData", code, need="its kernels")

    def function(self, module: Any, symbol: bytes, most_shared: int) -> Any:
        """A kernel that may be launched with up to `most_shared` bytes of shared memory."""
        function = self._call("cuModuleGetFunction", module, symbol, need="its kernels")
        attribute = self._api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call("cuFuncSetAttribute", function, attribute, most_shared)
        return function

    def unload_module(self, module: Any) -> None:
        self._call("cuModuleUnload", module)

    def launcher(self, function: Any, sizes: LaunchConfig, argument: bytes, *, overlap: bool) -> Callable[[], None]:
        """A function that enqueues a kernel of one argument. `overlap` turns on programmatic dependent launch."""
        api, config = self._api, self._api.CUlaunchConfig()
        grid, config.blockDimX, config.sharedMemBytes = sizes
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.blockDimY, config.blockDimZ, config.hStream = 1, 1, self._stream
        if overlap:
            attribute = api.CUlaunchAttribute()
            attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        arguments = (ctypes.c_char_p * 1)(argument)  # this array keeps the bytes alive
        return lambda: self._call("cuLaunchKernelEx", config, function, ctypes.addressof(arguments), 0)

    def synchronize(self) -> None:
        self._check("cuStreamSynchronize", self._api.cuStreamSynchronize(self._stream))

    def capture(self, enqueues: Sequence[Callable[[], None]]) -> Any:
        """Capture the work that `enqueues` put on the stream as a CUDA graph, without running the work."""
        # Relaxed mode allows allocation during the capture, by other threads or by a library whose arena has to grow.
        mode = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with CAPTURE_LOCK:
            self._call("cuStreamBeginCapture", self._stream, mode)
            try:
                for enqueue in enqueues:
                    enqueue()
            except BaseException:
                status, graph = self._api.cuStreamEndCapture(self._stream)
                if status == self._success:
                    self._api.cuGraphDestroy(graph)
                raise
            graph = self._call("cuStreamEndCapture", self._stream)
        try:
            return self._call("cuGraphInstantiate", graph, 0, need="a CUDA graph")
        finally:
            self._api.cuGraphDestroy(graph)

    def replay(self, captured: Any) -> None:
        self._check("cuGraphLaunch", self._api.cuGraphLaunch(captured, self._stream))

    def discard(self, captured: Any) -> None:
        self._call("cuGraphExecDestroy", captured)

    def close(self) -> None:
        """Closing twice is harmless, and attributes such as `name` and `capability` stay readable."""
        if self._stream is None:
            return
        with self:
            self._api.cuStreamDestroy(self._stream)
        self._stream = None
        self._api.cuDevicePrimaryCtxRelease(self._device)

    def _call(self, function: str, *arguments: Any, need: str = "its own work") -> Any:
        results = getattr(self._api, function)(*arguments)
        self._check(function, results, need)
        return results[-1]

    def _check(self, function: str, results: tuple[Any, ...], need: str = "its own work") -> None:
        if (status := results[0]) == self._success:
            return
        if status == self._api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise out_of_memory(need)
        if status == self._api.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
            raise SeqdraftError("Something that cannot be captured ran meanwhile, such as a wait for the whole GPU.")
        raise SeqdraftError(
            f"GPU {self.index} failed in {function} with {status.name}. CUDA does not recover from a fault, "
            "so start the program again."
        )
