"""Flags that several commands share. A command takes a whole group as one parameter."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from seqdraft.generator import Generator


@dataclass
class ModelFlags:
    model: Annotated[str, Argument(help="A bundle, a checkpoint folder or a Hub id.", show_default=False)]
    device: Annotated[str, Option(help="auto, cpu, cuda or tensorrt, with an index as in cuda:1.")] = "auto"
    precision: Annotated[str | None, Option(help="fp32, fp16, bf16 or int8. By default the bundle's.")] = None
    threads: Annotated[int | None, Option(help="CPU threads. By default one for each core.")] = None
    revision: Annotated[str | None, Option(help="A branch, tag or commit of a Hub model.")] = None
    max_cache_bytes: Annotated[int | None, Option(help="A cap on the attention caches, and so on the batch.")] = None

    def open(self) -> Generator:
        return Generator(**asdict(self))


@dataclass
class InputFlags:
    input: Annotated[Path | None, Option("--input", "-i", help="One item a line. By default standard input.")] = None
    field: Annotated[str | None, Option(help="Read JSON Lines, and take the text from this field.")] = None
    encoding: Annotated[str | None, Option(help="The input's encoding. By default UTF-8, or its BOM's.")] = None


@dataclass
class DecodingFlags:
    prefix: Annotated[str, Option(help="Text put before each source, such as a task prefix.")] = ""
    block_size: Annotated[int | None, Option(help="Tokens drafted in a step. By default it adapts.")] = None
    batch_size: Annotated[int | None, Option(help="Inputs decoded together.")] = None
    max_new_tokens: Annotated[int | None, Option(help="The most tokens in an output.")] = None
    truncate: Annotated[int | None, Option(help="Cut longer sources to this many tokens.")] = None

    def options(self) -> dict[str, Any]:
        """The keyword arguments for `Generator.generate` that were given."""
        return {name: value for name, value in asdict(self).items() if value is not None}


def flatten(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each field of a dataclass parameter as a flag, and hand the command the dataclass."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def flat(**flags: Any) -> None:
        built = {
            name: group(**{field: flags.pop(field) for field in inspect.signature(group).parameters})
            for name, group in groups.items()
        }
        command(**built, **flags)

    flat.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat
