"""The model of super_resolution.py: a small mBART that reads a source's pixels and writes a tile's, one token each.

A token's id is its grey level. There is no end token, since every output has the same length.
"""

import logging
from pathlib import Path

import numpy as np
import torch
from pixel_images import SCALE, SOURCE, TILE, Tiles
from torch import Tensor
from torch.nn import functional
from transformers import GenerationConfig, MBartConfig, MBartForConditionalGeneration

from seqdraft import id_tokenizer
from seqdraft.bundle.staging import staged_file
from seqdraft.training.optimiser import Optimiser

log = logging.getLogger("seqdraft.experiments")

LEVELS = 256
START = 128  # any level will do: the first position says that it is not a pixel
WIDTH = 64
LAYERS = 2  # in each stack
BATCH = 6  # tiles
NOISE = 16.0  # grey levels added to the pixels that the decoder reads, or its errors would build up along a tile
BLUR = 3.0  # grey levels over which each target is spread

# Where each kind of feature starts out in a state.
GREY, PLACE, OUTPUT = slice(0, 16), slice(16, 32), slice(48, 64)


def build() -> MBartForConditionalGeneration:
    sizes = {"layers": LAYERS, "attention_heads": 4, "ffn_dim": 4 * WIDTH}
    config = MBartConfig(
        vocab_size=LEVELS,
        d_model=WIDTH,
        max_position_embeddings=TILE * TILE,
        activation_function="relu",
        dropout=0.0,
        init_std=0.05,
        tie_word_embeddings=False,
        decoder_start_token_id=START,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("bos_token_id", "pad_token_id", "eos_token_id", "forced_eos_token_id")),
    )
    model = MBartForConditionalGeneration(config)
    model.generation_config = GenerationConfig(decoder_start_token_id=START, max_new_tokens=TILE * TILE)
    _initialise(model)
    return model


@torch.no_grad()
def _initialise(model: MBartForConditionalGeneration) -> None:
    """Give it what minutes of training could not teach: that levels are ordered, and which pixels are neighbours."""
    encoder, decoder = model.model.encoder, model.model.decoder
    angles = (torch.arange(LEVELS)[:, None] - 127.5) * torch.pi / LEVELS
    for table in (model.model.shared, encoder.embed_tokens, decoder.embed_tokens, model.lm_head):
        table.weight.zero_().requires_grad_(False)
        if table is model.lm_head:  # with one frequency, scores have one peak, so the best level is near the mean
            table.weight[:, OUTPUT] = 8 * _waves(angles, [1] * 8)
        else:
            table.weight[:, GREY] = _waves(angles, [1, 1, 1, 1, 1, 2, 2, 3])
    # Pixel centres, in source pixels from the tile's corner.
    for stack, centres in ((encoder, torch.arange(SOURCE) - 0.5), (decoder, (torch.arange(TILE) + 0.5) / SCALE)):
        places, table = torch.cartesian_prod(centres, centres), stack.embed_positions
        table.weight[table.offset :][: len(places), PLACE] = _waves(places, [0.5, 1.0, 1.5, 2.0])
    # One head of each attention starts out looking at the nearest pixels.
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "k_proj")):
            module.weight[PLACE, PLACE] += 1.2 * torch.eye(PLACE.stop - PLACE.start)


def _waves(values: Tensor, frequencies: list[float]) -> Tensor:
    """[rows, columns] -> [rows, columns * frequencies * 2]"""
    angles = (values[..., None] * torch.tensor(frequencies)).flatten(1)
    return torch.cat([angles.cos(), angles.sin()], 1)


def _loss(model: MBartForConditionalGeneration, tiles: Tiles, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """-> the loss on a new batch, and the squared error of its mean levels"""
    sources, targets = tiles.draw(BATCH, rng)
    noisy = (targets[:, :-1] + rng.normal(0, NOISE, targets[:, :-1].shape)).round().clip(0, LEVELS - 1)
    inputs = functional.pad(torch.from_numpy(noisy).long(), (1, 0), value=START)
    scores = model(torch.from_numpy(sources), decoder_input_ids=inputs, use_cache=False).logits.log_softmax(2)
    levels, wanted = torch.arange(float(LEVELS)), torch.from_numpy(targets)
    blurred = torch.softmax(-0.5 * ((levels[:, None] - levels) / BLUR) ** 2, 1)
    error = (scores.exp() @ levels - wanted).square().mean()
    return error / 100 - (blurred[wanted] * scores).sum(2).mean(), error


def train(tiles: Tiles, steps: int, seed: int, threads: int, saved: Path, folder: Path, save_every: int = 250) -> None:
    """Write a checkpoint to `folder`. The run's state is kept in `saved`, and an interrupted run goes on from it."""
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    model, done = build(), 0
    # The drafters' optimiser gives Muon whatever is called a weight, and position tables are better left to Adam.
    optimiser = Optimiser({name.replace("positions.weight", "table"): part for name, part in model.named_parameters()})
    if saved.exists():
        done, weights, state = torch.load(saved, weights_only=True)
        model.load_state_dict(weights)
        optimiser.restore(state)
    errors = []
    for step in range(done, steps):
        loss, error = _loss(model, tiles, np.random.default_rng([seed, step]))
        loss.backward()
        optimiser.step(step / steps)
        errors.append(error.item())
        if (step + 1) % save_every == 0:
            log.info("%d of %d steps: off by %.1f grey levels (RMS).", step + 1, steps, np.mean(errors) ** 0.5)
            errors.clear()
            with staged_file(saved) as staged:
                torch.save((step + 1, model.state_dict(), optimiser.state()), staged)
    model.save_pretrained(folder)
    id_tokenizer(LEVELS).save_pretrained(folder)
