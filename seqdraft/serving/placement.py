"""Dividing this machine's cores and GPUs among replicas."""

import ctypes
import math
import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from seqdraft.engines.gpu.driver import driver_installed
from seqdraft.engines.host import available_cores
from seqdraft.errors import OptionError
from seqdraft.serving.config import ModelToOpen


class Placement(NamedTuple):
    models: Mapping[str, ModelToOpen]
    gpu: str | None  # the replica's CUDA_VISIBLE_DEVICES


def place_replicas(models: Mapping[str, ModelToOpen], replicas: int, share: float | None) -> list[Placement]:
    """`share` is each replica's part of a GPU. By default it has a whole one, if a model can use that."""
    for model in models.values():
        model.check_no_gpu_index()
    named = any(model.device != "auto" and not model.device.startswith("cpu") for model in models.values())
    suited = any(model.device == "auto" and model.suits_gpu() for model in models.values())
    gpus = visible_gpus() if named or suited or share else []
    share = float(named or bool(gpus)) if share is None else share
    on_each = math.floor(1 / share) if share else 0
    if share and replicas > len(gpus) * on_each:
        raise OptionError(
            f"This machine has {len(gpus)} GPUs, too few to give {share:g} to each of {replicas} replicas. "
            "Use fewer replicas, a smaller share of a GPU for each, or the device cpu."
        )
    threads = max(1, available_cores() // replicas)
    placed = {name: model.placed(threads, gpu=bool(share)) for name, model in models.items()}
    return [Placement(placed, gpus[rank // on_each] if share else None) for rank in range(replicas)]


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. Counting makes no context, so this process takes no memory on any."""
    if not driver_installed():
        return []
    driver, count = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[: count.value] if listed else [str(index) for index in range(count.value)]
