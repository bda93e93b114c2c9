"""What each Ray worker opens, and what it asks Ray for. Replicas and Ray Data's workers are alike in this."""

import logging
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from seqdraft.errors import OptionError
from seqdraft.export.entry import open_bundle
from seqdraft.generator import Generator
from seqdraft.runtime.request.options import whole_number
from seqdraft.serving.instance import is_private

log = logging.getLogger("seqdraft")


@dataclass(frozen=True)
class Model:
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
                f"Ray gives each worker its GPU, so the device cannot be {self.device}. "
                f"Use {self.device.partition(':')[0]}, and choose among GPUs with CUDA_VISIBLE_DEVICES."
            )

    def exported(self) -> Self:
        """For workers on this machine: export once, here, where a wrong path or checkpoint fails at once."""
        bundle = open_bundle(self.model, self.precision, self.revision)
        return replace(self, model=str(bundle.path.resolve()), revision=None)

    def open(self) -> Generator:
        return Generator(**asdict(self))


def place(model: Model, workers: int, gpus: float | None) -> tuple[Model, dict[str, float]]:
    """The model as each worker should open it, and the resources for Ray to reserve for one worker."""
    import ray

    if gpus is not None and not (0 <= gpus <= 1):
        raise OptionError(f"A worker uses at most one GPU, so its share must be from 0 to 1, not {gpus}.")
    have, private = ray.cluster_resources(), is_private()
    if gpus is None:
        gpus = int(model.device != "cpu" and (model.device != "auto" or "GPU" in have))
    if gpus and workers > have.get("GPU", 0) * math.floor(1 / gpus):
        lack = f"Ray has {have.get('GPU', 0):g} GPUs, too few to give {gpus:g} to each of {workers} workers."
        if private:
            raise OptionError(f"{lack} Use fewer workers, a smaller share of a GPU for each, or the device cpu.")
        log.warning("%s Waiting for the cluster to grow.", lack)
    # On a private instance the workers divide the cores. Elsewhere they take only what was asked for.
    threads = model.threads or (max(1, int(have["CPU"]) // workers) if private else 1)
    path = Path(model.model).expanduser()
    placed = replace(
        model,
        model=str(path.resolve()) if path.exists() else model.model,  # workers have another working folder
        device="cpu" if model.device == "auto" and not gpus else model.device,  # keep off GPUs that are not ours
        threads=threads,
    )
    # Nobody competes for a private instance, and reserving all of it would leave Ray Data no core to read with.
    return placed, {"num_cpus": 0 if private else threads, "num_gpus": gpus}
