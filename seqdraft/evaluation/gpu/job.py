"""What the parts of the check are given, and what they answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from seqdraft.bundle.folder import Bundle
from seqdraft.evaluation.speech.workload import SpeechWorkload
from seqdraft.evaluation.tasks import task_of
from seqdraft.evaluation.workload import Workload
from seqdraft.generator import Generator, session_of

SAMPLES_PER_POSITION = 320  # of Whisper's encoder
# One attempt at each window, in a language that need not be detected.
SPEECH_OPTIONS = {"language": "en", "temperature": 0, "no_speech_threshold": None, "timestamps": False}


class Finding(NamedTuple):
    text: str
    passed: bool | None = None  # None for what is only measured


class Setup(NamedTuple):
    bundle: str  # its folder
    device: str

    def open(self) -> Generator:
        return Generator(self.bundle, self.device)


@dataclass(frozen=True)
class CheckSettings:
    half: str  # the folder of the bundle in fp16 or bf16
    full: str | None  # and in fp32, unless only the other was given
    gpu: int
    texts: tuple[Any, ...]  # or for speech, the paths or samples of recordings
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
        opened = Bundle.open(bundle)
        usual = SPEECH_OPTIONS if is_speech(opened) else {"prefix": self.prefix}
        return task_of(opened).workload(
            opened, texts, {**usual, "max_new_tokens": self.tokens, "num_beams": 1} | options
        )


def is_speech(bundle: Bundle) -> bool:
    return bundle.manifest.architecture.task == "speech"


def endless(workload: Workload) -> dict[str, Any]:
    """Options for plain steps with no end token, so that every row takes as many steps as it is given."""
    options = workload.greedy_options() | {"drafter": "none"}
    if is_speech(workload.bundle):
        return options | {"min_new_tokens": options["max_new_tokens"]}
    return options | {"eos_token_id": None, "forced_eos_token_id": None}


def with_length(options: dict[str, Any], tokens: int) -> dict[str, Any]:
    """The options of `endless`, for another number of tokens."""
    return options | {name: tokens for name in ("min_new_tokens", "max_new_tokens") if name in options}


def single_inputs(workload: Workload) -> list[Any]:
    """Inputs that each take one row: the texts, or the first window of each recording."""
    if not isinstance(workload, SpeechWorkload):
        return list(workload.texts)
    window = workload.bundle.manifest.capacity.source * SAMPLES_PER_POSITION
    return [workload.samples(index, window) for index in range(len(workload.texts))]


def decode(generator: Generator, inputs: Sequence[Any], **options: Any) -> list[Any]:
    method: Any = generator.transcribe if is_speech(session_of(generator).bundle) else generator.generate
    return method(list(inputs), **options)
