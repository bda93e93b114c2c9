"""`seqdraft export`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from rich.filesize import decimal
from typer import Argument, Option

from seqdraft.bundle.folder import Bundle
from seqdraft.cli.console import console
from seqdraft.cli.flags import panel
from seqdraft.export.entry import export_bundle

source, capacity = panel("Checkpoint"), panel("Capacity")
fairseq = panel("fairseq (by default, the files beside the .pt)")


@dataclass
class ExportFlags:
    """The options of `export_bundle`."""

    precision: Annotated[str | None, Option(help="fp32, fp16, bf16 or int8. By default fp32, or the bundle's.")] = None
    drafter: Annotated[list[Path] | None, Option(help="A trained drafter's folder or .pt file. Repeatable.")] = None
    prefix: Annotated[str | None, Option(help="Text to put before each input, unless a call gives its own.")] = None
    revision: Annotated[str | None, source("A branch, tag or commit of a Hub model.")] = None
    base: Annotated[str | None, source("A LoRA adapter's base model, in place of the one that it names.")] = None
    max_source: Annotated[int | None, capacity("The most tokens in a source.")] = None
    max_output: Annotated[int | None, capacity("The most tokens in an output.")] = None
    max_block: Annotated[int | None, capacity("The most tokens in one draft.")] = None
    source_dict: Annotated[Path | None, fairseq("The source dictionary, such as dict.en.txt.")] = None
    target_dict: Annotated[Path | None, fairseq("The target dictionary, such as dict.de.txt.")] = None
    bpe_codes: Annotated[str | None, fairseq("The file of BPE codes, or none if the text is already split.")] = None


def command(
    model: Annotated[str, Argument(help="A checkpoint folder, a Hub id, a fairseq .pt file or a bundle.")],
    output: Annotated[Path, Option("--output", "-o", help="The bundle's folder. Only a bundle is ever replaced.")],
    options: ExportFlags,
) -> None:
    """Write a checkpoint as a bundle: a folder that runs without it, on any machine."""
    given = asdict(options)
    folder = output.expanduser().resolve()  # now, since the working folder may be the one that is replaced
    path = export_bundle(model, folder, drafters=given.pop("drafter") or (), **given)
    manifest = Bundle.open(path).manifest
    size, most = sum(file.stat().st_size for file in path.rglob("*") if file.is_file()), manifest.capacity
    console.print(
        f"Wrote {output}: {manifest.architecture.family}, {manifest.precision}, {decimal(size)}. "
        f"It takes sources of {most.source:,} tokens, outputs of {most.output:,} and drafts of {most.block:,}."
    )
