"""`seqdraft build`."""

from typing import Annotated

from typer import Argument, Option

from seqdraft.engines.tensorrt.build import build_engines
from seqdraft.export.entry import find_bundle


def command(
    bundle: Annotated[str, Argument(help="A bundle from `seqdraft export`, or its Hub id.", show_default=False)],
    max_batch: Annotated[int | None, Option(help="The most rows in a batch. By default 32.")] = None,
    max_source: Annotated[int | None, Option(help="The most tokens in a source. By default the bundle's.")] = None,
    max_block: Annotated[int | None, Option(help="The most tokens in a draft. By default the bundle's.")] = None,
    max_edits: Annotated[
        int | None, Option(help="The most banned or penalised ids a position. By default 1024.")
    ] = None,
    opt_batch: Annotated[int | None, Option(help="The batch to tune for. By default 4.")] = None,
    opt_source: Annotated[int | None, Option(help="The source length to tune for. By default 128.")] = None,
    opt_block: Annotated[int | None, Option(help="The draft length to tune for. By default 8.")] = None,
    gpu: Annotated[int, Option(help="The index of the GPU to build for.")] = 0,
    force: Annotated[bool, Option("--force", help="Build even the engines that are up to date.")] = False,
) -> None:
    """Compile a bundle's graphs to TensorRT engines."""
    found = find_bundle(bundle)
    build_engines(
        found.path if found else bundle,
        max_batch=max_batch,
        max_source=max_source,
        max_block=max_block,
        max_edits=max_edits,
        opt_batch=opt_batch,
        opt_source=opt_source,
        opt_block=opt_block,
        gpu=gpu,
        force=force,
    )
