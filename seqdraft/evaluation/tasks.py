"""What differs between text and speech when a model is checked or timed."""

from collections.abc import Callable
from typing import Any, NamedTuple

from seqdraft.bundle.folder import Bundle
from seqdraft.evaluation.bench import Bench
from seqdraft.evaluation.judge import Judge
from seqdraft.evaluation.oracle import Oracle
from seqdraft.evaluation.speech.bench import SpeechBench
from seqdraft.evaluation.speech.judge import SpeechJudge
from seqdraft.evaluation.speech.oracle import SpeechOracle
from seqdraft.evaluation.speech.workload import SpeechWorkload
from seqdraft.evaluation.text_judge import TextJudge
from seqdraft.evaluation.workload import Workload


class Task(NamedTuple):
    workload: type[Workload]
    oracle: Callable[..., Any]
    judge: Callable[..., Judge]
    bench: Callable[..., Bench]


TASKS = {
    "text": Task(Workload, Oracle, TextJudge, Bench),
    "speech": Task(SpeechWorkload, SpeechOracle, SpeechJudge, SpeechBench),
}


def task_of(bundle: Bundle) -> Task:
    return TASKS[bundle.manifest.architecture.task]
