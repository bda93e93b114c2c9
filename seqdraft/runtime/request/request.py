"""The parts of a call that text and speech share: its settings, logits processors, drafters and batch limits."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from seqdraft.bundle.manifest import Task
from seqdraft.errors import Option, OptionError
from seqdraft.runtime.drafters.base import DrafterSet
from seqdraft.runtime.processors.callbacks import Callbacks, Observer
from seqdraft.runtime.processors.logits import SharedProcessors
from seqdraft.runtime.processors.stops import StopStrings
from seqdraft.runtime.processors.tables import TokenTables
from seqdraft.runtime.session import Session
from seqdraft.runtime.settings.groups import Settings
from seqdraft.runtime.settings.options import CALLBACKS, SCHEDULING_OPTIONS, whole_number

# The output of relaxed acceptance depends on the block size, so the size is then fixed and never adaptive.
LOSSY_BLOCK = 8
INSTEAD = {"text": "Use generate, or a Whisper model.", "speech": "Use transcribe, or another model."}


class Request(ABC):
    """Building a request checks the options, before the loop does any work for the call. Any thread may build one."""

    task: Task

    def __init__(
        self,
        session: Session,
        options: Mapping[str, Any],
        load_drafters: Callable[[Any], DrafterSet | None] = lambda _: None,
        observer: Observer | None = None,
    ) -> None:
        session.dispatcher.check_open()
        self.session, self.options, self.manifest = session, options, session.bundle.manifest
        if (task := self.manifest.architecture.task) != self.task:
            raise OptionError(f"{self.manifest.origin.model} reads {task}, not {self.task}. {INSTEAD[task]}")
        callbacks = Callbacks(options, self._fail, observer)
        given = {name: value for name, value in options.items() if name not in (*SCHEDULING_OPTIONS, *CALLBACKS)}
        if given.get("max_new_tokens") is None:
            given.pop("max_new_tokens", None)  # None means not given, so the checkpoint's own limit applies
        self.settings = settings = self._read(given | callbacks.replaced())
        self.block_size = self._block_size()
        if (drafter := options.get("drafter", "auto")) == "none" and settings.acceptance.lossy:
            none = Option("drafter", "none")
            raise OptionError("Relaxed acceptance cannot be combined with ", none, ": there is no draft to accept.")
        if options.get("guess") is not None and not self._takes_guess(drafter):
            raise OptionError(
                Option("guess"), " cannot be combined with ", Option("drafter", drafter), ". Use auto or input."
            )
        self.drafters = None if self.block_size == 0 else load_drafters(drafter)
        strings, seconds, engine = settings.stopping.strings, settings.stopping.max_time, session.engine
        self.shared = SharedProcessors(
            TokenTables(settings.constraints),
            StopStrings(strings, session.text.decode_with_specials) if strings else None,
            None if seconds is None else time.monotonic() + seconds,  # opening a drafter is not counted
            callbacks or None,
            engine.limit("edits"),
            engine.synchronises,
        )
        self.batch_size, self.batch_tokens = (
            whole_number(name, options.get(name)) for name in ("batch_size", "batch_tokens")
        )

    @abstractmethod
    def _read(self, given: dict[str, Any]) -> Settings:
        """Take the task's own options, and resolve the others against the checkpoint's settings."""

    @abstractmethod
    def _takes_guess(self, drafter: Any) -> bool: ...

    @abstractmethod
    def _fail(self, error: Exception) -> None:
        """Fail the call with an error that the caller's own code raised."""

    def _block_size(self) -> int | None:
        """The fixed block size, or None to leave the length of drafts to the speculator."""
        most = self.session.batch.max_block
        if (block_size := whole_number("block_size", self.options.get("block_size"), 0)) and block_size > most:
            raise OptionError(
                Option("block_size"),
                f" is {block_size}, but this bundle takes blocks of at most {most} tokens. "
                "Ask for fewer, or export (and build) with a larger --max-block.",
                limit=most,
            )
        return min(LOSSY_BLOCK, most) if self.settings.acceptance.lossy and block_size is None else block_size
