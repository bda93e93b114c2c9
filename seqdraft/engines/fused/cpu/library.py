"""The compiled kernels, as kernels/library.h declares them. ctypes releases the GIL for every call."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p
from functools import cache
from itertools import count, takewhile

from seqdraft.engines.fused.cpu import build
from seqdraft.errors import SeqdraftError

SIGNATURES = {  # the result, and then the arguments
    "seqdraft_set": (c_char_p, c_int),
    "seqdraft_open": (c_void_p, c_int, c_int),
    "seqdraft_close": (None, c_void_p),
    "seqdraft_run": (c_int, c_void_p, c_char_p, c_void_p, c_char_p),
    "seqdraft_cancel": (None, c_void_p, c_bool),
    "seqdraft_trim": (None, c_void_p),
    "seqdraft_pack": (None, c_void_p, c_int64, c_int64, c_int64, c_bool, c_void_p, c_void_p),
    "seqdraft_pack_floats": (None, c_void_p, c_int64, c_int64, c_int64, c_bool, c_void_p),
    "seqdraft_narrow": (c_bool, c_void_p, c_int64, c_int64, c_void_p),
}


@cache
def kernels() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(build.library()))
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (build.BuildError, OSError, AttributeError) as error:
        raise SeqdraftError(
            f"The CPU's kernels do not load: {error}\n"
            "Install seqdraft again, or use the device cpu-onnx, which runs without these kernels. "
            "To work on a checkout, install it with `pip install -e '.[dev]'`."
        ) from error
    return library


@cache
def instruction_sets() -> tuple[str, ...]:
    """The kernels' instruction sets that this processor supports, best first."""
    names = takewhile(bool, map(kernels().seqdraft_set, count())) if build.architecture() else ()
    return tuple(name.decode() for name in names)
