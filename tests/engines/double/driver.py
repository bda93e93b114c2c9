"""`cuda.bindings.driver` without a GPU. Work waits on its stream until someone synchronises."""

import bisect
import ctypes
import itertools
import threading
from collections import Counter
from functools import wraps

import numpy as np
import pytest
from cuda.bindings import driver as real

from seqdraft.engines.gpu.driver import driver_installed

OK = real.CUresult.CUDA_SUCCESS
POISON = 0xFF  # NaN as a float and -1 as an id
_NO_DRIVER = not driver_installed()
_checked = set()


class Breach(AssertionError):
    pass


def require(condition, rule):
    if not condition:
        raise Breach(rule)


def imitates(original):
    """Refuse a public name that the real class or module lacks."""

    def check(double):
        for name in vars(double):
            require(name.startswith("_") or hasattr(original, name), f"{original} has no {name}")
        return double

    return check


class Device:
    """The state behind the API, which the other doubles and the tests share."""

    def __init__(self):
        self.count, self.version, self.bytes = 2, 13000, 1 << 30
        self.capability, self.emulator, self.modules, self.launches_fail = (9, 0), None, set(), False
        self.multiprocessors, self.most_shared = 132, {}  # the second by kernel, where more than 48 KB was asked for
        self.most_cleared = self.bytes  # a test may lower it, to leave larger buffers as NaN
        self.context_bytes = 0  # that each of TensorRT's execution contexts holds
        self.calls = Counter()
        self.copied = []  # the size of each copy between host and device
        self.memory, self.pinned = {}, {}  # address -> bytes
        self.queues, self.recording, self.graphs = {}, {}, {}
        self.retained = Counter()
        self.handles = itertools.count(100)
        self._thread = threading.local()

    @property
    def contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])

    def free_bytes(self):
        return self.bytes - sum(block.size for block in self.memory.values())

    def leaks(self):
        held = {"memory": self.memory, "pinned": self.pinned, "streams": self.queues, "graphs": self.graphs}
        return [name for name, left in (held | {"contexts": +self.retained, "modules": self.modules}).items() if left]

    def view(self, address, size, pinned=False):
        """The bytes at an address, and a check that they still belong to the same allocation."""
        pool = self.pinned if pinned else self.memory
        starts = sorted(pool)
        start = starts[bisect.bisect(starts, address) - 1] if starts else None
        inside = start is not None and start <= address and address + size <= start + pool[start].size
        require(inside, f"{size} bytes at {address:#x} are not {'pinned' if pinned else 'allocated'}")
        owner = pool[start]
        return owner[address - start :][:size], lambda: require(pool.get(start) is owner, "use of freed memory")

    def enqueue(self, stream, work):
        require(self.contexts, "no current context")
        require(int(stream) in self.queues, "work on the default stream or a destroyed one")
        self.recording.get(int(stream), self.queues[int(stream)]).append(work)

    def drain(self, stream):
        require(int(stream) not in self.recording, "synchronisation during a capture")
        self.calls["waits"] += 1
        queue, self.queues[int(stream)] = self.queues[int(stream)], []
        for work in queue:
            work()


def _entry(function):
    """Count a call, and let the real binding convert its arguments once: it then fails only for want of a driver."""
    name = function.__name__
    needs_context = not name.startswith(("cuInit", "cuDriver", "cuDevice", "cuCtx"))

    @wraps(function)
    def entry(self, *arguments):
        if _NO_DRIVER and name not in _checked:
            with pytest.raises(RuntimeError):
                getattr(real, name)(*arguments)
            _checked.add(name)
        require(self._device.contexts or not needs_context, f"{name} with no current context")
        self._device.calls[name] += 1
        result = function(self, *arguments)
        return result if isinstance(result, tuple) else (OK,) if result is None else (OK, result)

    return entry


@imitates(real)
class Driver:
    def __init__(self, device):
        self._device = device

    def __getattr__(self, name):
        require(not name.startswith("cu"), f"the double has no {name}")
        return getattr(real, name)

    @_entry
    def cuInit(self, flags):
        return (OK if self._device.count else real.CUresult.CUDA_ERROR_NO_DEVICE,)

    @_entry
    def cuDriverGetVersion(self):
        return self._device.version

    @_entry
    def cuDeviceGetCount(self):
        return self._device.count

    @_entry
    def cuDeviceGet(self, index):
        return real.CUdevice(index)

    @_entry
    def cuDeviceGetAttribute(self, attribute, device):
        if attribute.name.endswith("MULTIPROCESSOR_COUNT"):
            return self._device.multiprocessors
        return self._device.capability[attribute.name.endswith("MINOR")]

    @_entry
    def cuDeviceGetName(self, length, device):
        return f"Simulated GPU {int(device)}\0".encode().ljust(length)

    @_entry
    def cuDevicePrimaryCtxRetain(self, device):
        self._device.retained[int(device)] += 1
        return real.CUcontext(1 + int(device))

    @_entry
    def cuDevicePrimaryCtxRelease(self, device):
        require(self._device.retained[int(device)] > 0, "a context released twice")
        self._device.retained[int(device)] -= 1

    @_entry
    def cuCtxPushCurrent(self, context):
        require(self._device.retained[int(context) - 1] > 0, "use of a released context")
        self._device.contexts.append(int(context) - 1)

    @_entry
    def cuCtxPopCurrent(self):
        return real.CUcontext(1 + self._device.contexts.pop())

    @_entry
    def cuStreamCreate(self, flags):
        self._device.queues[handle := next(self._device.handles)] = []
        return real.CUstream(handle)

    @_entry
    def cuStreamDestroy(self, stream):
        del self._device.queues[int(stream)]

    @_entry
    def cuStreamSynchronize(self, stream):
        self._device.drain(stream)

    @_entry
    def cuMemAlloc(self, size):
        memory = self._device.memory
        require(size > 0 and not self._device.recording, "an empty allocation, or one during a capture")
        if size + sum(block.size for block in memory.values()) > self._device.bytes:
            return real.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        # Freed addresses come back at once, as they may from the driver.
        address = next(address for address in itertools.count(1 << 44, 1 << 32) if address not in memory)
        memory[address] = np.full(size, POISON, np.uint8)
        return real.CUdeviceptr(address)

    @_entry
    def cuMemGetInfo(self):
        return OK, self._device.free_bytes(), self._device.bytes

    @_entry
    def cuMemFree(self, address):
        del self._device.memory[int(address)]

    @_entry
    def cuMemHostAlloc(self, size, flags):
        block = np.full(size, POISON, np.uint8)
        self._device.pinned[block.ctypes.data] = block
        return block.ctypes.data

    @_entry
    def cuMemFreeHost(self, address):
        del self._device.pinned[address]

    @_entry
    def cuMemsetD8Async(self, address, value, size, stream):
        target, alive = self._device.view(address, size)
        if value or size <= self._device.most_cleared:
            self._device.enqueue(stream, lambda: (alive(), target.fill(value)))

    @_entry
    def cuMemcpyHtoDAsync(self, device, host, size, stream):
        (target, alive), (source, held) = self._device.view(device, size), self._device.view(host, size, pinned=True)
        sent = source.tobytes()

        def work():
            alive(), held()
            require(source.tobytes() == sent, "pinned memory was rewritten before its copy ran")
            target[:] = source

        self._device.copied.append(size)
        self._device.enqueue(stream, work)

    @_entry
    def cuMemcpyDtoHAsync(self, host, device, size, stream):
        (source, alive), (target, held) = self._device.view(device, size), self._device.view(host, size, pinned=True)
        target.fill(POISON)  # what a read before synchronisation gets
        self._device.copied.append(size)
        self._device.enqueue(stream, lambda: (alive(), held(), np.copyto(target, source)))

    @_entry
    def cuMemcpy3DAsync(self, copy, stream):
        require(copy.Depth == 1 and min(copy.srcHeight, copy.dstHeight) >= copy.Height, "a copy of several layers")
        require(copy.srcMemoryType == copy.dstMemoryType == real.CUmemorytype.CU_MEMORYTYPE_DEVICE, "a host copy")
        width, height, sides = copy.WidthInBytes, copy.Height, []
        for address, pitch in ((copy.srcDevice, copy.srcPitch), (copy.dstDevice, copy.dstPitch)):
            require(0 < width <= pitch, "a row wider than its pitch")
            flat, alive = self._device.view(int(address), pitch * (height - 1) + width)
            sides += [np.lib.stride_tricks.as_strided(flat, (height, width), (pitch, 1)), alive]
        source, readable, target, writable = sides
        require(not np.shares_memory(source, target), "a copy onto itself")
        self._device.enqueue(stream, lambda: (readable(), writable(), np.copyto(target, source)))

    @_entry
    def cuModuleLoadData(self, code):
        require(code.startswith(b"\x7fELF") and not self._device.recording, "not machine code, or during a capture")
        self._device.modules.add(handle := next(self._device.handles))
        return real.CUmodule(handle)

    @_entry
    def cuModuleGetFunction(self, module, symbol):
        return real.CUfunction(self._device.emulator.find(symbol))

    @_entry
    def cuFuncSetAttribute(self, function, attribute, value):
        require(attribute.name.endswith("DYNAMIC_SHARED_SIZE_BYTES") and value <= 99 << 10, "more than some cards have")
        self._device.most_shared[int(function)] = value

    @_entry
    def cuModuleUnload(self, module):
        self._device.modules.remove(int(module))

    @_entry
    def cuLaunchKernelEx(self, config, function, arguments, extra):
        sizes = config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX, config.sharedMemBytes
        require(min(sizes[:4]) > 0 and max(sizes[1:3]) < 1 << 16, "a grid that is too large")
        require(sizes[4] <= self._device.most_shared.get(int(function), 48 << 10), "too much shared memory")
        require(not config.numAttrs or self._device.capability >= (9, 0), "this card cannot overlap kernels")
        if self._device.launches_fail:
            return (real.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,)
        argument = ctypes.c_void_p.from_address(arguments).value
        self._device.enqueue(
            config.hStream, self._device.emulator.work(int(function), sizes, argument, config.numAttrs)
        )

    @_entry
    def cuStreamBeginCapture(self, stream, mode):
        require(int(stream) not in self._device.recording, "a capture inside a capture")
        self._device.recording[int(stream)] = []

    @_entry
    def cuStreamEndCapture(self, stream):
        self._device.graphs[handle := next(self._device.handles)] = self._device.recording.pop(int(stream))
        return real.CUgraph(handle)

    @_entry
    def cuGraphInstantiate(self, graph, flags):
        self._device.graphs[handle := next(self._device.handles)] = self._device.graphs[int(graph)]
        return real.CUgraphExec(handle)

    @_entry
    def cuGraphLaunch(self, graph, stream):
        for work in self._device.graphs[int(graph)]:
            self._device.enqueue(stream, work)

    @_entry
    def cuGraphDestroy(self, graph):
        del self._device.graphs[int(graph)]

    @_entry
    def cuGraphExecDestroy(self, graph):
        del self._device.graphs[int(graph)]
