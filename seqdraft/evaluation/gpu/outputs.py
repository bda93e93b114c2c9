"""`verify`'s comparison with transformers, on a few inputs."""

from collections import Counter
from dataclasses import replace
from importlib.util import find_spec

from seqdraft.errors import SeqdraftError
from seqdraft.evaluation.gpu.job import CheckSettings, Finding, Setup
from seqdraft.evaluation.judge import TIE, Difference
from seqdraft.evaluation.original import NO_CHECKPOINT, find_checkpoint
from seqdraft.evaluation.tasks import task_of
from seqdraft.evaluation.verify import Verification

CHECKED = {1: 6, 4: 2}  # inputs, by the number of beams
TOKENS = 32
ROUNDING = 5  # ties. `verify` allows more, for int8's sake, and that would let a card pass that computes nothing


def like_transformers(job: CheckSettings, setup: Setup) -> Finding:
    if find_spec("torch") is None:
        return Finding("not compared with transformers, which needs torch")
    job = replace(job, tokens=min(TOKENS, job.tokens))
    try:
        checkpoint = find_checkpoint(job.workload(setup.bundle).bundle.manifest, job.checkpoint)
    except SeqdraftError as error:
        if job.checkpoint:
            raise
        return Finding(f"not compared with transformers. {error}")
    if checkpoint is None:
        return Finding(f"not compared with transformers: {NO_CHECKPOINT}")
    kinds: Counter[str] = Counter()
    with setup.open() as generator:
        for beams, count in CHECKED.items():
            workload = job.workload(setup.bundle, min(count, len(job.texts)), num_beams=beams)
            verification = Verification(workload, generator)
            kinds.update("fault" for _ in verification.prepare(task_of(workload.bundle).oracle(workload, checkpoint)))
            for check in verification.checks():
                kinds.update(_kind(difference, generator.precision) for difference in check.differences.values())
                kinds["same"] += len(workload.texts) - len(check.differences)
    counts = ", ".join(f"{kind}: {count}" for kind, count in kinds.most_common())
    return Finding(f"with each drafter and with beams, against transformers ({counts})", not kinds["fault"])


def _kind(difference: Difference, precision: str) -> str:
    return "fault" if (difference.behind or 0) > ROUNDING * TIE[precision] else difference.kind
