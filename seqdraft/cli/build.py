"""`seqdraft build`."""

from dataclasses import asdict, dataclass
from typing import Annotated

from typer import Argument, Option

from seqdraft.engines.tensorrt.build import build_engines
from seqdraft.export.entry import find_bundle


@dataclass
class BuildFlags:
    """The options of `build_engines`."""

    max_batch: Annotated[int | None, Option(help="The most rows in a batch. By default 32.")] = None
    max_source: Annotated[int | None, Option(help="The most tokens in a source. By default the bundle's.")] = None
    max_block: Annotated[int | None, Option(help="The most tokens in a draft. By default the bundle's.")] = None
    max_edits: Annotated[int | None, Option(help="The most banned or penalised ids a position. By default 1024.")] = (
        None
    )
    opt_batch: Annotated[int | None, Option(help="The batch to tune for. By default 4.")] = None
    opt_source: Annotated[int | None, Option(help="The source length to tune for. By default 128.")] = None
    opt_block: Annotated[int | None, Option(help="The draft length to tune for. By default 8.")] = None
    gpu: Annotated[int, Option(help="The index of the GPU to build for.")] = 0
    force: Annotated[bool, Option("--force", help="Build even the engines that are up to date.")] = False


def command(
    bundle: Annotated[str, Argument(help="A bundle from `seqdraft export`, or its Hub id.", show_default=False)],
    options: BuildFlags,
) -> None:
    """Compile a bundle's graphs to TensorRT engines."""
    found = find_bundle(bundle)
    build_engines(found.path if found else bundle, **asdict(options))
