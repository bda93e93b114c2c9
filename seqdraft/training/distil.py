"""Distillation: the verifier's own outputs for some sources, with the states that it had on the way.

The states are copied out of the decoding loop, so training never runs the verifier again. Everything is
cached in shards named by their content, which is how the next kind reuses them and how a rerun resumes.
"""

import logging
import pickle
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple, cast

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from seqdraft.bundle.cache import cache_folder, digest
from seqdraft.bundle.staging import staged_file
from seqdraft.errors import SeqdraftError
from seqdraft.generator import Generator, session_of
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.output import ModelOutput
from seqdraft.runtime.request.text import TextRequest
from seqdraft.runtime.session import Session

log = logging.getLogger("seqdraft")

SHARD_VERSION = 1
SHARD_LINES = 1024
SHARD_TOKENS = 32768  # the source tokens in one shard
BATCH_SIZE = 64
BATCH_TOKENS = 8192
GREEDY = {"do_sample": False, "num_beams": 1}  # a drafter learns one output at a time, whatever the checkpoint asks


class Source(NamedTuple):
    """A text, or a window of audio."""

    key: Ids | str  # its token ids, or a checksum of its samples
    positions: int  # in the encoder's output
    samples: np.ndarray | None = None


class Example(NamedTuple):
    source: np.ndarray  # [source] ids. Audio has none, and gets zeros
    target: np.ndarray  # [target] ids, without the start token
    memory: np.ndarray  # [source, width], the encoder's output
    states: np.ndarray  # [target, width], the decoder's output that chose each token


def shard_sources(sources: Iterable[Source]) -> Iterator[list[Source]]:
    shard: dict[Ids | str, Source] = {}
    tokens = 0
    for source in sources:
        shard[source.key], tokens = source, tokens + source.positions
        if len(shard) == SHARD_LINES or tokens >= SHARD_TOKENS:
            yield list(shard.values())
            shard, tokens = {}, 0
    if shard:
        yield list(shard.values())


def read_shard(path: Path, *, states: bool = True) -> list[Example]:
    """A shard's examples. Without `states`, the encoder's and the decoder's outputs are left empty."""
    with safe_open(path, "numpy") as file:
        read, stored, columns = file.get_tensor, file.keys(), []
        for part in Example._fields:
            ends = read("source_ends" if part in ("source", "memory") else "target_ends")
            if part in ("memory", "states") and not states:
                columns.append([np.empty(0)] * len(ends))
            else:
                columns.append(np.split(read(part) if part in stored else np.zeros(ends[-1], np.int32), ends[:-1]))
    return [Example(*fields) for fields in zip(*columns, strict=True)]


def has_ids(shard: Path) -> bool:
    """Whether a shard stores its sources. A shard of texts does, but audio would be too large."""
    with safe_open(shard, "numpy") as file:
        return "source" in file.keys()  # noqa: SIM118


class Distiller:
    """Takes over a generator, whose loop records its hidden states from then on."""

    prompt_length = 0  # tokens that start every target, and are forced and never drafted

    def __init__(self, generator: Generator, options: Mapping[str, Any]) -> None:
        self._generator, self._options = generator, dict(options)
        self.start = self._start()
        self._recorder = _Recorder(session_of(generator))
        manifest = session_of(generator).bundle.manifest
        model = (manifest.fingerprint, manifest.precision, manifest.generation, manifest.capacity.output)
        self.folder = cache_folder() / "distilled" / digest(SHARD_VERSION, model, sorted(options.items()))

    def encoded(self, sources: Iterable[Any], reading: Mapping[str, Any]) -> Iterator[Source]:
        """Each source that is not blank. `reading` has the options of `generate` that shape a source."""
        reader = self._call({**self._options, **reading}).reader
        for index, item in enumerate(sources):
            if not isinstance(item, str):
                item = item.tolist() if hasattr(item, "tolist") else item
            elif not (item := item.rstrip("\r\n")).strip():
                continue
            yield Source(ids := reader.source(item, index).ids, len(ids))

    def shards(self, sources: Iterable[Source]) -> list[Path]:
        """Distil whatever the cache lacks, and return the files that cover these sources."""
        paths: dict[Path, None] = {}
        lines = left = tokens = 0
        # Every source is read first, so that a bad one is found at once and the estimate knows the total.
        with TemporaryFile() as waiting:
            for shard in shard_sources(sources):
                if self.path(shard) not in paths and not self.has(shard):
                    left, tokens = left + len(shard), tokens + sum(source.positions for source in shard)
                    pickle.dump(shard, waiting)
                paths[self.path(shard)], lines = None, lines + len(shard)
            if lines:
                log.info("Distilling %s of %s sources into %s.", f"{left:,}", f"{lines:,}", self.folder)
            waiting.seek(0)
            started, read = time.monotonic(), 0
            while left:
                self.distil(shard := pickle.load(waiting))
                left, read = left - len(shard), read + sum(source.positions for source in shard)
                minutes = (time.monotonic() - started) * (tokens - read) / read / 60
                log.info("Distilled %s of %s, about %.1f min left.", f"{lines - left:,}", f"{lines:,}", minutes)
        return list(paths)

    def path(self, sources: Sequence[Source]) -> Path:
        return self.folder / f"{digest([source.key for source in sources])}.safetensors"

    def has(self, sources: Sequence[Source]) -> bool:
        try:
            with safe_open(self.path(sources), "numpy"):
                return True
        except (OSError, SafetensorError):
            return False

    def distil(self, sources: Sequence[Source]) -> None:
        """Write the shard of these sources, no two of which are the same."""
        memories, states = self._recorder.restart()
        keys, targets = zip(*self._outputs(sources), strict=True)
        arrays = {
            "source_ends": np.cumsum([source.positions for source in sources]),
            "target": np.concatenate(targets, dtype=np.int32),
            "target_ends": np.cumsum([len(target) for target in targets]),
            "memory": np.concatenate([memories.pop(key) for key in keys]),
            "states": np.concatenate(
                [states.pop(key)[: len(target)] for key, target in zip(keys, targets, strict=True)]
            ),
        }
        if sources[0].samples is None:
            arrays["source"] = np.concatenate([source.key for source in sources], dtype=np.int32)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with staged_file(self.path(sources)) as staged:
                save_file(arrays, staged)
        except (OSError, SafetensorError) as error:
            raise SeqdraftError(
                f"Could not write distilled targets to {self.folder}: {error}. Free some space there, or set "
                "SEQDRAFT_CACHE to another folder. What has been distilled so far is kept."
            ) from error

    def _start(self) -> int:
        return cast(int, self._call(self._options).settings.constraints.decoder_start_token_id)

    def _outputs(self, sources: Sequence[Source]) -> list[tuple[object, Sequence[int]]]:
        """Each source's key in the recorder, and its greedy output."""
        limits = {"batch_size": BATCH_SIZE, "batch_tokens": BATCH_TOKENS}
        ids: list[Any] = [source.key for source in sources]
        results = self._generator.generate(ids, drafter="none", warn_unknown=False, **limits, **self._options | GREEDY)
        return [(source, result.token_ids) for source, result in zip(ids, results, strict=True)]

    def _call(self, options: Mapping[str, Any]) -> TextRequest:
        return TextRequest(session_of(self._generator), {**options, **GREEDY})


class _Recorder:
    """Keeps each row's encoder output and decoder states in float16: by its source's ids, or for audio by the row."""

    def __init__(self, session: Session) -> None:
        self._batch, self._memory = session.batch, session.observe(self._record)
        self.restart()

    def restart(self) -> tuple[dict[object, np.ndarray], dict[object, list[np.ndarray]]]:
        self._memories: dict[object, np.ndarray] = {}
        self._states: dict[object, list[np.ndarray]] = {}
        return self._memories, self._states

    def _record(self, model_outputs: Sequence[ModelOutput]) -> None:
        download, last = self._batch.engine.download, model_outputs[-1]
        hidden = _halved(download(last.batch_output.states.tensor().rows(0, last.first + len(last.ids))))
        for model_output in model_outputs:
            block, ids, first = model_output.block, model_output.ids, model_output.first
            source = block.row.source
            if (key := source if isinstance(source, tuple) else block.row) not in self._memories:
                memory = download(self._batch.pool.view(self._memory).rows(block.row.slot.index, 1))
                self._memories[key], self._states[key] = _halved(memory[0, 0, : len(source)]), []
            self._states[key] += list(hidden[first : first + len(ids)])


def _halved(array: np.ndarray) -> np.ndarray:
    return array.clip(-6e4, 6e4).astype(np.float16)
