"""A trained drafter's files: all that training, export and runtime share. docs/training.md describes them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypeVar

import msgspec

from seqdraft.bundle.folder import (
    DRAFTER_KINDS,
    DRAFTERS,
    Bundle,
    DrafterKind,
    damaged_drafter,
    describe_file,
    graphs_checksum,
    hold_drafter,
)
from seqdraft.bundle.graphs import Graph, Graphs
from seqdraft.bundle.held import HeldFolder
from seqdraft.bundle.manifest import Architecture, FileRecord, GraphRecord, Precision, Record, Size, Stack, Target
from seqdraft.errors import SeqdraftError

FORMAT_VERSION = 1

CONFIG = "config.json"
CHECKPOINT = "model.safetensors"  # float32
CONVERTED = "weights.safetensors"  # the same weights at the bundle's precision, where that is not float32
FILES = "files.json"  # in a bundle: each file's size and checksum

Kind = DrafterKind
KINDS = DRAFTER_KINDS
damaged = damaged_drafter

POSITIONS = 256  # rows of a drafter's position tables; later tokens share the last
REACH = 16  # the reach of a drafter's relative position bias


class Design(NamedTuple):
    """The names of the code for one design of trained drafter. Each is imported on first use."""

    plan: str  # export's function from a checkpoint to its weights and graphs
    runner: str  # the runtime's class
    network: str = ""  # training's class, if `seqdraft train` makes this design
    attends: bool = True  # the design has attention layers, and not just heads on the verifier's hidden state


DESIGNS = {
    "ar": Design("trained:ar_plan", "autoregressive:ArDrafter", "kinds:Autoregressive"),
    "nar": Design("trained:nar_plan", "masked:NarDrafter", "kinds:NonAutoregressive"),
    "blockwise": Design("trained:blockwise_plan", "blockwise:BlockwiseDrafter", "kinds:Blockwise", attends=False),
    "specdec": Design("specdec:plan", "specdec:SpecDecDrafter"),
}


def design_of(folder: Path, header: "Header") -> Design:
    if header.design not in DESIGNS:
        raise SeqdraftError(f"{folder} has the design {header.design!r}, which is unknown. Upgrade seqdraft.")
    return DESIGNS[header.design]


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """What the config of every design starts with."""

    format: Literal["seqdraft-drafter"]
    format_version: int
    kind: Kind
    design: str  # names the graphs that export writes and the code that runs them
    verifier: str  # the fingerprint in its bundle's manifest


class DrafterConfig(Header, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A drafter that `seqdraft train` made. Its design has the name of its kind."""

    width: Size
    layers: Annotated[int, msgspec.Meta(ge=1, le=64)]
    heads: Size
    ffn: Size
    # The most tokens that the drafter was trained to draft in one pass.
    block: Annotated[int, msgspec.Meta(ge=1, le=256)]
    own_encoder: bool
    copies: bool  # the drafter has a copy mechanism, which points at the source's tokens
    shortlist: Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(min_length=1)]

    @property
    def attention_layers(self) -> int:
        return self.layers if DESIGNS[self.design].attends else 0

    def architecture(self, verifier: Architecture) -> Architecture:
        """The drafter's decoder, in the terms of the graph builder."""
        stack = Stack(self.layers, self.heads, self.width // self.heads, verifier.decoder.vocab_size)
        return Architecture(
            family=self.design,
            width=self.width,
            encoder=stack,
            decoder=stack,
            norm="rms",
            norm_first=True,
            epsilon=1e-6,
            activation="silu",
            gated=True,
            max_positions=POSITIONS if self.attention_layers else None,
            scale_attention=True,
        )


class SpecDecConfig(Header, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The SpecDec authors' `block` model, converted from fairseq. docs/fairseq.md describes it."""

    architecture: Architecture
    ffn: tuple[Size, Size]  # the encoder's and the decoder's
    norms: tuple[Literal["encoder.embedding_norm", "encoder.final_norm", "decoder.final_norm"], ...]
    block: Size  # the number of mask tokens that it was trained with
    copies: bool  # a mask's embedding is an attention over the source


class Contents(Record, frozen=True):
    """What a drafter's graphs were written for."""

    precision: Precision
    graph_version: int
    files: dict[Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*$")], FileRecord]
    graphs: dict[str, GraphRecord] = msgspec.field(default_factory=dict)
    graphs_sha256: str = ""


HeaderType = TypeVar("HeaderType", bound=Header)


def read_config(source: Path | HeldFolder, kind: type[HeaderType]) -> HeaderType:
    held = source if isinstance(source, HeldFolder) else HeldFolder(source, [CONFIG], damaged)
    folder = held.path
    if CONFIG not in held:
        raise SeqdraftError(
            f"{folder} is not a drafter's checkpoint: it has no {CONFIG}. "
            f"Give a folder that `seqdraft train` wrote, such as BUNDLE/{DRAFTERS}/ar."
        )
    try:
        fields = msgspec.json.decode(held.contents(CONFIG), type=dict)
        if fields.get("format") != "seqdraft-drafter":
            raise SeqdraftError(
                f"{folder} is not a drafter's checkpoint: its {CONFIG} describes something else. "
                f"Give a folder that `seqdraft train` wrote, such as BUNDLE/{DRAFTERS}/ar."
            )
        if isinstance(version := fields.get("format_version"), int) and version > FORMAT_VERSION:
            raise SeqdraftError(
                f"{folder} has drafter format {version}, newer than the {FORMAT_VERSION} that this seqdraft "
                "reads. Upgrade seqdraft."
            )
        return msgspec.convert(fields, kind)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise damaged(folder, f"{CONFIG} cannot be read ({error})") from error


def write_config(folder: Path, config: Header) -> None:
    """One field a line, so that a long shortlist does not bury the rest."""
    fields = msgspec.to_builtins(config).items()
    lines = [f'  "{name}": {msgspec.json.encode(value).decode()}' for name, value in fields]
    (folder / CONFIG).write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def folder_in(bundle: Bundle, kind: str) -> Path:
    return bundle.path / DRAFTERS / kind


def check_verifier(folder: Path, header: Header, bundle: Bundle) -> None:
    if header.verifier != bundle.manifest.fingerprint:
        raise SeqdraftError(
            f"The drafter {folder} was trained for another verifier, not for these weights of "
            f"{bundle.manifest.origin.model}. Train one for this model with `seqdraft train`."
        )


def record_files(folder: Path, bundle: Bundle, graphs: dict[str, GraphRecord]) -> None:
    records = {file.name: describe_file(file) for file in sorted(folder.iterdir())}
    contents = Contents(
        bundle.manifest.precision, bundle.manifest.graph_version, records, graphs, graphs_checksum(graphs)
    )
    (folder / FILES).write_bytes(msgspec.json.format(msgspec.json.encode(contents)) + b"\n")


def check_files(source: Path | HeldFolder, *names: str) -> Contents:
    """Check the named files of a drafter in a bundle, or all of them."""
    folder = source if isinstance(source, HeldFolder) else hold_drafter(source)
    try:
        contents = msgspec.json.decode(folder.contents(FILES), type=Contents)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise folder.damaged(f"{FILES} cannot be read ({error})") from error
    if contents.graphs_sha256 != graphs_checksum(contents.graphs):
        raise folder.damaged(f"the list of graphs in {FILES} does not match its checksum")
    names = names or (CONFIG, *contents.files)
    for name in sorted(set(names) - contents.files.keys()):
        raise folder.damaged(f"{FILES} does not list {name}")
    folder.check({name: contents.files[name] for name in names}, weights=True)
    return contents


def portable_graphs(bundle: Bundle) -> list[Graph]:
    """Every graph that all engines can run, the trained drafters' included."""
    folders = {bundle.path: bundle.manifest.graphs}
    folders |= {folder.path: check_files(folder, CONFIG).graphs for folder in bundle.drafters.values()}
    return [graph for folder, records in folders.items() for graph in Graphs(folder, records, ["portable"]).all()]


def runnable_graphs(bundle: Bundle, targets: Sequence[Target]) -> list[Graph]:
    """The graphs of the model and of its sound drafters, the encoder first. A damaged drafter fails when it is used."""
    graphs = sorted(Graphs(bundle.path, bundle.manifest.graphs, targets).all(), key=lambda each: each.role != "encoder")
    for folder in bundle.drafters.values():
        with suppress(SeqdraftError):
            graphs += Graphs(folder.path, check_files(folder).graphs, targets).all()
    return graphs
