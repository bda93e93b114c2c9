"""Comparisons with transformers that the export tests share."""

import json

import pytest
import torch

from seqdraft import Generator
from seqdraft.bundle.folder import Bundle
from tests import tiny

TEXTS = tiny.sentences(4, longest=8)


def assert_matches(folder, texts=TEXTS):
    expected = tiny.oracle(folder, texts, max_new_tokens=12)
    assert len({tuple(ids) for ids in expected}) > 1, "the random model's outputs should vary"
    with Generator(folder, "cpu", threads=1) as generator:
        assert tiny.ids(generator.generate(texts, drafter="none", max_new_tokens=12)) == expected


def logprobs(model, source, target):
    settings = model.generation_config
    start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    inputs = torch.tensor([[start, *target[:-1]]])
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([source]), decoder_input_ids=inputs).logits[0]
    return logits.log_softmax(-1)[range(len(target)), target].tolist()


def assert_logprobs_match(exported, model, ids=range(10, 30)):
    source, target = list(ids), [*reversed(ids), model.config.eos_token_id]
    with Generator(exported, "cpu", threads=1) as generator:
        assert generator.score(source, target).logprobs == pytest.approx(logprobs(model, source, target), abs=5e-4)


def fingerprint(bundle):
    return Bundle.open(bundle).manifest.fingerprint


def change_json(path, **fields):
    """A field given as None is removed."""
    merged = json.loads(path.read_text()) | fields
    path.write_text(json.dumps({name: value for name, value in merged.items() if fields.get(name, 0) is not None}))
