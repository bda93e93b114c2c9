"""Compiling a bundle's graphs to TensorRT engines, ahead of time."""

import logging
import os
from pathlib import Path

from seqdraft.bundle.cache import lock
from seqdraft.bundle.drafters import portable_graphs
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import GRAPH_VERSION
from seqdraft.engines import check_gpu_precision
from seqdraft.engines.gpu.driver import Gpu
from seqdraft.engines.tensorrt import plans
from seqdraft.engines.tensorrt.child_process import compile_plans
from seqdraft.errors import OptionError, SeqdraftError

log = logging.getLogger("seqdraft")


def build_engines(
    bundle: str | os.PathLike[str],
    *,
    max_batch: int | None = None,
    max_source: int | None = None,
    max_block: int | None = None,
    max_edits: int | None = None,
    opt_batch: int | None = None,
    opt_source: int | None = None,
    opt_block: int | None = None,
    gpu: int = 0,
    force: bool = False,
) -> list[Path]:
    """Compile every graph of a bundle, its drafters' included, into its `engines` folder, and return the files.

    The engines take sizes from 1 to each `max` and are tuned for each `opt`. Engines that are up to date
    are kept unless `force` is set.
    """
    opened = Bundle.open(bundle)
    check_gpu_precision(opened)
    if opened.manifest.graph_version != GRAPH_VERSION:
        raise SeqdraftError(f"{bundle} has another release's graphs. Renew them: seqdraft export {bundle} -o {bundle}")
    if type(gpu) is not int or gpu < 0:
        raise OptionError(f"gpu must be a GPU's index, from 0, not {gpu!r}.")
    profile = plans.choose_profile(
        opened.manifest.capacity,
        max_batch=max_batch,
        max_source=max_source,
        max_block=max_block,
        max_edits=max_edits,
        opt_batch=opt_batch,
        opt_source=opt_source,
        opt_block=opt_block,
    )
    library = plans.load_library()
    target = plans.ANY_GPU if library.__name__ == plans.RTX else _gpu_name(gpu)
    opened.check_weights()  # each plan's receipt records the weights' checksum
    graphs = portable_graphs(opened)
    with lock(opened.path.resolve(), "build"):
        wanted = [plans.plan_for(opened, graph.path, profile, library, target) for graph in graphs]
        stale = [plan for plan in wanted if force or plan.problem()]

        def report(plan: plans.TensorRTPlan) -> None:
            place = f"{stale.index(plan) + 1}/{len(stale)}"
            log.info("[%s] Building %s with %s for %s", place, plan.path.name, plan.recipe.library, target)

        compile_plans(stale, gpu, report)
    log.info("%d built and %d already up to date in %s", len(stale), len(wanted) - len(stale), wanted[0].path.parent)
    return [plan.path for plan in wanted]


def _gpu_name(index: int) -> str:
    gpu = Gpu(index, "tensorrt")
    gpu.close()
    return gpu.name
