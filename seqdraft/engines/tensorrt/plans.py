"""TensorRT's compiled graphs ("plans", the *.engine files): what each was built from, and where it is kept."""

import hashlib
import platform
import re
import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from seqdraft.bundle.cache import cache_folder, digest
from seqdraft.bundle.folder import ENGINES, WEIGHTS, Bundle, describe_file
from seqdraft.bundle.graphs import ALTERNATIVES, aligned
from seqdraft.bundle.manifest import Capacity, FileRecord, Record, Size
from seqdraft.errors import Option, OptionError, SeqdraftError
from seqdraft.extras import install_command

RTX = "tensorrt_rtx"
ANY_GPU = "any GPU that it supports"  # TensorRT-RTX finishes compiling on the GPU that loads the plan
RTX_CARDS = "RTX cards from Ampere on, the A100 and the L4, but not the H100"
FUSES_FP16 = (11, 3)  # the first TensorRT to fuse fp16 attention with fp32 accumulation
ONE_WINDOW = ("encoder", "project", "align", "source")  # the roles that speech runs on one window at a time
RECIPE_VERSION = 3  # the version of the build procedure. Raising it makes every older plan stale
_OLDEST = {"tensorrt": (10, 15), RTX: (1, 7)}


class Profile(Record, frozen=True):
    """A plan takes sizes from 1 to each `max`, and is tuned for each `opt`. Blocks count drafted tokens."""

    max_batch: Size
    max_source: Size
    max_block: Size
    max_edits: Size
    opt_batch: Size
    opt_source: Size
    opt_block: Size

    def ranges(self, capacity: int) -> dict[str, tuple[int, int, int]]:
        """A dynamic dimension's name -> its smallest, usual and largest size."""
        return {
            "batch": (1, self.opt_batch, self.max_batch),
            "source": (1, aligned(self.opt_source), aligned(self.max_source)),
            "block": (1, self.opt_block + 1, self.max_block + 1),
            "edits": (1, min(16, self.max_edits), self.max_edits),
            "keys": (1, min(128, capacity), capacity),
            "predictions": (1, self.opt_block, self.max_block + 1),
            "guesses": (1, self.opt_block * ALTERNATIVES, (self.max_block + 1) * ALTERNATIVES),
            "nodes": (1, self.opt_batch * (self.max_block + 1), self.max_batch * (self.max_block + 1)),
        }


def choose_profile(capacity: Capacity, **given: int | None) -> Profile:
    """Fill in the fields that are not given, and check the rest."""
    sizes = {"max_batch": 32, "max_source": capacity.source, "max_block": capacity.block, "max_edits": 1024}
    bundled = {name: sizes[name] for name in ("max_source", "max_block")}
    for name, size in given.items():
        if size is None:
            continue
        if type(size) is not int or not 1 <= size <= 1 << 20:
            raise OptionError(Option(name), f" must be a whole number from 1 to {1 << 20:,}, not {size!r}.")
        if size > bundled.get(name, size):
            raise OptionError(
                Option(name),
                f" is {size}, but the bundle takes at most {bundled[name]}. Ask for less, or export "
                f"it again with a larger --{name.replace('_', '-')}.",
            )
        sizes[name] = size
    for axis, usual in (("batch", 4), ("source", 128), ("block", 8)):
        most = sizes[f"max_{axis}"]
        if (size := sizes.setdefault(f"opt_{axis}", min(usual, most))) > most:
            raise OptionError(
                Option(f"opt_{axis}"),
                f" is {size}, above the ",
                Option(f"max_{axis}"),
                f" of {most}. Lower it, or raise that.",
            )
    return Profile(**sizes)


class Recipe(Record, frozen=True):
    """Everything that a plan depends on. A plan is run only where every field is the same."""

    version: int
    graph: str  # a checksum of the graph and its weights
    capacity: int
    library: str  # such as "tensorrt 11.1.0"
    gpu: str
    platform: str
    profile: Profile


class Receipt(Record, frozen=True):
    """The JSON file beside a plan. It is written last and holds the plan's checksum, so the two cannot disagree."""

    recipe: Recipe
    plan: FileRecord


@dataclass(frozen=True)
class TensorRTPlan:
    graph: Path
    path: Path
    recipe: Recipe

    @property
    def receipt(self) -> Path:
        return self.path.with_suffix(".json")

    def problem(self) -> str | None:
        """Why the file at `path` must not be run."""
        if not self.path.is_file():
            return "it has not been built"
        if (receipt := read_receipt(self.receipt)) is None:
            return "it has no readable record"
        for field in Recipe.__struct_fields__:
            old, new = getattr(receipt.recipe, field), getattr(self.recipe, field)
            if old != new and field in ("library", "gpu", "platform"):
                return f"it was built for {old}, not {new}"
            if old != new:
                return f"its {field} has changed"
        return None if describe_file(self.path) == receipt.plan else "it does not match its checksum"

    def in_cache(self) -> "TensorRTPlan":
        return TensorRTPlan(self.graph, cache_folder() / ENGINES / digest(self.recipe) / self.path.name, self.recipe)


def plan_for(bundle: Bundle, graph: Path, profile: Profile, library: Any, gpu: str) -> TensorRTPlan:
    """The graph's plan in the bundle, which need not exist."""
    folder = bundle.folder_at(graph.parent)
    parts = [bundle.manifest.files[WEIGHTS].sha256, folder.sha256(graph.name)]
    if graph.parent != bundle.path:  # a drafter, whose own weights lie beside it
        parts += map(folder.sha256, sorted(folder))
    if bundle.manifest.architecture.source.fixed_length:  # every source is a whole window
        alone = {"max_batch": 1, "opt_batch": 1} if graph.stem in ONE_WINDOW else {}
        profile = msgspec.structs.replace(profile, opt_source=profile.max_source, **alone)
    recipe = Recipe(
        RECIPE_VERSION,
        hashlib.sha256("".join(parts).encode()).hexdigest(),
        aligned(bundle.manifest.capacity.cache),
        f"{library.__name__} {library.__version__}",
        ANY_GPU if library.__name__ == RTX else gpu,
        f"{sys.platform} {platform.machine()}",
        profile,
    )
    name = ".".join(graph.relative_to(bundle.path).with_suffix(".engine").parts)
    return TensorRTPlan(graph, bundle.path / ENGINES / name, recipe)


def read_receipt(path: Path) -> Receipt | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Receipt)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        return None


def built_profile(bundle: Bundle) -> Profile:
    """The profile that the user last built with. The profile applies even if its plans have gone stale."""
    receipt = read_receipt(bundle.path / ENGINES / "verify.json")
    try:
        return choose_profile(
            bundle.manifest.capacity, **(msgspec.to_builtins(receipt.recipe.profile) if receipt else {})
        )
    except OptionError:  # the record is from another bundle
        return choose_profile(bundle.manifest.capacity)


def installed_library() -> str | None:
    """`tensorrt` comes first: TensorRT-RTX does not build for every card."""
    return next((name for name in _OLDEST if find_spec(name)), None)


def release(library: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", library.__version__)[:2]))


def load_library() -> Any:
    if (name := installed_library()) is None:
        raise SeqdraftError(
            f"TensorRT is not installed. Run `{install_command('tensorrt')}`, or name tensorrt-rtx for {RTX_CARDS}."
        )
    extra = name.replace("_", "-")
    try:
        library = import_module(name)
    except (ImportError, OSError) as error:
        raise SeqdraftError(f"{name} does not load ({error}). Install it again: {install_command(extra)}") from error
    if release(library) < _OLDEST[name]:
        oldest = ".".join(map(str, _OLDEST[name]))
        raise SeqdraftError(f"{name} {library.__version__} is older than {oldest}. Upgrade: {install_command(extra)}")
    return library
