"""One model's Prometheus metrics, and those of every model and replica as one page."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.registry import Collector

from seqdraft.runtime.result import Result
from seqdraft.speech.transcript import Transcript

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
TOKENS = (1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32)

Snapshot = dict[str, list[Metric]]  # one replica's, by model


class Metrics:
    def __init__(self, running: Callable[[], int], queued: Callable[[], int]) -> None:
        self._registry = ours = CollectorRegistry()
        self.requests = Counter("seqdraft_requests", "Completion requests by status.", ["status"], registry=ours)
        self.latency = Histogram(
            "seqdraft_request_seconds", "From arrival to a completion's end.", buckets=SECONDS, registry=ours
        )
        self.first_piece = Histogram(
            "seqdraft_first_piece_seconds", "From arrival to a stream's first text.", buckets=SECONDS, registry=ours
        )
        Gauge("seqdraft_running", "Outputs in the batch.", registry=ours).set_function(running)
        Gauge("seqdraft_queued", "Outputs waiting for a place in the batch.", registry=ours).set_function(queued)
        self._read = Counter("seqdraft_prompt_tokens", "Tokens in completed requests' prompts.", registry=ours)
        self._written = Counter("seqdraft_output_tokens", "Tokens in completed outputs.", registry=ours)
        self._per_step = Histogram(
            "seqdraft_tokens_per_step", "An output's tokens over its verifier calls.", buckets=TOKENS, registry=ours
        )

    def completed(self, prompt_tokens: int, results: Sequence[Result | Transcript], seconds: float) -> None:
        self.latency.observe(seconds)
        self._read.inc(prompt_tokens)
        for result in results:
            self._written.inc(len(result.token_ids))
            self._per_step.observe(len(result.token_ids) / max(1, result.steps))

    def families(self) -> list[Metric]:
        return list(self._registry.collect())


class Page(Collector):
    """Each replica's series under its own label, so that one replica's restart resets only its counters."""

    def __init__(self, replicas: Mapping[int, Snapshot]) -> None:
        self._replicas = replicas

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for replica, snapshot in sorted(self._replicas.items()):
            for model, family in ((name, each) for name, families in snapshot.items() for each in families):
                labels = {"model": model, "replica": str(replica)}
                target = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    if not sample.name.endswith("_created"):
                        target.add_sample(sample.name, sample.labels | labels, sample.value)
        return iter(merged.values())

    def render(self) -> bytes:
        return generate_latest(self)
