"""The errors that seqdraft raises on purpose. Each message names the cause and the fix."""


class SeqdraftError(Exception):
    """Something that the user can put right: a path, an option, a checkpoint, a device."""


class InputError(SeqdraftError, ValueError):
    """One of the inputs cannot be used. `index` is its place in the list, from 0."""

    def __init__(self, reason: str, index: int = 0) -> None:
        super().__init__(reason, index)
        self.reason = reason
        self.index = index

    def __str__(self) -> str:
        return f"Input {self.index}: {self.reason}"


class OptionError(SeqdraftError, ValueError):
    """An option is unknown, out of range, or cannot be combined with another."""
