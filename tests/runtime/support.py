"""Drafters with a script, and transformers' results in the forms that ours take."""

import random

import torch

from seqdraft import Draft
from seqdraft.generator import request_of
from seqdraft.runtime.request.stream import finish
from tests import tiny

STYLES = ("right", "wrong", "spoilt", "end inside", "past the end", "empty", "too long", "overconfident")


class Scripted:
    """Knows each source's true output, and drafts it well or badly in styles picked at random."""

    def __init__(self, generator, texts, outputs, styles=("right",), seed=0):
        sources = [generator.encode(text) if isinstance(text, str) else text for text in texts]
        self._outputs = {tuple(source): output for source, output in zip(sources, outputs, strict=True)}
        self._styles, self._rng = styles, random.Random(seed)

    def draft(self, rows, block_size):
        return [self._draft(row, block_size) for row in rows]

    def _draft(self, row, block_size):
        rng, rest = self._rng, self._outputs[row.source][len(row.output) :]
        noise = rng.choices(range(tiny.VOCABULARY), k=3 * block_size + 70)
        cut = rng.randint(0, min(len(rest), block_size))
        return {
            "right": rest,
            "wrong": [(token + 1) % tiny.VOCABULARY for token in rest],
            "spoilt": rest[:cut] + noise[:1] + rest[cut + 1 :],
            "end inside": [*rest[:cut], row.source[-1], *rest[cut:]],
            "past the end": rest + rest,
            "empty": [],
            "too long": rest[:cut] + noise,
            "overconfident": Draft(noise[:4], [7.0, float("nan"), float("inf"), -1.0]),
        }[rng.choice(self._styles)]


class Thicket:
    """Hides true continuations among doubled branches, end tokens in mid-branch, and branches past any limit."""

    def __init__(self, outputs, seed=0):
        """`outputs` maps a source to the outputs that a search really goes through."""
        self._outputs, self._rng = outputs, random.Random(seed)

    def draft(self, rows, block_size):
        return [self._draft(row) for row in rows]

    def _draft(self, row):
        rng, done, tokens, parents = self._rng, len(row.output), [], []
        true = [list(output[done:]) for output in self._outputs[row.source] if tuple(output[:done]) == row.output]
        for _ in range(rng.randint(1, 5)):
            rest, noise = rng.choice(true or [[]]), rng.choices(range(tiny.VOCABULARY), k=rng.choice([1, 2, 60]))
            cut = rng.randint(0, 4)
            branch = rng.choice([rest[:cut], rest[:cut] + noise, [*rest[:cut], row.source[-1], *rest[cut:]], rest[:6]])
            parent = rng.choice([-1, -1, -1, *range(len(tokens))[:2]])
            for token in branch:
                tokens.append(token)
                parents.append(parent)
                parent = len(tokens) - 1
        return Draft(tokens, [rng.choice([0.5, 0.99]) for _ in tokens], parents)


class Watcher:
    """Drafts nothing. It records the rows of each step, and then calls `hook` with the step's number."""

    def __init__(self, hook=lambda step: None):
        self.steps, self._hook = [], hook

    def draft(self, rows, block_size):
        self.steps.append([row.source for row in rows])
        self._hook(len(self.steps))
        return [[] for _ in rows]


def teacher_forced(checkpoint, text, output):
    """transformers' log-probabilities [len(output) + 1, vocabulary]: before each token, and after the last."""
    model, tokenizer = tiny.load(str(checkpoint))
    read = torch.tensor([[model.generation_config.decoder_start_token_id, *output]])
    with torch.no_grad():
        return model(torch.tensor([tokenizer(text).input_ids]), decoder_input_ids=read).logits[0].log_softmax(-1)


def logprobs(checkpoint, text, output):
    return teacher_forced(checkpoint, text, output)[range(len(output)), output].tolist()


def guided(generator, source, guide, **options):
    """The result for a source whose drafters are to copy `guide`, as if the model copied its source."""
    request = request_of(generator, [source], options)
    request.job.waiting[0].row.guide = tuple(guide)
    finish(request.session.dispatcher, request.job)
    return request.results()[0]
