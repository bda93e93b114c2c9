"""Compiling graphs to TensorRT plans. The builder can crash, so it runs as this module in a process of its own."""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from seqdraft.bundle.cache import cache_folder, digest
from seqdraft.bundle.folder import describe_file
from seqdraft.bundle.staging import staged_file
from seqdraft.engines.gpu.driver import Gpu
from seqdraft.engines.tensorrt.plans import FUSES_FP16, RTX, Receipt, Recipe, TensorRTPlan, release
from seqdraft.errors import SeqdraftError
from seqdraft.extras import install_command

COMMAND = (sys.executable, "-P", "-m", "seqdraft.engines.tensorrt.child_process")
_BUILT = "seqdraft: built"  # the child prints this after each plan. TensorRT prints other lines too

BuildTask = tuple[str, str, Recipe]  # the graph's path, the plan's path, and the build settings


def compile_plans(
    plans: Sequence[TensorRTPlan], gpu: int, starting: Callable[[TensorRTPlan], None] = lambda _: None
) -> None:
    """Build each plan and put it in place. Plans that were finished before a failure are kept."""
    if not plans:
        return
    if not find_spec("polygraphy"):
        raise SeqdraftError(
            f"Building needs polygraphy. Run: {install_command(plans[0].recipe.library.split()[0].replace('_', '-'))}"
        )
    try:
        with ExitStack() as stack:
            plans[0].path.parent.mkdir(parents=True, exist_ok=True)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(".partial", ".", plans[0].path.parent)))
            tasks = [(str(plan.graph), str(folder / plan.path.name), plan.recipe) for plan in plans]
            (folder / "tasks.json").write_bytes(msgspec.json.encode(tasks))
            command = [*COMMAND, str(folder / "tasks.json"), str(gpu)]
            pipes: dict[str, Any] = {
                "stdin": subprocess.DEVNULL,
                "stdout": subprocess.PIPE,
                "stderr": subprocess.STDOUT,
            }
            child = stack.enter_context(subprocess.Popen(command, text=True, errors="replace", **pipes))
            stack.callback(child.kill)
            for plan in plans:
                starting(plan)
                _await(child, plan)
                install_plan(folder / plan.path.name, plan)
    except OSError as error:
        raise SeqdraftError(
            f"Could not write engines to {plans[0].path.parent}: {error.strerror or error}. "
            "Check the free space and the permissions there."
        ) from error


def _await(child: "subprocess.Popen[str]", plan: TensorRTPlan) -> None:
    assert child.stdout is not None
    messages = []
    for line in child.stdout:
        if line.rstrip().endswith(_BUILT):
            return
        # TensorRT-RTX complains of a missing driver and then builds without one, so that is never the cause.
        if line.strip() and not (plan.recipe.library.startswith(RTX) and "cudaError 35" in line):
            messages.append(line.strip())
    code = child.wait()
    how = f"crashed ({signal.strsignal(-code)})" if code < 0 else "failed"
    raise SeqdraftError(
        f"TensorRT's builder {how} on {plan.graph}. If memory ran out, lower --max-batch or --max-source; "
        "otherwise try another TensorRT release, or the device cuda."
        + "".join(f"\n  {line[:400]}" for line in messages[-6:])
    )


def install_plan(built: Path, plan: TensorRTPlan) -> None:
    receipt = msgspec.json.encode(Receipt(plan.recipe, describe_file(built)))
    built.replace(plan.path)
    with staged_file(plan.receipt) as staged:
        staged.write_bytes(msgspec.json.format(receipt) + b"\n")


def input_ranges(model: Any, recipe: Recipe) -> dict[str, list[tuple[int, ...]]]:
    """Each input's smallest, usual and largest shape, from the names of its dynamic dimensions."""
    ranges, shapes = recipe.profile.ranges(recipe.capacity), {}
    for value in model.graph.input:
        dimensions = value.type.tensor_type.shape.dim
        if unknown := [d.dim_param for d in dimensions if not d.dim_value and d.dim_param not in ranges]:
            raise SeqdraftError(f"The input {value.name} has a dimension {unknown[0]!r} that no profile covers.")
        shapes[value.name] = [tuple(d.dim_value or ranges[d.dim_param][end] for d in dimensions) for end in range(3)]
    return shapes


def compile_graph(graph: Path, recipe: Recipe) -> Any:
    """-> the plan, as a buffer"""
    from polygraphy import config

    config.USE_TENSORRT_RTX = rtx = recipe.library.startswith(RTX)  # read as the backend is imported
    from polygraphy.backend import trt as backend
    from polygraphy.logger import G_LOGGER

    from seqdraft.engines.tensorrt.adapt import adapted_model

    trt = import_module(recipe.library.split()[0])
    G_LOGGER.module_severity, G_LOGGER.colors = G_LOGGER.ERROR, False
    model = adapted_model(graph, recipe.capacity, half_masks=rtx or release(trt) >= FUSES_FP16)
    builder, network = backend.create_network(strongly_typed=True)  # so precision comes from the graph alone
    parser = trt.OnnxParser(network, backend.get_trt_logger())
    if not parser.parse(model.SerializeToString(), str(graph)):
        raise SeqdraftError("\n".join(str(parser.get_error(index)) for index in range(parser.num_errors)))
    for index in range(network.num_layers):
        layer = network.get_layer(index)
        if layer.type == trt.LayerType.ATTENTION_INPUT:  # no fused kernel takes fp32, or every head size
            layer.__class__ = trt.IAttentionInputLayer
            layer.attention.decomposable = True
    profile = backend.Profile()
    for name, shapes in input_ranges(model, recipe).items():
        profile.add(name, *shapes)
    timings = cache_folder() / "timings" / f"{digest(recipe.library, recipe.gpu, recipe.platform)}.cache"
    timings.parent.mkdir(parents=True, exist_ok=True)
    settings = backend.create_config(builder, network, tf32=False, profiles=[profile], load_timing_cache=str(timings))
    if rtx:
        settings.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # required for CUDA graph capture
    return backend.engine_bytes_from_network((builder, network, parser), settings, save_timing_cache=str(timings))


def main() -> None:
    tasks = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=list[BuildTask])
    try:
        # TensorRT times its kernels on the current GPU. TensorRT-RTX needs none.
        with nullcontext() if tasks[0][2].library.startswith(RTX) else Gpu(int(sys.argv[2]), "tensorrt"):
            for graph, output, recipe in tasks:
                Path(output).write_bytes(memoryview(compile_graph(Path(graph), recipe)))
                print(_BUILT, flush=True)
    except Exception as error:  # the parent shows the last lines, and a traceback would bury the cause
        print(error if isinstance(error, SeqdraftError) else repr(error), flush=True)
        sys.exit(1)


if __name__ == "__main__":
    main()
