"""Fine-tuning a transformers checkpoint on sources with several targets each, cheaply enough for a CPU."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import log
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from seqdraft.bundle.staging import staged_file

SOURCES_IN_BATCH = 4
SAVE_EVERY = 50  # updates
IGNORED = -100


class FinetuningExample(NamedTuple):
    source: torch.Tensor  # [source length]
    targets: list[torch.Tensor]  # each [target length]


def batches(examples: Sequence[FinetuningExample], epochs: int, seed: int) -> list[list[FinetuningExample]]:
    """Every update's examples. Lengths are alike within a batch, so little is padding."""
    chance, found = random.Random(seed), []
    for _ in range(epochs):
        ordered = sorted(examples, key=lambda example: max(map(len, example.targets)) + chance.uniform(0, 3))
        epoch = [ordered[start : start + SOURCES_IN_BATCH] for start in range(0, len(ordered), SOURCES_IN_BATCH)]
        found += chance.sample(epoch, len(epoch))
    return found


def loss(model: Any, batch: Sequence[FinetuningExample], vocabulary: torch.Tensor) -> torch.Tensor:
    """`vocabulary` has the token of each row of the head, in order. A source is encoded once for all its targets."""
    sources = pad_sequence([example.source for example in batch], batch_first=True, padding_value=IGNORED)
    targets = pad_sequence([t for example in batch for t in example.targets], batch_first=True, padding_value=IGNORED)
    owners = torch.tensor([index for index, example in enumerate(batch) for _ in example.targets])
    mask = sources != IGNORED
    memory = model.get_encoder()(sources.clamp(min=0), attention_mask=mask).last_hidden_state
    logits = model(
        encoder_outputs=(memory[owners],),
        attention_mask=mask[owners],
        decoder_input_ids=model.prepare_decoder_input_ids_from_labels(targets),
        use_cache=False,
    ).logits
    real = targets != IGNORED
    return torch.nn.functional.cross_entropy(logits[real], torch.searchsorted(vocabulary, targets[real]))


def fine_tune(
    base: str,
    texts: Sequence[Sequence[str]],
    output: Path,
    state: Path,
    *,
    epochs: int,
    seed: int,
    threads: int,
    learning_rate: float,
    save_every: int = SAVE_EVERY,
) -> None:
    """Each of `texts` is a source and then its targets. `state` is a file from which an interrupted run resumes."""
    torch.set_num_threads(threads)
    tokenizer = AutoTokenizer.from_pretrained(base)
    # Left without dropout: it is slow on a CPU, and would be the only randomness in an update.
    model = AutoModelForSeq2SeqLM.from_pretrained(base, dtype=torch.float32).eval()
    ids = [list(map(torch.tensor, tokenizer(list(row), truncation=True, max_length=128).input_ids)) for row in texts]
    updates = batches([FinetuningExample(source, targets) for source, *targets in ids], epochs, seed)

    # The embeddings and the head stay frozen, and the loss sees only the tokens that occur in the data.
    head, vocabulary = model.lm_head, torch.cat([text for row in ids for text in row]).unique()
    model.lm_head = torch.nn.Linear(head.in_features, len(vocabulary), bias=False)
    model.lm_head.weight.data = head.weight.data[vocabulary]
    if (bias := getattr(model, "final_logits_bias", None)) is not None:
        model.final_logits_bias = bias[:, vocabulary]
    for frozen in (model.lm_head, model.get_encoder().embed_tokens, model.get_decoder().embed_tokens):
        frozen.requires_grad_(False)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimiser, done = torch.optim.AdamW(weights.values(), fused=True), 0
    if state.exists():
        done, saved, moments = torch.load(state, weights_only=True)
        model.load_state_dict(saved, strict=False)
        optimiser.load_state_dict(moments)

    losses = []
    for step, batch in enumerate(updates[done:], done + 1):
        rising, falling = 10 * step / len(updates), 1 - (step - 1) / len(updates)
        optimiser.param_groups[0]["lr"] = learning_rate * min(rising, falling)
        (value := loss(model, batch, vocabulary)).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        losses.append(value.item())
        if step % save_every == 0:
            with staged_file(state) as partial:
                torch.save((step, weights, optimiser.state_dict()), partial)
            log.info("Update %d of %d: loss %.3f", step, len(updates), sum(losses[-save_every:]) / save_every)

    model.lm_head = head
    if bias is not None:
        model.final_logits_bias = bias
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)
