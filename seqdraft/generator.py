"""The public `Generator`."""

import logging
import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, overload

from seqdraft.bundle.folder import Bundle
from seqdraft.engines import open_engine
from seqdraft.errors import OptionError
from seqdraft.export.entry import ModelSource, open_bundle
from seqdraft.runtime.drafters.base import Drafter
from seqdraft.runtime.drafters.choice import KINDS
from seqdraft.runtime.loop import BATCH_SIZE, BATCH_TOKENS, Job, Timings
from seqdraft.runtime.planning.planner import Planner
from seqdraft.runtime.request.inputs import Item, Reader, checked_ids, listed
from seqdraft.runtime.request.options import NO_DECODING, as_tuple, whole_number
from seqdraft.runtime.request.request import Call
from seqdraft.runtime.request.stream import Stream
from seqdraft.runtime.result import Result
from seqdraft.runtime.session import Session

log = logging.getLogger("seqdraft")

LOSSY_BLOCK = 8  # a relaxed rule's output depends on the block, so that is never left to the clock
MOST_LOGITS = 1 << 25  # in one call, unless batch_size asks for more: long blocks then come in smaller batches


class Generator:
    """Generates from a bundle, a checkpoint folder or a Hub id. It is safe to share between threads.

    A checkpoint is exported into the user's cache on first use. A transformers model in memory needs its
    `tokenizer`. `max_cache_bytes` caps the attention caches, and with them the batch.
    """

    def __init__(
        self,
        model: ModelSource,
        device: str = "auto",
        precision: str | None = None,
        threads: int | None = None,
        *,
        revision: str | None = None,
        tokenizer: Any = None,
        max_cache_bytes: int | None = None,
    ) -> None:
        threads, cap = whole_number("threads", threads), whole_number("max_cache_bytes", max_cache_bytes)
        self._session = session = Session(
            open_bundle(model, precision, revision, tokenizer),
            partial(open_engine, device=device, threads=threads),
            lambda small, engine: open_engine(small, engine.device, threads),
            cap,
        )
        self._release = weakref.finalize(self, session.release)
        self._smaller: dict[str, Bundle] = {}
        self._said: set[str] = set()

    @property
    def device(self) -> str:
        """The device in use, such as `cpu` or `tensorrt:0`. Never `auto`."""
        return self._session.engine.device

    @property
    def precision(self) -> str:
        return self._session.bundle.manifest.precision

    @property
    def drafters(self) -> tuple[str, ...]:
        """The named drafters that this bundle has on this device, beside `auto` and `none`."""
        return self._session.drafters.available

    @property
    def timings(self) -> Timings:
        """Seconds spent so far in `encode`, `draft`, `verify` and `host`."""
        return replace(self._session.loop.timings)

    @overload
    def generate(self, texts: str | Sequence[int], *args: Any, **options: Any) -> Result: ...
    @overload
    def generate(self, texts: Iterable[Item], *args: Any, **options: Any) -> list[Result]: ...
    def generate(
        self,
        texts: Item | Iterable[Item],
        prefix: str = "",
        drafter: str | os.PathLike[str] | Drafter = "auto",
        block_size: int | None = None,
        batch_size: int | None = None,
        max_new_tokens: int | None = None,
        truncate: int | None = None,
        **options: Any,
    ) -> Result | list[Result]:
        """One result for one text, or a list for a list, in order. Token ids may stand in for a text.

        `block_size` fixes how many tokens are drafted in a step, and `truncate` cuts sources to that many
        tokens. Further options have transformers' names; docs/usage.md lists them.
        """
        items, single = listed(texts, "texts")
        options |= {"prefix": prefix, "truncate": truncate, "max_new_tokens": max_new_tokens}
        call, job = self._prepare(items, drafter=drafter, block_size=block_size, batch_size=batch_size, **options)
        self._session.turns.submit(job)
        try:
            self._session.turns.run(job)
        finally:
            job.cancelled = True
        return call.results()[0] if single else call.results()

    def stream(self, text: Item, prefix: str = "", **options: Any) -> Stream:
        """Yield one text's output piece by piece, with the options of `generate`. Stop whenever you like."""
        items, single = listed(text, "text")
        if not single:
            raise OptionError("stream takes one text, not a list. Call it once for each, or use generate.")
        call, job = self._prepare(items, prefix=prefix, **options)
        return Stream(self._session.turns, self._session.text, call, job, owner=self)

    def score(
        self, sources: Item | Iterable[Item], targets: Item | Iterable[Item], prefix: str = "", **options: Any
    ) -> Any:
        """The model's log-probabilities of given outputs: results whose `logprobs` cover the end token too.

        It takes `truncate`, `src_lang`, `tgt_lang` and the batch limits of `generate`.
        """
        (items, single), (outputs, _) = listed(sources, "sources"), listed(targets, "targets")
        for name in options.keys() - {"truncate", "src_lang", "tgt_lang", "batch_size", "batch_tokens"}:
            raise OptionError(f"score does not take {name}: the output is given, so nothing is decoded.")
        if len(outputs) != len(items):
            raise OptionError(f"There are {len(items)} sources and {len(outputs)} targets. Give one for each.")
        call = Call(
            self._session.batch,
            self._session.text,
            NO_DECODING | {name: options.get(name) for name in ("src_lang", "tgt_lang")},
        )
        if not (ends := as_tuple(call.settings.constraints.eos_token_id)):
            raise OptionError("This model has no end token to score. Use generate with target_prefix and logprobs.")
        whole = [call.reader.target(output, index) for index, output in enumerate(outputs)]
        whole = [ids if ids and ids[-1] in ends else ids + ends[:1] for ids in whole]
        results = self.generate(items, prefix, "none", target_prefix=whole, logprobs=True, **NO_DECODING, **options)
        return results[0] if single else results

    def encode(
        self,
        text: str,
        prefix: str = "",
        truncate: int | None = None,
        *,
        src_lang: str | None = None,
        tgt_lang: str | None = None,
    ) -> list[int]:
        """The token ids that the encoder would read for this text."""
        limit = self._session.batch.max_source
        reader = Reader(self._session.text, self._session.bundle.manifest, limit, prefix, truncate, src_lang, tgt_lang)
        return list(reader.source(text, 0).ids)

    def decode(self, token_ids: Sequence[int], *, special_tokens: bool = False) -> str:
        """The text of an output's token ids."""
        ids = checked_ids(token_ids, self._session.bundle.manifest.architecture.decoder.vocab_size, 0)
        return self._session.text.decode(ids, special_tokens=special_tokens)

    def warmup(self, batch_size: int = 1, drafter: str | os.PathLike[str] | Drafter = "auto") -> None:
        """Load the model's graphs and a drafter's. On a GPU, capture the verifier for batches up to this size."""
        planner = self._session.drafters.planner(self._resolve(drafter))
        self._session.warm_up(whole_number("batch_size", batch_size) or 1, planner)

    def close(self) -> None:
        """Free the model's memory. Closing again does nothing."""
        self._session.turns.close(self._release)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(
        self,
        items: Sequence[Item],
        drafter: Any = "auto",
        block_size: int | None = None,
        batch_size: int | None = None,
        batch_tokens: int | None = None,
        **options: Any,
    ) -> tuple[Call, Job]:
        self._session.turns.check_open()
        if options.get("max_new_tokens") is None:
            options.pop("max_new_tokens", None)  # not given, so the checkpoint's own stands
        call, most = Call(self._session.batch, self._session.text, options), self._session.batch.max_block
        if (block_size := whole_number("block_size", block_size, 0)) and block_size > most:
            raise OptionError(
                f"block_size is {block_size}, but this bundle takes blocks of at most {most} tokens. "
                "Ask for fewer, or export (and build) with a larger --max-block."
            )
        planner = self._planner(call, drafter, block_size, options)
        if call.settings.acceptance.lossy and block_size is None:
            block_size = min(LOSSY_BLOCK, most)
        if batch_size is None and (block_size or options.get("target_prefix") is not None):
            each = ((block_size or most) + 1) * self._session.bundle.manifest.architecture.decoder.vocab_size
            if MOST_LOGITS // each < BATCH_SIZE:
                batch_size, batch_tokens = max(1, MOST_LOGITS // each), batch_tokens or BATCH_TOKENS
        limits = whole_number("batch_size", batch_size), whole_number("batch_tokens", batch_tokens)
        searches = call.searches(items, drafting=planner is not None, fixed_block=block_size is not None)
        return call, Job(searches, planner, block_size, *limits)

    def _planner(self, call: Call, drafter: Any, block_size: int | None, options: dict[str, Any]) -> Planner | None:
        name = drafter if isinstance(drafter, str) else "a drafter"
        if call.settings.beams.num_beams > 1:
            drafting = {
                "drafter": name not in ("auto", "none"),
                "block_size": block_size,
                "guess": options.get("guess") is not None,
            }
            for option in (option for option, given in drafting.items() if given):
                raise OptionError(f"{option} cannot be combined with num_beams: beam search does not draft.")
            if name == "auto":
                self._say_once("Beam search does not draft, so it runs one token a step.")
            return None
        if "num_beams" not in options and (beams := self._session.bundle.manifest.generation.get("num_beams", 1)) != 1:
            self._say_once(f"The checkpoint asks for {beams} beams, but seqdraft uses one unless you set num_beams.")
        if options.get("guess") is not None and name not in ("auto", "input"):
            raise OptionError(f"guess cannot be combined with drafter={drafter!r}. Use auto or input.")
        if name == "none" and call.settings.acceptance.lossy:
            raise OptionError("Relaxed acceptance cannot be combined with drafter='none': there is no draft to accept.")
        return self._session.drafters.planner(self._resolve(drafter)) if block_size != 0 else None

    def _resolve(self, drafter: Any) -> Any:
        """Open the bundle of a smaller model, where `drafter` names one."""
        if isinstance(drafter, Generator):
            return drafter._session.bundle
        if not isinstance(drafter, str | os.PathLike) or drafter in ("auto", "none", *KINDS):
            return drafter
        if isinstance(drafter, str) and "/" not in drafter and not Path(drafter).exists():
            return drafter  # a misspelt name, which is not worth asking the Hub about
        if (key := os.fspath(drafter)) not in self._smaller:
            self._smaller[key] = open_bundle(drafter)
        return self._smaller[key]

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message)


def session_of(generator: Generator) -> Session:
    """For the package's own commands, server and training. It is not part of the public interface."""
    return generator._session
