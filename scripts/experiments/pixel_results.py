"""The measurements of super_resolution.py, its tables and its picture.

`squares` are the test pixels [squares, side, side], with their margins.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import common
import numpy as np
from PIL import Image, ImageDraw
from pixel_images import TILE, inner, joined, psnr, resampled, sources_of, tiled

from seqdraft import Generator, Result, Row

DISTANCE = 2
RESAMPLINGS = {"nearest neighbour": Image.Resampling.NEAREST, "bicubic": Image.Resampling.BICUBIC}
FLAT = 4  # a tile's standard deviation in grey levels, under which it is called flat
PANEL = 128  # the side of a square in the picture
SHOWN = 6  # squares in the picture, at most


class Repeat:
    """A control that drafts the last pixel again. Its tokens per step are those that flat output alone gives."""

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Sequence[int]]:
        return [row.output[-1:] * block_size for row in rows]


@dataclass
class PixelSystem:
    model: str
    drafter: str  # none, blockwise or repeat
    block_size: int = 0
    distance: int = 0
    results: list[Result] = field(default_factory=list)  # for each tile
    seconds: float = 0.0

    @property
    def options(self) -> dict[str, Any]:
        drafter = Repeat() if self.drafter == "repeat" else self.drafter
        return {"drafter": drafter, "block_size": self.block_size, "accept_distance": self.distance}

    def pixels(self, squares: np.ndarray) -> np.ndarray:
        tiles = np.array([result.token_ids for result in self.results], np.uint8)
        return joined(tiles, inner(squares).shape[1] // TILE)


def measure(
    bundles: Mapping[str, Path], squares: np.ndarray, block_sizes: Sequence[int], rounds: int, threads: int
) -> list[PixelSystem]:
    """One tile at a time. The systems take turns at each, and a tile's time is the least of its rounds."""
    systems, sources = [], sources_of(squares)
    for model in bundles:
        systems.append(PixelSystem(model, "none"))
        for distance in (0, DISTANCE):
            systems += [PixelSystem(model, "blockwise", size, distance) for size in block_sizes]
            systems.append(PixelSystem(model, "repeat", block_sizes[-1], distance))
    timed = [system for system in systems if system.drafter != "repeat"]
    with ExitStack() as stack:
        generators = {name: stack.enter_context(Generator(bundles[name], "cpu", threads=threads)) for name in bundles}
        for system in systems:  # a timed system is only warmed up here
            some = sources if system.drafter == "repeat" else sources[:1]
            system.results = generators[system.model].generate(some, **system.options)
        seconds = np.full((len(timed), len(sources)), np.inf)
        for done in range(rounds):
            common.log.info("Timing round %d of %d.", done + 1, rounds)
            for tile, source in enumerate(sources):
                for index, system in enumerate(timed):
                    started = time.perf_counter()
                    system.results[tile : tile + 1] = [generators[system.model].generate(source, **system.options)]
                    seconds[index, tile] = min(seconds[index, tile], time.perf_counter() - started)
    for system, total in zip(timed, seconds.sum(1), strict=True):
        system.seconds = total
    return systems


def print_tables(systems: Sequence[PixelSystem], squares: np.ndarray) -> None:
    truth = inner(squares)
    greedy = {system.model: system for system in systems if system.drafter == "none"}
    upscaled = {name: resampled(squares, method) for name, method in RESAMPLINGS.items()}
    upscaled |= {f"{model} model, greedy": system.pixels(squares) for model, system in greedy.items()}

    def quality(name: str, pixels: np.ndarray) -> tuple[str, ...]:
        spread = tiled(pixels).std(1)
        score = "" if pixels is truth else f"{psnr(pixels, truth):.2f}"
        return name, score, f"{np.median(spread):.1f}", f"{(spread < FLAT).sum()} of {len(spread)}"

    common.table(
        ("Pixels", "PSNR (dB)", "Median tile's standard deviation", f"Flat tiles (under {FLAT})"),
        [quality(name, pixels) for name, pixels in ({"original": truth} | upscaled).items()],
    )

    def decoding(system: PixelSystem) -> tuple[object, ...]:
        pixels, base = system.pixels(squares), greedy[system.model]
        return (
            system.model,
            "repeat the last pixel" if system.drafter == "repeat" else system.drafter,
            f"distance {system.distance}" if system.distance else "exact",
            system.block_size or "",
            f"{pixels.size / sum(result.steps for result in system.results):.2f}",
            f"{1000 * system.seconds / len(system.results):.1f}" if system.seconds else "",
            f"{base.seconds / system.seconds:.2f}x" if system.seconds else "",
            f"{psnr(pixels, truth):.2f}",
            f"{(pixels == base.pixels(squares)).mean():.2%}",
        )

    figures = ("Block size", "Tokens per step", "ms a tile", "Over greedy", "PSNR (dB)", "Pixels as greedy")
    common.table(("Model", "Drafter", "Acceptance", *figures), map(decoding, systems), labels=3)
    for model, system in greedy.items():
        if psnr(system.pixels(squares), truth) <= psnr(upscaled["nearest neighbour"], truth):
            common.log.warning("The %s model does not beat nearest neighbour, so its speed means little.", model)


def draw(systems: Sequence[PixelSystem], squares: np.ndarray, path: Path) -> None:
    """A row for each square. The relaxed columns are at the largest block size."""
    columns = {name: resampled(squares, method) for name, method in RESAMPLINGS.items()}
    for system in systems:
        if system.drafter == "none":
            columns[f"{system.model}, greedy"] = system.pixels(squares)
        elif system.drafter == "blockwise" and system.distance:
            columns[f"{system.model}, distance {system.distance}"] = system.pixels(squares)
    columns["original"] = inner(squares)
    pitch, top = PANEL + 4, 18
    picture = Image.new("L", (len(columns) * pitch - 4, top + len(squares[:SHOWN]) * pitch - 4), 255)
    for column, (name, pixels) in enumerate(columns.items()):
        ImageDraw.Draw(picture).text((column * pitch + 1, 2), name, 0, font_size=11)
        for row, square in enumerate(pixels[:SHOWN]):
            panel = Image.fromarray(square).resize((PANEL, PANEL), Image.Resampling.NEAREST)
            picture.paste(panel, (column * pitch, top + row * pitch))
    picture.save(path, "png", optimize=True)
