"""One part of gpu_report.py: one model at one precision, on each device. It prints Markdown."""

import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import transformers

from seqdraft import Generator, export_bundle, id_tokenizer
from seqdraft.generator import session_of

T5 = {"model_type": "t5", "decoder_start_token_id": 0}
GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
MODELS: dict[str, dict[str, Any]] = {  # transformers' defaults are the sizes of t5-small and bart-large
    "t5-small": T5,
    "flan-t5-base": T5 | GATED | {"d_model": 768, "d_ff": 2048, "num_layers": 12, "num_heads": 12},
    "bart-large": {"model_type": "bart", "forced_eos_token_id": None},
    "tiny": T5 | {"vocab_size": 96, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2},
}
TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# How far below transformers' best fp32 score a token may lie, in standard deviations of the scores.
TIES = {"fp32": 0.001, "fp16": 0.03, "bf16": 0.25}
BLOCKS, RATES, BLOCK = (0, 4, 8, 16, 32), (0.0, 0.5, 0.8, 0.95), 8
SOURCE, CHECKED = 32, 8  # tokens in a source, and sources whose outputs are checked
SEARCH = {"num_beams": 1, "do_sample": False}

Ids = list[int]


def random_model(name: str, device: str) -> Any:
    """The usual initialisation repeats one token for ever, which would hide a wrong cache. These outputs vary."""
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(**MODELS[name]))
        for key, weight in model.named_parameters():
            if key.endswith("bias"):
                weight.normal_(0, 0.02)
            elif weight.ndim == 1:  # mixed signs keep a tied head from choosing the token that was just read
                weight.normal_().sign_()
            elif any(part in key for part in ("shared", "embed_", "lm_head", "relative_attention_bias")):
                weight.normal_()
            else:
                gain = 0.3 if key.endswith(".q.weight") else 0.4 if ".o." in key or ".out_proj" in key else 1.0
                weight.normal_(0, gain / weight.shape[1] ** 0.5)
                weight -= weight.mean(1, keepdim=True)  # or ReLU's mean would add up to one direction
    model.generation_config.eos_token_id = model.config.vocab_size - 1
    model.get_output_embeddings().weight.data[-1] = 0  # so that it is never the best, and lengths are as asked
    return model.eval()


class SetRate:
    """A drafter that knows the outputs, and gets each token right with a set chance."""

    def __init__(self, sources: Sequence[Ids], outputs: Sequence[Ids], rate: float) -> None:
        draw = random.Random(0).random
        self._known = {
            tuple(source): [token if draw() < rate else 4 + (token == 4) for token in output]
            for source, output in zip(sources, outputs, strict=True)
        }

    def draft(self, rows: Sequence[Any], block_size: int) -> list[Ids]:
        return [self._known[tuple(row.source)][len(row.output) :][:block_size] for row in rows]


def seconds(call: Callable[[], Any], warm: int = 2, rounds: int = 3) -> float:
    times = []
    for _ in range(warm + rounds):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times[warm:])


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|")


def heading(title: str, *columns: object) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


class Part:
    def __init__(self, model: Any, precision: str, batches: list[int], tokens: int) -> None:
        self.model, self.precision, self.batches, self.tokens, self.failed = model, precision, batches, tokens, False
        self.sources = torch.randint(4, model.config.vocab_size - 1, (max(CHECKED, *batches), SOURCE)).tolist()
        self.generators: dict[str, Generator] = {}

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.failed = True
            traceback.print_exc(-2)

    def ours(self, generator: Generator, count: int, **options: Any) -> list[Any]:
        options = {"drafter": "none", "batch_size": count, "max_new_tokens": self.tokens, **SEARCH, **options}
        return generator.generate(self.sources[:count], **options)

    def outputs(self, generator: Generator, count: int, **options: Any) -> list[Ids]:
        return [result.token_ids for result in self.ours(generator, count, **options)]

    def theirs(self, count: int, **options: Any) -> list[Ids]:
        source = torch.tensor(self.sources[:count], device=self.model.device)
        options = {"attention_mask": torch.ones_like(source), "max_new_tokens": self.tokens, **SEARCH, **options}
        return self.model.generate(source, **options)[:, 1:].tolist()

    def shortfall(self, outputs: Sequence[Ids]) -> float:
        """The furthest that any token lies below transformers' best score after the same tokens."""
        worst, start, device = 0.0, self.model.generation_config.decoder_start_token_id, self.model.device
        for source, output in zip(self.sources, outputs, strict=False):
            given, read = (torch.tensor([ids], device=device) for ids in (source, [start, *output[:-1]]))
            scores = self.model(given, decoder_input_ids=read).logits[0]
            gaps = (scores.amax(1) - scores[range(len(output)), output]) / scores.std(1)
            worst = max(worst, gaps.nan_to_num(float("inf")).max().item())
        return worst

    def check_tokens(self) -> None:
        expected, beams, first = self.theirs(CHECKED), self.theirs(CHECKED, num_beams=4), {}
        distinct = len({token for output in expected for token in output})
        title = f"Outputs of {CHECKED} sources, against transformers in fp32 ({distinct} distinct tokens)."
        title += f" A token may fall {TIES[self.precision]} standard deviations short of the best score."
        heading(title, "Device", "Search", "Equal", "Equal to the first device's", "Worst shortfall", "Result")
        drafted = {"drafter": SetRate(self.sources[:CHECKED], expected, 0.7), "block_size": BLOCK}
        searches = {"plain": {}, "drafted": drafted, "3 at a time": drafted | {"batch_size": 3}}
        for device, generator in self.generators.items():
            for search, options in (searches | {"4 beams": {"num_beams": 4}}).items():
                with self.guarded():
                    outputs = self.outputs(generator, CHECKED, **options)
                    wanted = expected if search in searches else beams
                    equal, alike = (
                        sum(map(list.__eq__, outputs, other)) for other in (wanted, first.setdefault(search, outputs))
                    )
                    if search in searches:
                        passed = (worst := self.shortfall(outputs)) <= TIES[self.precision]
                    else:  # beams meet many more ties, and only fp32 settles most of them alike
                        worst, passed = "", self.precision != "fp32" or equal > CHECKED / 2
                    self.failed |= not passed
                    verdict = "FAILED" if not passed else "passed" if worst != "" or self.precision == "fp32" else ""
                    row(device, search, equal, alike, worst, verdict)

    def time_steps(self) -> None:
        heading("Milliseconds for a step, host included, by drafted tokens.", "Device", "Batch", *BLOCKS)
        for device, generator in self.generators.items():
            for batch in self.batches:
                with self.guarded():
                    row(device, batch, *(1e3 * self._step(generator, batch, block) for block in BLOCKS))

    def time_calls(self) -> None:
        title = (
            f"Milliseconds for a call of {self.tokens} tokens. Each of {BLOCK} drafted tokens is right at a set rate."
        )
        heading(title, "Device", "Batch", "transformers", "No drafts", *(f"Rate {rate}" for rate in RATES))
        self.model.to(TYPES[self.precision])
        for batch in sorted({self.batches[0], self.batches[-1]}):
            theirs: float | str = "failed"
            with self.guarded():
                theirs = 1e3 * seconds(partial(self.theirs, batch), warm=1, rounds=1)
            for device, generator in self.generators.items():
                with self.guarded():
                    outputs, cells = self.outputs(generator, batch), []
                    for rate in RATES:
                        drafter = SetRate(self.sources[:batch], outputs, rate)
                        call = partial(self.ours, generator, batch, drafter=drafter, block_size=BLOCK)
                        # After a tie the known outputs are wrong, which shows here as more steps.
                        steps = statistics.mean(result.steps for result in call())
                        cells.append(f"{1e3 * seconds(call, warm=1):.1f} in {steps:.0f} steps")
                    row(device, batch, theirs, 1e3 * seconds(partial(self.ours, generator, batch)), *cells)

    def _step(self, generator: Generator, batch: int, block: int) -> float:
        """The median time between calls of the verifier, with every draft rejected."""
        verifier, marks = session_of(generator).loop.verifier, []
        wrong = SetRate(self.sources, [[5] * (2 * block + 24)] * len(self.sources), 0)

        def observe(verdicts: Sequence[Any]) -> None:
            if len(verdicts[0].block.tokens) == block + 1:
                marks.append(time.perf_counter())

        verifier.observer = observe
        try:
            options = {"drafter": wrong, "block_size": block} if block else {}
            self.ours(generator, batch, max_new_tokens=block + 24, **options)
        finally:
            verifier.observer = None
        return statistics.median(later - earlier for earlier, later in pairwise(marks[3:]))


def main(name: str, precision: str, devices: str, batches: str, tokens: str, torch_device: str) -> bool:
    transformers.logging.set_verbosity_error()
    model = random_model(name, torch_device)
    part = Part(model, precision, [int(size) for size in batches.split(",")], int(tokens))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack, torch.no_grad():
        tokenizer = id_tokenizer(model.config.vocab_size)
        bundle = export_bundle(model, folder, precision=precision, tokenizer=tokenizer, max_source=64, max_output=128)
        for device in devices.split(","):
            with part.guarded():
                part.generators[device] = generator = stack.enter_context(Generator(bundle, device))
                print(f"- {device}: {session_of(generator).engine.hardware}")
        for measure in (part.check_tokens, part.time_steps, part.time_calls):
            with part.guarded():
                measure()
    return part.failed


if __name__ == "__main__":
    sys.exit(int(main(*sys.argv[1:])))
