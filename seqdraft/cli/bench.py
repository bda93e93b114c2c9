"""`seqdraft bench`: speed, memory and agreement of each drafter, beside other libraries."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from seqdraft.bundle.staging import staged_file
from seqdraft.cli.bench_run import Run
from seqdraft.cli.comparison import (
    BenchFlags,
    ModelsFlags,
    TimedFlags,
    comparing,
    load,
    milliseconds,
)
from seqdraft.cli.flags import InputFlags
from seqdraft.cli.recordings import Files
from seqdraft.cli.transcribe import SpeechFlags
from seqdraft.errors import OptionError, SeqdraftError


def command(
    model: ModelsFlags,
    source: InputFlags,
    comparison: BenchFlags,
    decoding: TimedFlags,
    listening: SpeechFlags,
    files: Files = None,
    url: Annotated[str | None, load("Time this running server. Its key is read from SEQDRAFT_API_KEY.")] = None,
    max_latency: Annotated[str | None, load("Advise within this p99, as 250ms or 1.5s.", metavar="MS")] = None,
    json_file: Annotated[Path | None, comparing("Write every figure to this file.", "--json")] = None,
    plot: Annotated[Path | None, comparing("Draw the results in this .png, .svg or .pdf file.")] = None,
) -> None:
    """Time devices, precisions, batch sizes and drafters on your own file, and say what to deploy."""
    from seqdraft.evaluation.choice import choose
    from seqdraft.evaluation.plot import draw, plot_format
    from seqdraft.evaluation.table import render

    kind, limit = plot_format(plot) if plot else "", milliseconds(max_latency)
    _check_outputs([json_file, plot], [source.input, *(comparison.references or ()), *(files or ())])
    run = Run(model, source, comparison, decoding, listening, files)
    report = run.here() if url is None else run.at(url)
    report.max_latency_ms = limit
    report.choices = choose(report.systems, run.beams, run.command_for, limit)
    print(render(report), flush=True)
    if json_file:
        with _writing(json_file) as staged:
            staged.write_text(json.dumps(asdict(report), indent=2) + "\n")
    if plot:
        with _writing(plot) as staged:
            draw(report, staged, kind)


def _check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Find out now, and not after the run, that a result cannot be saved."""
    taken = {path.expanduser().resolve() for path in inputs if path}
    for path in (path.expanduser() for path in outputs if path):
        if path.resolve() in taken:
            raise OptionError(f"{path} is named twice, and would be overwritten. Choose another file.")
        if (path.exists() and not path.is_file()) or not os.access(path.resolve().parent, os.W_OK):
            raise SeqdraftError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")
        taken.add(path.resolve())


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    try:
        with staged_file(path.expanduser()) as staged:
            yield staged
    except OSError as error:
        raise SeqdraftError(f"Could not write {path}: {error.strerror or error}. Choose another place.") from error
