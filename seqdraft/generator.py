"""The public `Generator`."""

import asyncio
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

from seqdraft.bundle.cache import cache_folder
from seqdraft.bundle.folder import Bundle, checksum
from seqdraft.bundle.held import Damaged
from seqdraft.documents.texts import agenerate_with_terms, generate_with_terms
from seqdraft.engines import open_engine
from seqdraft.engines.base import Engine
from seqdraft.errors import Option, OptionError, SeqdraftError
from seqdraft.export.entry import ModelSource, in_half_precision, open_bundle
from seqdraft.runtime.drafters.base import DrafterSet
from seqdraft.runtime.drafters.user import Drafter
from seqdraft.runtime.processors.callbacks import Observer
from seqdraft.runtime.request.inputs import Item, Reader, checked_ids, listed, sources_of
from seqdraft.runtime.request.notices import lost_text, warn_once
from seqdraft.runtime.request.stream import AsyncStream, Collect, PieceCutter, Stream, finish, finished
from seqdraft.runtime.request.text import TextRequest, scoring
from seqdraft.runtime.result import Result
from seqdraft.runtime.scheduler import Timings
from seqdraft.runtime.session import Session, Sessions
from seqdraft.runtime.settings.groups import Notice
from seqdraft.runtime.settings.options import for_stream, whole_number
from seqdraft.runtime.speculation.loader import Openers
from seqdraft.runtime.speculation.registry import KINDS
from seqdraft.speech.audio import Sound
from seqdraft.speech.request import SpeechRequest
from seqdraft.speech.transcript import Transcript
from seqdraft.speech.transcription import Segments, atranscribe, transcribe

log = logging.getLogger("seqdraft")


class Generator:
    """Generates from a bundle, a checkpoint folder or a Hub id. It is safe to share between threads and tasks.

    A checkpoint is exported into the user's cache on first use. A transformers model in memory needs its
    `tokenizer`. `max_cache_bytes` caps the attention caches of the model and its drafters, and with them the batch.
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

        def start(bundle: Bundle) -> None:
            self.__setstate__(Reference(str(bundle.path), _identity(bundle), device, threads, cap), bundle)
            try:
                self._sessions.current()
            finally:
                bundle.release()  # the session is now its only user

        bundle = open_bundle(model, precision, revision, tokenizer)
        try:
            start(bundle)
        except Damaged:  # a copy in the cache is made again, and the user's own bundle fails once more
            if not bundle.path.is_relative_to(cache_folder().absolute()):
                raise
            start(open_bundle(model, precision, revision, tokenizer, repair=True))

    def __getstate__(self) -> "Reference":
        return self._reference

    def __setstate__(self, reference: "Reference", bundle: Bundle | None = None) -> None:
        # A copy opens on first use: an error while unpickling would hang a multiprocessing pool.
        self._start(reference, partial(_open, reference, bundle))

    def _start(self, reference: "Reference", open_session: Callable[[], Session]) -> None:
        self._reference, self._sessions = reference, Sessions(open_session)
        self._smaller: dict[str, Bundle] = {}
        self._release = weakref.finalize(self, _release, self._sessions, self._smaller)
        self._release.atexit = False  # an exit handler or a daemon thread may still be generating
        self._said: set[Notice] = set()

    @property
    def _session(self) -> Session:
        return self._sessions.current()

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
        return self._session.drafter_loader.available

    @property
    def timings(self) -> Timings:
        """Seconds spent so far in `encode`, `draft`, `verify` and `host`."""
        return replace(self._session.scheduler.timings)

    @overload
    def generate(self, texts: str | Sequence[int], *args: Any, **options: Any) -> Result: ...
    @overload
    def generate(self, texts: Iterable[Item] | None = None, *args: Any, **options: Any) -> list[Result]: ...
    def generate(
        self,
        texts: Item | Iterable[Item] | None = None,
        prefix: str | None = None,
        drafter: str | os.PathLike[str] | Drafter = "auto",
        block_size: int | None = None,
        batch_size: int | None = None,
        max_new_tokens: int | None = None,
        truncate: int | None = None,
        **options: Any,
    ) -> Result | list[Result]:
        """One result for one text, or a list for a list, in order. Token ids may stand in for a text.

        `block_size` fixes how many tokens are drafted in a step, and `truncate` cuts sources to that many
        tokens. `glossary` has terms to keep or replace, as for `generate_document`. Further options have
        transformers' names; docs/usage.md lists them.
        """
        options |= {"prefix": prefix, "drafter": drafter, "block_size": block_size, "batch_size": batch_size}
        options |= {"max_new_tokens": max_new_tokens, "truncate": truncate}
        items, single = sources_of(texts, "texts", options)
        if (terms := options.pop("glossary", None)) is not None:
            results = generate_with_terms(self._session, self.generate, items, terms, options)
            return results[0] if single else results
        request, collect = self._prepare(items, options)
        finish(self._session.dispatcher, request.job)
        return collect()[0] if single else collect()

    async def agenerate(
        self, texts: Item | Iterable[Item] | None = None, prefix: str | None = None, **options: Any
    ) -> Any:
        """`generate` for asyncio. Calls that overlap share batches, and cancelling one frees its rows."""
        items, single = sources_of(texts, "texts", options)
        if (terms := options.pop("glossary", None)) is not None:
            results = await agenerate_with_terms(
                self._session, self.agenerate, items, terms, options | {"prefix": prefix}
            )
            return results[0] if single else results
        request, collect = await asyncio.to_thread(self._prepare, items, options | {"prefix": prefix})
        await finished(self._session.dispatcher, request.job)
        return collect()[0] if single else await asyncio.to_thread(collect)

    def stream(self, text: Item | None = None, prefix: str | None = None, **options: Any) -> Stream:
        """Yield one text's output piece by piece, with the options of `generate`. Stop whenever you like."""
        return Stream(self._pieces(text, options | {"prefix": prefix}))

    def astream(self, text: Item | None = None, prefix: str | None = None, **options: Any) -> AsyncStream:
        """`stream` for `async for`. The call is checked, and its drafter opened, off the loop at the first read."""
        return AsyncStream(partial(self._pieces, text, options | {"prefix": prefix}))

    @overload
    def transcribe(self, audio: Sound, *args: Any, **options: Any) -> Transcript: ...
    @overload
    def transcribe(self, audio: Sequence[Sound], *args: Any, **options: Any) -> list[Transcript]: ...
    def transcribe(
        self,
        audio: Sound | Sequence[Sound],
        language: str | Sequence[str | None] | None = None,
        task: str | None = None,
        timestamps: bool = True,
        **options: Any,
    ) -> Transcript | list[Transcript]:
        """What is said in a file, a path or an array of samples, or in each of a list of them.

        It takes the options of `generate`, and those for speech that docs/speech.md lists.
        """
        options |= {"language": language, "task": task, "timestamps": timestamps}
        return transcribe(speech_request_of(self, options), audio)

    async def atranscribe(
        self,
        audio: Sound | Sequence[Sound],
        language: str | Sequence[str | None] | None = None,
        task: str | None = None,
        timestamps: bool = True,
        **options: Any,
    ) -> Any:
        """`transcribe` for asyncio. Calls that overlap share batches, and cancelling one frees its rows."""
        options |= {"language": language, "task": task, "timestamps": timestamps}
        return await atranscribe(await asyncio.to_thread(speech_request_of, self, options), audio)

    def transcribe_stream(
        self,
        audio: Sound,
        language: str | None = None,
        task: str | None = None,
        timestamps: bool = True,
        **options: Any,
    ) -> Segments:
        """Yield one recording's segments as they are settled, with the options of `transcribe`."""
        options |= {"language": language, "task": task, "timestamps": timestamps}
        return Segments(speech_request_of(self, options), audio, self)

    def score(
        self,
        sources: Item | Iterable[Item],
        targets: Item | Iterable[Item],
        prefix: str | None = None,
        **options: Any,
    ) -> Any:
        """The model's log-probabilities of given outputs: results whose `logprobs` cover the end token too.

        It takes `truncate`, `src_lang`, `tgt_lang` and the batch limits of `generate`.
        """
        (items, single), (outputs, _) = listed(sources, "sources"), listed(targets, "targets")
        if len(outputs) != len(items):
            raise OptionError(f"There are {len(items)} sources and {len(outputs)} targets. Give one for each.")
        results = self.generate(items, prefix, **scoring(self._session, outputs, options))
        return results[0] if single else results

    def encode(
        self,
        text: str,
        prefix: str | None = None,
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
        self._session.warm_up(whole_number("batch_size", batch_size) or 1, self._load_drafters(drafter))

    def close(self) -> None:
        """Free the model's memory. Closing again does nothing."""
        self._sessions.close(self._release)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, items: Sequence[Item], options: Mapping[str, Any]) -> tuple[TextRequest, Collect]:
        return (request := request_of(self, items, options)), partial(self._collect, request)

    def _pieces(self, text: Item | None, options: dict[str, Any]) -> PieceCutter:
        items, _ = sources_of(text, "text", options)
        if len(items) != 1:
            raise OptionError("stream takes one ", Option("text"), ", not several. Call it once for each.")
        if options.pop("glossary", None) is not None:
            raise OptionError(Option("glossary"), " needs the whole output, to put its terms back. Use generate.")
        return PieceCutter(*self._prepare(items, for_stream(options)))

    def _collect(self, request: TextRequest) -> list[Result]:
        results = request.results()
        for message in lost_text(results) if request.options.get("warn_unknown", True) else ():
            log.warning(message)
        return results

    def _load_drafters(self, drafter: Any) -> DrafterSet | None:
        return self._session.drafter_loader.load(self._resolve(drafter))

    def _resolve(self, drafter: Any) -> Any:
        """Open the bundle of a smaller model, where `drafter` names one."""
        if isinstance(drafter, Generator):
            if not (bundle := drafter._session.bundle).closed:
                return bundle
            drafter = bundle.path
        if not isinstance(drafter, str | os.PathLike) or drafter in ("auto", "none", *KINDS):
            return drafter
        if isinstance(drafter, str) and "/" not in drafter and not Path(drafter).exists():
            return drafter  # a misspelt name, which is not worth asking the Hub about
        if (key := os.fspath(drafter)) not in self._smaller:
            (bundle := open_bundle(drafter, repair=True)).check_weights()
            self._smaller[key] = bundle
        return self._smaller[key]


class Reference(NamedTuple):
    """All that is pickled of a Generator. It is the same in every run, so that caches can be keyed by it."""

    bundle: str
    identity: str
    device: str
    threads: int | None
    max_cache_bytes: int | None


def _identity(bundle: Bundle) -> str:
    """Of all that decides a bundle's outputs."""
    names = ("fingerprint", "precision", "capacity", "text", "generation", "prefix")
    return checksum([getattr(bundle.manifest, name) for name in names])


# By path and identity. A pool's forked workers get their Generator pickled, and find their parent's bundle here.
_IN_USE = weakref.WeakValueDictionary[tuple[str, str], Bundle]()


def _open(reference: Reference, bundle: Bundle | None) -> Session:
    path, identity, device, threads, cap = reference
    with ExitStack() as stack:
        if (bundle := bundle or _IN_USE.get((path, identity))) is None or bundle.closed:
            stack.callback((bundle := open_bundle(path)).release)
        if _identity(bundle) != identity:
            raise SeqdraftError(f"The bundle {path} has changed since this Generator was pickled. Open a new one.")
        session = Session(bundle, openers(device, threads), cap)
    _IN_USE[path, identity] = bundle
    return session


def _release(sessions: Sessions, smaller: dict[str, Bundle]) -> None:
    sessions.release()
    while smaller:
        smaller.popitem()[1].release()


# For the package's own commands, server, training and tests. These are not part of the public interface.
def openers(device: str, threads: int | None) -> Openers:
    def engine_on_same_device(other: Bundle, engine: Engine) -> Engine:
        return open_engine(other, engine.device, threads)

    return Openers(partial(open_engine, device=device, threads=threads), engine_on_same_device, in_half_precision)


def generator_on(session: Session) -> Generator:
    """For a session that the caller has opened, on an engine or a clock of its own."""
    generator, bundle = Generator.__new__(Generator), session.bundle
    generator._start(Reference(str(bundle.path), _identity(bundle), session.engine.device, None, None), lambda: session)
    generator._sessions.current()
    return generator


def session_of(generator: Generator) -> Session:
    return generator._session


def request_of(
    generator: Generator, items: Sequence[Item], options: Mapping[str, Any], observer: Observer | None = None
) -> TextRequest:
    """A call to `generate`, checked and tokenised but not yet started."""
    request = TextRequest(generator._session, options, generator._load_drafters, observer).add(items)
    warn_once(request.settings, generator._said)
    return request


def speech_request_of(
    generator: Generator, options: Mapping[str, Any], observer: Observer | None = None
) -> SpeechRequest:
    """The options of a call to `transcribe`, checked."""
    request = SpeechRequest(generator._session, options, generator._load_drafters, observer)
    warn_once(request.settings, generator._said)
    return request
