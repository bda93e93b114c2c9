"""The training loop: it keeps to a budget, keeps the best weights, and can be interrupted and resumed."""

import logging
import pickle
import statistics
import time
from collections import deque
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from seqdraft.bundle.staging import staged_file
from seqdraft.errors import Option, SeqdraftError
from seqdraft.training.corpus import Corpus
from seqdraft.training.kinds import count_steps
from seqdraft.training.network import Network
from seqdraft.training.optimiser import Optimiser

log = logging.getLogger("seqdraft")

BLOCK_SIZE = 8  # the block size at which tokens per step are reported
REPORTS = 6
SAVE_SECONDS = 60
LOAD_SECONDS = 10  # the period over which the use of the cores is measured
LAST_LOAD_SECONDS = 3  # the shortest such period, at the end of a run
MIN_CORE_SHARE = 0.75  # threads that each get less of a core than this spend their time waiting for one another


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    reports: int = 0
    untrained: float = 0.0  # the held-out tokens per step before training
    best: float = 0.0


class LoadWatch:
    """Says, once, that the machine is too busy for training's threads."""

    def __init__(self) -> None:
        self._since, self._said = (time.monotonic(), time.process_time()), False

    def check(self, least_seconds: float) -> None:
        seconds, threads = time.monotonic() - self._since[0], torch.get_num_threads()
        if self._said or seconds < least_seconds:
            return
        cores = (time.process_time() - self._since[1]) / seconds
        self._since, self._said = (time.monotonic(), time.process_time()), cores < MIN_CORE_SHARE * threads
        if self._said and threads > 1:
            message = (
                "The machine is too busy for training's %d threads: together they got %.1f cores, and each waits for "
                "the others. Stop other work, or pass %s %d. An interrupted run resumes."
            )
            log.warning(message, threads, cores, Option("threads"), max(1, int(cores)))
        elif self._said:
            message = "The machine is too busy: training's thread got %.1f of a core. Stop other work, or train longer."
            log.warning(message, cores)


class Fit:
    def __init__(self, network: Network, corpus: Corpus, batch_tokens: int, seed: int, saved: Path) -> None:
        """`saved` is where the run's state is kept, and where an interrupted run is looked for."""
        self._network, self._corpus, self._saved = network, corpus, saved
        self._batch_tokens, self._seed = batch_tokens, seed
        self._trained = {name: weight for name, weight in network.weights.items() if weight.requires_grad}
        self._optimiser = Optimiser(network.weights, network.pretrained_rate)
        self._best = self._snapshot()
        self.progress = Progress()
        if saved.exists():
            self._resume()

    def run(self, seconds: float | None, steps: int | None, started: float) -> None:
        """Train until either limit, and leave the network with the best weights that it had.

        `seconds` is wall-clock time. It counts from `started`, a `time.monotonic()`, and includes the time of an
        interrupted run.
        """
        progress, watch = self.progress, LoadWatch()
        started -= progress.seconds

        def done() -> float:
            return max(progress.seconds / seconds if seconds else 0, progress.steps / steps if steps else 0)

        if not progress.steps:
            progress.untrained = progress.best = self._tokens_per_step()
            log.info("Before training: %.2f tokens per step on held-out lines.", progress.untrained)
        batches = self._corpus.batches(self._batch_tokens, self._seed, progress.steps)
        losses: deque[float] = deque(maxlen=25)
        saved_at = progress.seconds
        try:
            while done() < 1:
                loss = self._network.loss(next(batches), done())
                if not loss.isfinite():
                    raise SeqdraftError("Training diverged, so the bundle is unchanged. Try another seed or size.")
                loss.backward()
                self._optimiser.step(done())
                losses.append(loss.item())
                progress.seconds = time.monotonic() - started
                progress.steps += 1
                if loss.device.type == "cpu":
                    watch.check(LOAD_SECONDS if done() < 1 else LAST_LOAD_SECONDS)
                if done() < 1 and int(done() * REPORTS) > progress.reports:
                    progress.reports = int(done() * REPORTS)
                    self._report(statistics.fmean(losses))
                if progress.seconds - saved_at > SAVE_SECONDS:
                    saved_at = progress.seconds
                    self._save()
            if losses:
                self._report(statistics.fmean(losses))
        except (KeyboardInterrupt, SystemExit):
            self._save()
            log.info("Interrupted after %d steps. The same command resumes from there.", progress.steps)
            raise
        self._save()  # so that the work survives a failure to write the bundle
        self._load(self._best)

    def _report(self, loss: float) -> None:
        progress, score = self.progress, self._tokens_per_step()
        if score >= progress.best:
            progress.best, self._best = score, self._snapshot()
        log.info(
            "%.1f min, %d steps: loss %.2f, %.2f tokens per step on held-out lines.",
            *(progress.seconds / 60, progress.steps, loss, score),
        )

    @torch.no_grad()
    def _tokens_per_step(self) -> float:
        tokens, steps, forced = 0, 0, self._corpus.prompt_length
        for batch in self._corpus.held_out_batches(self._batch_tokens):
            tokens += int(batch.valid[:, forced:].sum())
            steps += int(count_steps(self._network, self._network.refreshed(batch), BLOCK_SIZE, forced).sum())
        return tokens / steps

    def _snapshot(self) -> dict[str, torch.Tensor]:
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self._trained.items()}

    @torch.no_grad()
    def _load(self, weights: dict[str, torch.Tensor]) -> None:
        for name, weight in self._trained.items():
            weight.copy_(weights[name])

    def _save(self) -> None:
        state = {
            "progress": asdict(self.progress),
            "weights": self._snapshot(),
            "best": self._best,
            "optimiser": self._optimiser.state(),
            "random": self._network.generator.get_state(),
        }
        try:
            self._saved.parent.mkdir(parents=True, exist_ok=True)
            with staged_file(self._saved) as staged:
                torch.save(state, staged)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
            log.warning("Could not save %s (%s), so an interruption would lose this run.", self._saved, error)

    def _resume(self) -> None:
        try:
            state = torch.load(self._saved, "cpu", weights_only=True)
            self._load(state["weights"])
            self._optimiser.restore(state["optimiser"])
            self._network.generator.set_state(state["random"])
            self.progress, self._best = Progress(**state["progress"]), state["best"]
        except (OSError, EOFError, RuntimeError, KeyError, TypeError, ValueError, pickle.UnpicklingError) as error:
            raise SeqdraftError(
                f"An interrupted run left {self._saved}, which cannot be read. Delete it to start again."
            ) from error
        log.info("Resuming after %.1f min and %d steps.", self.progress.seconds / 60, self.progress.steps)
