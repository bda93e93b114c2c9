"""Warnings that do not fail a call."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

from seqdraft.runtime.result import Result
from seqdraft.runtime.settings.groups import Notice, Settings

log = logging.getLogger("seqdraft")

NAMED = 5  # the most inputs that one warning names


def warn_once(settings: Settings, warned: set[Notice]) -> None:
    """Warn once about each setting that has no effect."""
    for notice in settings.ignored + settings.unapplied:
        if notice not in warned:
            warned.add(notice)
            log.warning("%s" * len(notice), *notice)


def lost_text(results: Sequence[Result], noun: str = "input", name: Callable[[int], str] = str) -> Iterator[str]:
    """Warn about the results that lost text to unknown tokens."""
    for field, message in (
        ("lost_source", "The model could not read some characters of {}: its tokenizer lacks them."),
        ("lost_output", "The model wrote unknown tokens for {}, so the text lacks something there."),
    ):
        places = [
            index
            for index, result in enumerate(results)
            if any(getattr(each, field) for each in result.hypotheses or (result,))
        ]
        if places:
            yield message.format(named_places(noun, map(name, places[:NAMED]), len(places)))


def named_places(noun: str, names: Iterable[str], count: int) -> str:
    """List some places by name. `names` has the first `NAMED` of the `count` places."""
    more = f" and {count - NAMED:,} more" if count > NAMED else ""
    return f"{noun}{'s' * (count > 1)} {', '.join(names)}{more}"
