"""`seqdraft info`."""

import json
from collections.abc import Iterator
from typing import Annotated

from rich.filesize import decimal
from typer import Argument, Option

from seqdraft.bundle import drafters
from seqdraft.bundle.folder import ENGINES, Bundle, drafter_folders
from seqdraft.cli.console import counted
from seqdraft.cli.results import printable
from seqdraft.engines.fused.cpu import coverage as cpu_coverage
from seqdraft.engines.fused.cuda import coverage
from seqdraft.errors import SeqdraftError
from seqdraft.export.entry import find_bundle
from seqdraft.speech.vocabulary import TICK

LISTED = 12  # language codes
WIDEST = 60  # characters of one setting, since a list of banned words can be very long


def command(
    bundle: Annotated[str, Argument(help="A bundle's folder or Hub id.", show_default=False)],
    check: Annotated[bool, Option("--check", help="Check every file's checksum, the weights' too.")] = False,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of a Hub bundle.")] = None,
) -> None:
    """Describe a bundle, without loading its model."""
    if (found := find_bundle(bundle, revision)) is None:
        raise SeqdraftError(f"{bundle} is not a bundle. Make one from a checkpoint with `seqdraft export`.")
    for name, value in _facts(found):
        print(f"{name + ':':12}{printable(value)}", flush=True)
    if check:
        found.check_weights()
        count = len(found.manifest.files)
        count += sum(len(drafters.check_files(folder).files) for folder in drafter_folders(found.path))
        print(f"{'Checked:':12}{counted(count, 'file')}, and all match their checksums")


def _facts(bundle: Bundle) -> Iterator[tuple[str, str]]:
    manifest = bundle.manifest
    origin, model, most = manifest.origin, manifest.architecture, manifest.capacity
    size = sum(file.stat().st_size for file in bundle.path.rglob("*") if file.is_file())
    yield "Bundle", f"{bundle.path} ({decimal(size)}, format {manifest.format_version})"
    yield "Source", origin.model + (f", revision {origin.revision}" if origin.revision else "")
    yield "Licence", origin.licence or "not recorded"
    layers = f"{model.encoder.layers} encoder and {model.decoder.layers} decoder layers"
    yield "Model", f"{model.family}, {layers}, width {model.width:,}, vocabulary {model.decoder.vocab_size:,}"
    yield "Precision", manifest.precision
    reads = f"windows of {most.source * TICK:g} s" if model.audio else f"sources of {most.source:,} tokens"
    yield "Limits", f"{reads}, outputs of {most.output:,}, drafts of {most.block:,}"
    yield "Prefix", json.dumps(manifest.prefix, ensure_ascii=False) if manifest.prefix else "none"
    first_names = {token: name for name, token in reversed(manifest.text.languages.items())}
    if codes := [name for name, token in manifest.text.languages.items() if first_names[token] == name]:
        yield "Languages", ", ".join(codes[:LISTED]) + f" and {len(codes) - LISTED} more" * (len(codes) > LISTED)
    settings = (f"{name}={json.dumps(value)}" for name, value in manifest.generation.items())
    yield "Settings", ", ".join(text if len(text) <= WIDEST else f"{text[:WIDEST]}..." for text in settings)
    twin = ["twin"] * (manifest.precision == "fp32")
    yield "Drafters", ", ".join(["input", *(folder.name for folder in drafter_folders(bundle.path)), *twin])
    if manifest.precision != "bf16":
        yield "On cpu", cpu_coverage.describe(bundle)
    if manifest.precision != "int8":
        yield "On cuda", coverage.describe(bundle)
    if built := sorted(path.name for path in (bundle.path / ENGINES).glob("*")):
        yield "Engines", ", ".join(built)
