"""What each Ray worker asks Ray for. Replicas and Ray Data's workers are alike in this."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from seqdraft.errors import OptionError
from seqdraft.serving.cluster.instance import is_private
from seqdraft.serving.config import ModelToOpen

log = logging.getLogger("seqdraft")


def place(
    models: Sequence[ModelToOpen], workers: int, gpus: float | None
) -> tuple[list[ModelToOpen], dict[str, float]]:
    """The models as each worker should open them, and the resources for Ray to reserve for one worker.

    They all name the same device and threads.
    """
    import ray

    if gpus is not None and not (0 <= gpus <= 1):
        raise OptionError(f"A worker uses at most one GPU, so its share must be from 0 to 1, not {gpus}.")
    have, private = ray.cluster_resources(), is_private()
    models = list(map(_by_absolute_path, models))
    models[0].check_no_gpu_index()
    if gpus is None and models[0].device == "auto":
        gpus = int("GPU" in have and any(map(ModelToOpen.suits_gpu if private else _suits_cluster, models)))
    elif gpus is None:
        gpus = int(not models[0].device.startswith("cpu"))
    if gpus and workers > have.get("GPU", 0) * math.floor(1 / gpus):
        lack = f"Ray has {have.get('GPU', 0):g} GPUs, too few to give {gpus:g} to each of {workers} workers."
        if private:
            raise OptionError(f"{lack} Use fewer workers, a smaller share of a GPU for each, or the device cpu.")
        log.warning("%s Waiting for the cluster to grow.", lack)
    # On a private instance the workers divide the cores. Elsewhere they take only what was asked for.
    threads = models[0].threads or (max(1, int(have["CPU"]) // workers) if private else 1)
    placed = [model.placed(threads, gpu=bool(gpus)) for model in models]
    # Nobody competes for a private instance, and reserving all of it would leave Ray Data no core to read with.
    return placed, {"num_cpus": 0 if private else threads, "num_gpus": gpus}


def _by_absolute_path(model: ModelToOpen) -> ModelToOpen:
    """Workers run in another folder."""
    path = Path(model.model).expanduser()
    return replace(model, model=str(path.resolve())) if path.exists() else model


def _suits_cluster(model: ModelToOpen) -> bool:
    """Ask a node that has a GPU, without waiting for that to be free."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    node = next(node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU"))
    there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
    return bool(ray.get(ray.remote(num_cpus=0, scheduling_strategy=there)(ModelToOpen.suits_gpu).remote(model)))
