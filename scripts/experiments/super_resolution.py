"""Image super-resolution with blockwise heads, after Stern, Shazeer and Uszkoreit (arXiv 1811.03115).

Trains a small model that upscales grey images four times, one token a pixel, and exports it. Trains heads on it,
frozen and fine-tuned. Then decodes other images, exactly and within a distance of 2 grey levels, prints Markdown
tables and writes WORK/super_resolution.png.

    python scripts/experiments/super_resolution.py WORK

The images are those that scikit-image ships, unless --images names a folder with the subfolders train and test.
What has been trained is kept in WORK, and an interrupted run resumes. The measuring is done anew each time.
"""

import argparse
import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import common
import numpy as np
import pixel_images
import pixel_results

from seqdraft import SeqdraftError, export_bundle, train_drafter
from seqdraft.bundle.cache import digest
from seqdraft.bundle.staging import staged_file

HEADS = "drafters/blockwise"  # in a bundle, where it appears only when it is whole


def arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for models and results")
    parser.add_argument("--images", type=Path, help="a folder with the subfolders train and test")
    parser.add_argument("--train-only", action="store_true", help="stop before measuring")
    parser.add_argument("--seed", type=int, default=0)
    for flag, default, meaning in (
        ("--threads", 1, "CPU threads"),
        ("--model-steps", 2500, "updates of the model"),
        ("--sources", 3640, "tiles that the heads are trained on"),
        ("--frozen-steps", 4000, "updates of the heads on the frozen model"),
        ("--tuned-steps", 8000, "updates of the heads and the decoder together"),
        ("--rounds", 1, "times that each tile is timed"),
    ):
        parser.add_argument(flag, type=common.positive, default=default, help=f"{meaning} (default {default})")
    parser.add_argument("--across", type=int, choices=range(1, 8), default=4, help="tiles each way in a test square")
    parser.add_argument("--block-sizes", type=int, choices=range(1, 9), nargs="+", default=[2, 4, 8], metavar="K")
    if (found := parser.parse_args(argv)).seed < 0:
        parser.error("--seed must be 0 or more")
    return found


def train_model(images: Sequence[np.ndarray], args: argparse.Namespace) -> Path:
    """-> an ordinary transformers checkpoint"""
    settings = [_identity(image) for image in images], args.model_steps, args.seed
    saved = common.stage_path(args.work, "resume.pt", settings)

    def make(folder: Path) -> None:
        import pixel_model  # here, since measuring needs no torch

        pixel_model.train(pixel_images.Tiles(images), args.model_steps, args.seed, args.threads, saved, folder)

    checkpoint = common.stage(args.work, "model", settings, make, folder=True)
    saved.unlink(missing_ok=True)
    return checkpoint


def train_heads(checkpoint: Path, images: Sequence[np.ndarray], args: argparse.Namespace) -> dict[str, Path]:
    """-> the frozen model's bundle and the fine-tuned model's, each with its heads"""
    settings = checkpoint.name, args.sources, args.frozen_steps
    # train_drafter resumes from its cache, and would take up a run that had another budget.
    os.environ["SEQDRAFT_CACHE"] = str(common.stage_path(args.work, "cache", settings).absolute())
    rng = np.random.default_rng([args.seed, args.model_steps])  # as for the batch after the model's last
    sources, _ = pixel_images.Tiles(images).draw(args.sources, rng)
    options = {"seed": args.seed, "device": "cpu", "threads": args.threads}

    frozen = common.stage(args.work, "frozen", settings, lambda folder: export_bundle(checkpoint, folder), folder=True)
    if not (frozen / HEADS).exists():
        train_drafter(frozen, "blockwise", sources, steps=args.frozen_steps, **options)

    tuned = common.stage_path(args.work, "tuned", (checkpoint.name, args.sources, args.tuned_steps))
    if not (tuned / "bundle" / HEADS).exists():
        shutil.rmtree(tuned, ignore_errors=True)
        train_drafter(frozen, "blockwise", sources, steps=args.tuned_steps, fine_tune=tuned, **options)
    return {"frozen": frozen, "fine-tuned": tuned / "bundle"}


def _identity(image: np.ndarray) -> str:
    return digest(image.shape, hashlib.sha256(image.tobytes()).digest())


def main(argv: Sequence[str] | None = None) -> None:
    args = arguments(argv)
    train, test = (pixel_images.read_images(args.images, part) for part in ("train", "test"))
    if set(map(_identity, train)) & set(map(_identity, test)):
        raise SeqdraftError("A test image is among the training images. Remove it from one of the two folders.")
    bundles = train_heads(train_model(train, args), train, args)
    if not args.train_only:
        squares = np.stack([pixel_images.textured_square(image, args.across) for image in test])
        systems = pixel_results.measure(bundles, squares, sorted(set(args.block_sizes)), args.rounds, args.threads)
        pixel_results.print_tables(systems, squares)
        with staged_file(args.work / "super_resolution.png") as partial:
            pixel_results.draw(systems, squares, partial)


if __name__ == "__main__":
    common.run(main)
