"""The flags of `bench` and `verify`, and the lists that some of them take."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from seqdraft.bundle.manifest import PRECISIONS
from seqdraft.cli.flags import DecodingFlags, ModelFlags, flag, loading, panel, sampling
from seqdraft.engines import CPU_DEVICES
from seqdraft.errors import OptionError
from seqdraft.evaluation.workload import RELAXED, UNMATCHED, VARIABLE

load = panel("Batches and clients")
comparing = panel("Comparison")


@dataclass
class ComparisonFlags:
    """Shared with `verify`."""

    drafter: Annotated[
        list[str] | None, comparing("A drafter or a smaller model. Repeatable. By default all, and auto.")
    ] = None
    limit: Annotated[
        int | None, comparing("Use only the first N lines that have text, or recordings.", min=1, metavar="N")
    ] = None
    checkpoint: Annotated[str | None, comparing("The bundle's checkpoint, if it has moved since export.")] = None


@dataclass
class BenchFlags(ComparisonFlags):
    variant: Annotated[
        list[str] | None,
        comparing("One more row, as drafter=ar,block-size=4,accept-top=3. Repeatable.", metavar="OPTIONS"),
    ] = None
    peers: Annotated[str | None, comparing("ctranslate2,transformers, or for speech faster-whisper; or none.")] = None
    repeats: Annotated[int | None, comparing("Passes over the input. By default 1, or 3 in batches.", min=1)] = None
    references: Annotated[
        list[Path] | None, comparing("Correct outputs, line for line or as NAME<tab>TEXT for speech. Repeatable.")
    ] = None
    metric: Annotated[
        str | None, comparing("bleu (with chrF), rouge or wer. Without --references, against greedy's output.")
    ] = None
    concurrency: Annotated[
        list[str] | None, load("Numbers of clients that send single requests, as 1,8,32.", metavar="LIST")
    ] = None


@dataclass
class ComparableFlags(DecodingFlags):
    """Outputs cannot be compared under the hidden ones. They are still read, so that the refusal can say why."""

    HIDDEN = ("target_prefix", "do_sample", "top_k", "top_p", "min_p", "typical_p", "seed", *UNMATCHED)

    temperature: Annotated[float | None, sampling("For speech only: 0 turns the fallback off.")] = None


@dataclass
class ExactFlags(ComparableFlags):
    HIDDEN = (*ComparableFlags.HIDDEN, "temperature", *RELAXED)  # type: ignore[assignment]


@dataclass
class TimedFlags(ComparableFlags):
    batch_size: Annotated[list[str] | None, load("Those to compare, as 1,8,32.", metavar="LIST")] = None  # type: ignore[assignment]

    def sizes(self) -> list[int]:
        return counts("batch_size", self.batch_size)

    def options(self, also: Sequence[str] = ()) -> dict[str, Any]:
        return {name: value for name, value in super().options(also).items() if name != "batch_size"}


@dataclass
class ModelsFlags(ModelFlags):
    model: Annotated[str | None, Argument(help="A bundle, checkpoint folder or Hub id; with --url, optional.")] = None  # type: ignore[assignment]
    device: Annotated[list[str] | None, loading("Those to compare, as cpu,cuda,tensorrt.", metavar="LIST")] = None  # type: ignore[assignment]
    precision: Annotated[list[str] | None, loading("Those to compare, as fp32,int8.", metavar="LIST")] = None  # type: ignore[assignment]

    def each(self) -> tuple[list[list[ModelFlags]], list[str]]:
        """-> for each device its precisions, fp32 first since the others are measured against it; and any notes"""
        devices, named = entries(self.device) or ["auto"], entries(self.precision)
        for unknown in (name for name in named if name not in PRECISIONS):
            raise OptionError(
                f"--precision cannot be {unknown!r}. Use {', '.join(PRECISIONS)}, or several with commas."
            )
        precisions: list[Any] = sorted(named, key=lambda name: name != "fp32") or [None]
        # Where int8 has the CPU to run on and a GPU has another precision, that pair is not a mistake.
        spared = any(device in CPU_DEVICES for device in devices) and len(precisions) > 1 and "int8" in precisions
        gpus = [device for device in devices if device not in (*CPU_DEVICES, "auto")] if spared else []
        usual = ModelFlags(**asdict(self))
        models = [
            [
                replace(usual, device=device, precision=precision)
                for precision in precisions
                if precision != "int8" or device not in gpus
            ]
            for device in devices
        ]
        return models, [f"int8 runs only on the CPU, so {device} has no rows for it." for device in gpus]


def entries(given: Sequence[str] | None) -> list[str]:
    """Of a flag that takes commas or spaces between its values, and can be repeated."""
    return list(dict.fromkeys(" ".join(given or ()).replace(",", " ").split()))


def counts(name: str, given: Sequence[str] | None) -> list[int]:
    words = entries(given)
    if (given and not words) or not all(re.fullmatch("0*[1-9][0-9]{0,3}", word) for word in words):
        raise OptionError(f"{flag(name)} takes numbers from 1 to 9999, as 1,8,32, not {','.join(given or ())!r}.")
    return sorted(set(map(int, words)))


def milliseconds(text: str | None) -> float | None:
    if text is None:
        return None
    found = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+) ?(ms|s)?", text.strip().lower())
    if not found or not 0 < float(found[1]) < math.inf:
        raise OptionError(f"--max-latency takes milliseconds, as 250 or 250ms, or seconds, as 1.5s, not {text!r}.")
    return float(found[1]) * (1000 if found[2] == "s" else 1)


def variant_options(text: str) -> dict[str, Any]:
    """The options of `generate` that one --variant names. `generate` checks their ranges."""
    kinds = {"drafter": str} | dict.fromkeys(VARIABLE, int) | {"accept_tolerance": float}
    options: dict[str, Any] = {}
    for part in text.split(","):
        name, _, value = (word.strip() for word in part.partition("="))
        name = name.replace("-", "_")
        if name not in kinds or name in options or not value:
            names = ", ".join(kinds).replace("_", "-")
            raise OptionError(f"--variant cannot use {part!r}. Join NAME=VALUE with commas, each once, from: {names}.")
        try:
            options[name] = kinds[name](value)
        except ValueError as error:
            needed = "a whole number" if kinds[name] is int else "a number"
            raise OptionError(f"In --variant, {flag(name)} must be {needed}, not {value!r}.") from error
    return options
