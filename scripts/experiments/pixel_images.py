"""The images of super_resolution.py, and their tiles. All pixels are 8-bit grey levels."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

from seqdraft import SeqdraftError

SCALE = 4
TILE = 16  # the side of an output
SOURCE = TILE // SCALE + 2  # the side of a source: it has a margin of one pixel, so that tiles join without seams
SMALLEST = 128  # side of an image
SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")

# In scikit-image's wheel. Each is CC0 or has no known copyright restrictions.
SHIPPED = {
    "train": ("brick.png", "coins.png", "grass.png", "gravel.png", "ihc.png", "rocket.jpg", "text.png"),
    "test": ("astronaut.png", "camera.png", "chelsea.png", "coffee.png"),
}


def read_images(folder: Path | None, part: str) -> list[np.ndarray]:
    """The `train` or `test` images [height, width] in that subfolder, or else scikit-image's."""
    if folder is not None:
        paths = [path for path in sorted((folder / part).glob("[!.]*")) if path.suffix.lower() in SUFFIXES]
        if not paths:
            raise SeqdraftError(f"{folder / part} has no images. Put some there: {', '.join(SUFFIXES)}.")
    elif (package := find_spec("skimage")) and package.origin:
        paths = [Path(package.origin).with_name("data") / name for name in SHIPPED[part]]
    else:
        raise SeqdraftError("The images come from scikit-image. Install it, or give your own with --images.")
    return [_grey(path) for path in paths]


def _grey(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as image:
            if image.mode in ("I", "F"):
                raise ValueError("its pixels have 32 bits")
            # Pillow would clip 16-bit pixels, not scale them.
            pixels = np.asarray(image) >> 8 if image.mode.startswith("I;16") else np.asarray(image.convert("L"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SeqdraftError(f"Cannot read {path} as an image ({error}). Convert it to PNG, or remove it.") from error
    if min(pixels.shape) < SMALLEST:
        raise SeqdraftError(f"{path} has a side of under {SMALLEST} pixels. Remove it.")
    return pixels.astype(np.uint8)


def shrunk(pixels: np.ndarray, factor: int = SCALE) -> np.ndarray:
    """[..., height, width] -> the rounded mean of each square of that side"""
    *rest, height, width = pixels.shape
    rows, columns = height // factor, width // factor
    squares = pixels[..., : rows * factor, : columns * factor].reshape(*rest, rows, factor, columns, factor)
    return squares.mean((-3, -1)).round().astype(np.uint8)


def inner(pixels: np.ndarray) -> np.ndarray:
    """Without the margin that only the source covers."""
    return pixels[..., SCALE:-SCALE, SCALE:-SCALE]


class Tiles:
    """Random training tiles, at full and half size, turned, mirrored, and with other contrasts and brightnesses."""

    def __init__(self, images: Sequence[np.ndarray]) -> None:
        self._images = [*images, *(shrunk(image, 2) for image in images)]

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """-> sources [count, SOURCE * SOURCE] and targets [count, TILE * TILE], in raster order"""
        squares = np.stack([self._square(rng) for _ in range(count)])
        return shrunk(squares).reshape(count, -1).astype(int), inner(squares).reshape(count, -1).astype(int)

    def _square(self, rng: np.random.Generator) -> np.ndarray:
        image, side = self._images[rng.integers(len(self._images))], SOURCE * SCALE
        top, left = (rng.integers(length - side + 1) for length in image.shape)
        square = np.rot90(image[top : top + side, left : left + side], rng.integers(4))[:: rng.choice((-1, 1))]
        contrast = rng.choice((-1, 1)) * rng.uniform(0.5, 1.5)
        return ((square - square.mean()) * contrast + rng.uniform(10, 245)).round().clip(0, 255).astype(np.uint8)


def tiled(squares: np.ndarray, side: int = TILE, step: int = TILE) -> np.ndarray:
    """[..., height, width] -> [tiles, side * side]"""
    windows = np.lib.stride_tricks.sliding_window_view(squares, (side, side), (-2, -1))
    return windows[..., ::step, ::step, :, :].reshape(-1, side * side)


def sources_of(squares: np.ndarray) -> np.ndarray:
    """Squares with their margins -> the source of each tile [tiles, SOURCE * SOURCE]"""
    return tiled(shrunk(squares), SOURCE, TILE // SCALE)


def joined(tiles: np.ndarray, across: int) -> np.ndarray:
    """The reverse of `tiled`, for squares of `across` tiles each way. -> [squares, height, width]"""
    return tiles.reshape(-1, across, across, TILE, TILE).swapaxes(2, 3).reshape(-1, across * TILE, across * TILE)


def textured_square(image: np.ndarray, across: int) -> np.ndarray:
    """A square of `across` tiles each way, with its margin, that is busier than three quarters of the image.

    Squares on a grid are ranked by their median tile's standard deviation, so one edge on a flat ground ranks low.
    """
    side = across * TILE + 2 * SCALE
    squares = tiled(image, side, across * TILE).reshape(-1, side, side)
    ranks = np.argsort([np.median(tiled(inner(square)).std(1)) for square in squares], kind="stable")
    return squares[ranks[len(ranks) * 3 // 4]]


def resampled(squares: np.ndarray, method: Image.Resampling) -> np.ndarray:
    """Upscaled by Pillow from the pixels that the model gets. -> [squares, height, width], without margins"""
    size = squares.shape[1:]
    return inner(np.stack([Image.fromarray(small).resize(size, method) for small in shrunk(squares)]))


def psnr(pixels: np.ndarray, truth: np.ndarray) -> float:
    """In decibels, from the mean squared error of all the pixels together."""
    return float(10 * np.log10(255**2 / max(np.square(pixels.astype(float) - truth).mean(), 1e-10)))
