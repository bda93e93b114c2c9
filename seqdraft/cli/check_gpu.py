"""`seqdraft check-gpu`: whether a card gives the right results, and how fast it is."""

import textwrap
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from seqdraft.bundle.folder import Bundle
from seqdraft.cli.comparison import counts, entries
from seqdraft.cli.flags import InputFlags, loading, panel, reading, typed
from seqdraft.cli.inputs import recordings
from seqdraft.engines.gpu.driver import Gpu
from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.export.entry import find_bundle, open_bundle
from seqdraft.lines import Line
from seqdraft.runtime.text.tokenizer import Text

if TYPE_CHECKING:
    from seqdraft.evaluation.gpu.job import CheckSettings, Finding

checking = panel("Checks")
VERDICTS = {True: "passed: ", False: "FAILED: ", None: ""}
OTHER_DEVICES = ("cuda-portable", "tensorrt")
RANDOM = (
    "The weights are random. Times hold for a model of this size, except the twin's, since close scores are commoner."
)


def command(
    model: Annotated[
        str | None, Argument(help="A bundle, a checkpoint folder or a Hub id. By default t5-small.", show_default=False)
    ] = None,
    random: Annotated[
        str | None, loading("Random weights instead, as t5-small, flan-t5-base, bart-large or tiny.", metavar="SIZE")
    ] = None,
    precision: Annotated[str | None, loading("fp16 or bf16. By default fp16, or a bf16 bundle's own.")] = None,
    checkpoint: Annotated[str | None, loading("The bundle's checkpoint, if it has moved since export.")] = None,
    gpu: Annotated[int, loading("The card's index.", min=0)] = 0,
    file: Annotated[
        Path | None, reading("One item a line, or for speech a recording or a folder.", "--input", "-i")
    ] = None,
    field: Annotated[str | None, reading("The field of JSON Lines to read.")] = None,
    encoding: Annotated[str | None, reading("The input's encoding. By default UTF-8, or its BOM's.")] = None,
    limit: Annotated[
        int, reading("Use only the first N lines that have text, or recordings.", min=1, metavar="N")
    ] = 64,
    prefix: Annotated[str | None, reading("Text put before each source. By default the bundle's.")] = None,
    max_new_tokens: Annotated[int, checking("The most tokens in an output.", min=2)] = 64,
    batch_size: Annotated[str, checking("The batch sizes to time.", metavar="LIST")] = "1,32",
    only: Annotated[
        str | None, checking("Of scores, bits, outputs, steps, encoder, calls, twin.", metavar="LIST")
    ] = None,
    also: Annotated[str | None, checking("Further devices: cuda-portable, tensorrt.", metavar="LIST")] = None,
    timeout: Annotated[int, checking("Seconds after which a part counts as hung.", min=1)] = 900,
) -> None:
    """Check that your GPU gives the right results, and time our kernels beside the ONNX graphs and CTranslate2."""
    from seqdraft.evaluation.gpu import samples
    from seqdraft.evaluation.gpu.check import PARTS, findings
    from seqdraft.evaluation.gpu.job import CheckSettings

    parts, others = _among("--only", only, PARTS) or PARTS, _among("--also", also, OTHER_DEVICES)
    sizes, prefix = tuple(counts("batch_size", [batch_size])), prefix and typed("prefix", prefix)
    if model and random:
        raise OptionError("Name a model or pass --random, not both.")
    if precision not in (None, "fp16", "bf16"):
        raise OptionError(f"--precision takes fp16 or bf16, not {precision!r}. fp32 is checked beside either.")
    if file and not file.expanduser().exists() and str(file) != "-":
        raise OptionError(f"{file} does not exist. Check the path after --input.")
    if not (model or random) and prefix is None:
        prefix = samples.PREFIX

    with closing(_card(gpu)) as card:  # before anything is downloaded
        print(f"GPU {gpu}: {card.name}, with a driver for {card.version}", flush=True)
        half, full = _bundles(str(samples.random_checkpoint(random)) if random else model or samples.MODEL, precision)
        job = CheckSettings(half, full, gpu, (), prefix, max_new_tokens, sizes, checkpoint, others)
        job = _with_inputs(job, InputFlags(file, field, encoding), limit)
        name = f"random weights of {random}'s size" if random else model or samples.MODEL
        print(f"Model: {name}, in {Bundle.open(half).manifest.precision}\nThe goals are for fp16 on an H100.")
        print(textwrap.fill(RANDOM, 80) + "\n" if random else "", flush=True)
        failed = 0
        for title, finding in findings(job, card, parts, timeout):
            print(_shown(title, finding), flush=True)
            failed += finding.passed is False
    if failed:
        raise SeqdraftError(
            f"{failed} of the checks failed. Do not deploy a device and precision that are marked FAILED."
        )
    print("\nNothing failed.")


def _with_inputs(job: "CheckSettings", source: InputFlags, limit: int) -> "CheckSettings":
    """The user's inputs, checked, or else the built-in sentences or sounds."""
    from seqdraft.evaluation.gpu import samples
    from seqdraft.evaluation.gpu.job import is_speech

    if is_speech(bundle := Bundle.open(job.half)):
        if job.prefix:
            raise OptionError("--prefix does not apply to speech. Leave it out.")
        return replace(
            job, texts=tuple(islice(map(str, recordings((), source)) if source.input else samples.sounds(), limit))
        )
    given = source.lines() if source.input else (Line(*pair) for pair in enumerate(samples.SENTENCES, 1))
    lines = list(islice((line for line in given if not line.blank), limit))
    job = replace(job, texts=tuple(line.text for line in lines))
    with source.numbering(lines):
        job.workload(job.half).sources(Text(bundle))
    return job


def _among(name: str, given: str | None, known: tuple[str, ...]) -> tuple[str, ...]:
    words = entries([given or ""])
    if given is not None and not (words and set(words) <= set(known)):
        raise OptionError(f"{name} takes some of {', '.join(known)}, with commas, not {given!r}.")
    return tuple(words)


def _card(index: int) -> Gpu:
    try:
        return Gpu(index, "cuda")
    except SeqdraftError as error:
        raise SeqdraftError(f"There is no GPU to check. {error}") from error


def _bundles(model: str, precision: str | None) -> tuple[str, str | None]:
    """-> the model's folder in half precision, and in fp32 if that can be had"""
    stored = found.manifest.precision if (found := find_bundle(model)) else "fp32"
    if stored == "int8":
        raise OptionError("int8 bundles run only on the CPU. Give the checkpoint, or a bundle in fp32, fp16 or bf16.")
    first = open_bundle(model)
    half = open_bundle(first.path, precision or ("fp16" if stored == "fp32" else stored))
    return str(half.path), str(first.path) if stored == "fp32" else None


def _shown(title: str, finding: "Finding") -> str:
    head, _, tables = finding.text.partition("\n")
    line = textwrap.fill(
        f"{title}: {VERDICTS[finding.passed]}{head}", 80, subsequent_indent="  ", break_on_hyphens=False
    )
    return f"\n{line}\n{tables}" if tables else line
