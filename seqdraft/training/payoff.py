"""Whether a trained drafter saves time on this machine, at its bundle's precision."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from seqdraft.generator import Generator

WARM_UP_SOURCES = 2
ENOUGH_SECONDS = 10.0  # of timed decoding


def speedup(
    generator: Generator,
    kind: str,
    sources: Sequence[Sequence[int]],
    options: Mapping[str, Any],
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """The speed with the drafter, one source at a time, as a multiple of the speed with no drafter.

    The two take turns at each source, and alternate in going first, so that a busy moment slows both alike.
    """
    options = {**options, "warn_unknown": False}  # a warning would name an input that the user cannot identify
    seconds = {"none": 0.0, kind: 0.0}
    for drafter in seconds:  # which loads the drafter, and teaches the speculator its costs
        generator.generate(list(sources[:WARM_UP_SOURCES]), drafter=drafter, batch_size=1, **options)
    for index, source in enumerate(sources):
        for drafter in list(seconds)[:: -1 if index % 2 else 1]:
            started = clock()
            generator.generate([source], drafter=drafter, **options)
            seconds[drafter] += clock() - started
        if sum(seconds.values()) >= ENOUGH_SECONDS:
            break
    return seconds["none"] / seconds[kind]
