"""What the parts of the check are given, and what they answer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from seqdraft.bundle.folder import Bundle
from seqdraft.evaluation.workload import Workload
from seqdraft.generator import Generator


class Finding(NamedTuple):
    text: str
    passed: bool | None = None  # None for what is only measured


class Setup(NamedTuple):
    bundle: str  # its folder
    device: str

    def open(self) -> Generator:
        return Generator(self.bundle, self.device)


@dataclass(frozen=True)
class Job:
    half: str  # the folder of the bundle in fp16 or bf16
    full: str | None  # and in fp32, unless only the other was given
    gpu: int
    texts: tuple[str, ...]
    prefix: str | None
    tokens: int  # the most in an output
    batch_sizes: tuple[int, ...]
    checkpoint: str | None = None  # where it is, if it has moved since export
    others: tuple[str, ...] = ()  # further devices to check

    def on(self, kind: str) -> Setup:
        return Setup(self.half, f"{kind}:{self.gpu}")

    def workload(self, bundle: str, count: int | None = None, **options: Any) -> Workload:
        """Greedy, unless `options` say otherwise. The inputs are cut or repeated to `count`."""
        texts = [self.texts[index % len(self.texts)] for index in range(count or len(self.texts))]
        usual = {"prefix": self.prefix, "max_new_tokens": self.tokens, "num_beams": 1}
        return Workload(Bundle.open(bundle), texts, usual | options)


def endless(workload: Workload) -> dict[str, Any]:
    """Options for plain steps with no end token, so that every row takes as many as it is given."""
    return workload.greedy_options() | {"drafter": "none", "eos_token_id": None, "forced_eos_token_id": None}
