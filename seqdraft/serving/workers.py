"""What each Ray worker opens, and what it asks Ray for. Replicas and Ray Data's workers are alike in this."""

import logging
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from seqdraft.bundle import drafters
from seqdraft.bundle.folder import drafter_folders
from seqdraft.engines.gpu.driver import driver_installed
from seqdraft.errors import Option, OptionError
from seqdraft.export.entry import find_bundle, open_bundle
from seqdraft.generator import Generator
from seqdraft.runtime.settings.options import whole_number
from seqdraft.serving.instance import is_private

log = logging.getLogger("seqdraft")


@dataclass(frozen=True)
class ModelToOpen:
    """The arguments of a `Generator`, to be sent to a worker."""

    model: str
    device: str = "auto"
    precision: str | None = None
    threads: int | None = None
    revision: str | None = None
    max_cache_bytes: int | None = None

    def __post_init__(self) -> None:
        whole_number("threads", self.threads)
        if ":" in self.device:
            raise OptionError(
                "Ray gives each worker its GPU, so ",
                Option("device"),
                f" cannot be {self.device}. "
                f"Use {self.device.partition(':')[0]}, and choose among GPUs with CUDA_VISIBLE_DEVICES.",
            )

    def exported(self) -> Self:
        """For workers on this machine: export once, here, where a wrong path or checkpoint fails at once."""
        bundle = open_bundle(self.model, self.precision, self.revision)
        return replace(self, model=str(bundle.path.resolve()), revision=None)

    def checked(self) -> Self:
        """As `exported`, and read the weights through: a server would give a damaged file's text for weeks."""
        exported = self.exported()
        (bundle := open_bundle(exported.model)).check_files(weights=True)
        for folder in drafter_folders(bundle.path):
            drafters.check_files(folder)
        return exported

    def suits_gpu(self) -> bool:
        """On this machine. Ray also counts Apple's, AMD's and Intel's GPUs, which no engine of ours runs on."""
        if not driver_installed():
            return False
        bundle = find_bundle(self.model, self.revision)
        return (self.precision or (bundle and bundle.manifest.precision)) != "int8"

    def open(self) -> Generator:
        return Generator(**asdict(self))


def place(model: ModelToOpen, workers: int, gpus: float | None) -> tuple[ModelToOpen, dict[str, float]]:
    """The model as each worker should open it, and the resources for Ray to reserve for one worker."""
    import ray

    if gpus is not None and not (0 <= gpus <= 1):
        raise OptionError(f"A worker uses at most one GPU, so its share must be from 0 to 1, not {gpus}.")
    have, private = ray.cluster_resources(), is_private()
    path = Path(model.model).expanduser()
    model = replace(model, model=str(path.resolve())) if path.exists() else model  # workers have another folder
    if gpus is None and model.device == "auto":
        gpus = int("GPU" in have and (model.suits_gpu() if private else _suits_cluster(model)))
    elif gpus is None:
        gpus = int(model.device != "cpu")
    if gpus and workers > have.get("GPU", 0) * math.floor(1 / gpus):
        lack = f"Ray has {have.get('GPU', 0):g} GPUs, too few to give {gpus:g} to each of {workers} workers."
        if private:
            raise OptionError(f"{lack} Use fewer workers, a smaller share of a GPU for each, or the device cpu.")
        log.warning("%s Waiting for the cluster to grow.", lack)
    # On a private instance the workers divide the cores. Elsewhere they take only what was asked for.
    threads = model.threads or (max(1, int(have["CPU"]) // workers) if private else 1)
    placed = replace(
        model,
        device="cpu" if model.device == "auto" and not gpus else model.device,  # keep off GPUs that are not ours
        threads=threads,
    )
    # Nobody competes for a private instance, and reserving all of it would leave Ray Data no core to read with.
    return placed, {"num_cpus": 0 if private else threads, "num_gpus": gpus}


def _suits_cluster(model: ModelToOpen) -> bool:
    """Ask a node that has a GPU, without waiting for that to be free."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    node = next(node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU"))
    there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
    return bool(ray.get(ray.remote(num_cpus=0, scheduling_strategy=there)(ModelToOpen.suits_gpu).remote(model)))
