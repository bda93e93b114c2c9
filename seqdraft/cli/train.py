"""`seqdraft train`"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument

from seqdraft.bundle.folder import Bundle
from seqdraft.cli.console import console
from seqdraft.cli.flags import InputFlags, loading, panel
from seqdraft.cli.inputs import Files, recordings, refuse_for_text
from seqdraft.errors import InputError
from seqdraft.lines import line_error
from seqdraft.training import train_drafter

CLEAR_GAIN = 1.03  # a smaller speedup is within the noise of a short timing

drafter, budget, targets = panel("Drafter"), panel("Training"), panel("Distillation")


@dataclass
class TrainingFlags:
    """The options of `train_drafter`."""

    size: Annotated[str, drafter("small for a CPU; base or paper for a GPU.")] = "small"
    own_encoder: Annotated[bool, drafter("Give it an encoder, starting from the model's.", "--own-encoder")] = False
    fine_tune: Annotated[
        Path | None,
        drafter("Tune the model with blockwise heads, which changes its output, and write it here.", metavar="FOLDER"),
    ] = None
    minutes: Annotated[float | None, budget("By the clock, after distilling. 10 unless --steps is given.")] = None
    steps: Annotated[int | None, budget("Updates to train for. Unlike --minutes, it repeats exactly.")] = None
    seed: Annotated[int, budget("Seeds the weights and the order of the lines.")] = 0
    prefix: Annotated[str | None, targets("Text put before each source. By default the bundle's.")] = None
    max_new_tokens: Annotated[int | None, targets("The most tokens in an output.")] = None
    truncate: Annotated[int | None, targets("Cut longer sources to this many tokens.")] = None
    src_lang: Annotated[str | None, targets("The source's language code, for a multilingual model.")] = None
    tgt_lang: Annotated[str | None, targets("The output's language code, for a multilingual model.")] = None
    language: Annotated[str | None, targets("For speech: what is spoken. By default it is detected.")] = None
    task: Annotated[str | None, targets("For speech: transcribe or translate.")] = None
    timestamps: Annotated[bool, targets("For speech: with times.", "--timestamps/--no-timestamps")] = True
    unset: Annotated[list[str] | None, targets("A setting of the checkpoint to turn off. Repeatable.")] = None
    device: Annotated[str, loading("auto, cpu or cuda, with an index as in cuda:1.")] = "auto"
    threads: Annotated[int | None, loading("CPU threads. By default one for each core.")] = None


def command(
    bundle: Annotated[Path, Argument(help="The bundle to add the drafter to.", show_default=False)],
    kind: Annotated[str, drafter("ar (the fastest), nar or blockwise.", show_default=False)],
    inputs: InputFlags,
    options: TrainingFlags,
    files: Files = None,
) -> None:
    """Train a drafter on the model's own outputs for some sources, and add it to a bundle."""
    sources: Iterable[Path | str]
    manifest = Bundle.open(bundle).manifest
    if manifest.architecture.task == "speech":
        sources, unit = recordings(files, inputs), "windows"
    else:
        refuse_for_text(files, {})
        sources, unit = (line.text for line in inputs.lines()), "lines"
    given = asdict(options)
    try:
        result = train_drafter(bundle, kind, sources, unset=given.pop("unset") or (), **given)
    except InputError as error:
        raise line_error(inputs.input, error.index + 1, *error.parts) from error
    console.print(
        f"Wrote {result.checkpoint} after {result.minutes:.1f} min and {result.steps:,} steps: "
        f"{result.tokens_per_step:.2f} tokens per step on held-out {unit}."
    )
    if result.speedup is not None:
        verdict = "pays" if result.speedup >= CLEAR_GAIN else "does not pay"
        console.print(
            f"The drafter {verdict} on this machine in {manifest.precision}: "
            f"{result.speedup:.2f} times the speed of no drafter, at batch 1."
        )
    if options.fine_tune:
        console.print(f"{result.bundle} is a new model, whose output differs from that of {bundle}.")
