"""The errors that seqdraft raises on purpose. Each message names the cause and the fix."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Option:
    """An option that a message names. The command line and the server each spell it in their own way."""

    name: str
    value: object = ...  # where the message names a value too, as in `do_sample=True`

    def __str__(self) -> str:
        return self.name if self.value is ... else f"{self.name}={self.value!r}"


Part = str | Option


class SeqdraftError(Exception):
    """Something that the user can put right: a path, an option, a checkpoint, a device.

    Its message is given in parts: text, and an `Option` wherever it names one. `option` is the first of
    those, which is the one at fault, and `limit` is the bound that was passed, if any.
    """

    def __init__(self, *parts: Part, limit: int | None = None) -> None:
        super().__init__("".join(map(str, parts)))
        self.parts, self.limit = parts, limit
        self.option = next((part.name for part in parts if isinstance(part, Option)), None)

    def worded(self, spell: Callable[[Option], str]) -> str:
        return "".join(spell(part) if isinstance(part, Option) else str(part) for part in self.parts)


class InputError(SeqdraftError, ValueError):
    """One of the inputs cannot be used. `index` is its place in the list, from 0."""

    def __init__(self, reason: str | tuple[Part, ...], index: int = 0, *, limit: int | None = None) -> None:
        super().__init__(*([reason] if isinstance(reason, str) else reason), limit=limit)
        self.reason, self.index = self.args[0], index
        self.args = (self.reason, index)

    def __str__(self) -> str:
        return f"Input {self.index}: {self.reason}"


class OptionError(SeqdraftError, ValueError):
    """An option is unknown, out of range, or cannot be combined with another."""
