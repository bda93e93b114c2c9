"""What a training run is asked for, the drafter that this means, and what the run reports."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seqdraft.bundle.drafters import DESIGNS, FORMAT_VERSION, DrafterConfig, Kind
from seqdraft.bundle.folder import TARGET_TOKENIZER
from seqdraft.bundle.manifest import Architecture, Manifest


class Size(NamedTuple):
    width: int
    layers: int
    ffn: int
    block: int
    shortlist: int  # the most tokens in the shortlist
    coverage: float  # the shortlist stops growing once it covers this share of the target tokens that cannot be copied
    batch_tokens: int


SIZES = {
    "small": Size(256, 2, 512, 8, 6144, 0.99, 1536),
    "base": Size(384, 4, 1024, 12, 16384, 0.998, 4096),
    "paper": Size(512, 6, 2048, 25, 32768, 1.0, 8192),
}


class TrainingRun(NamedTuple):
    kind: Kind
    size: Size
    own_encoder: bool
    seed: int
    seconds: float | None
    steps: int | None
    fine_tune: Path | None
    device: str
    threads: int | None


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    bundle: Path  # the bundle that has the drafter
    checkpoint: Path  # the drafter's own folder in the bundle
    tokens_per_step: float  # on held-out lines, at block_size=8
    speedup: float | None  # over no drafter, on those lines at batch 1; None for speech
    untrained_tokens_per_step: float
    steps: int
    minutes: float


def can_train_encoder(architecture: Architecture) -> bool:
    """Whether training's layers can run this encoder. They have no rotary positions, and cannot read audio."""
    return architecture.rope_theta is None and architecture.task == "text"


def configure(settings: TrainingRun, manifest: Manifest, counts: np.ndarray, uncopied: np.ndarray) -> DrafterConfig:
    """`counts` [vocabulary] is how often each token is in a target, and `uncopied` how often its source lacks it."""
    kind, size, verifier = settings.kind, settings.size, manifest.architecture
    width = min(size.width, -(-verifier.width // 32) * 32)  # a drafter wider than its verifier would not pay
    copies = TARGET_TOKENIZER not in manifest.files and verifier.encoder.vocab_size <= verifier.decoder.vocab_size
    copies = copies and verifier.task == "text"
    needed = uncopied if copies and uncopied.any() else counts
    order = np.argsort(-needed, kind="stable")
    enough = int(np.searchsorted(np.cumsum(needed[order]), size.coverage * needed.sum())) + 1
    # With the one row for all other tokens, the rows are a multiple of 8, which suits every matrix kernel.
    listed = order[: min(size.shortlist, -(-(enough + 1) // 8) * 8) - 1]
    attends = DESIGNS[kind].attends
    return DrafterConfig(
        format="seqdraft-drafter",
        format_version=FORMAT_VERSION,
        kind=kind,
        design=kind,
        verifier=manifest.fingerprint,
        width=width,
        layers=size.layers if attends else 1,
        heads=width // (16 if width < 128 else 64 if width == 512 else 32),
        ffn=size.ffn * width // size.width * (1 if attends else 2),
        block=size.block,
        own_encoder=settings.own_encoder,
        copies=copies,
        shortlist=tuple(sorted(listed.tolist())),
    )
