"""Standard error, where every command's messages, progress and statistics go."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from seqdraft.errors import Option, SeqdraftError

# Messages quote the user's text, so nothing in them is markup. Long lines are left for the terminal to wrap.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class ConsoleHandler(logging.Handler):
    """Logs through the console, which keeps messages clear of a progress bar."""

    def __init__(self, spell: Callable[[Option], str]) -> None:
        super().__init__()
        self._spell = spell

    def emit(self, record: logging.LogRecord) -> None:
        record = copy(record)  # other handlers get the same one
        if isinstance(record.args, tuple):
            record.args = tuple(map(self._worded, record.args))
        console.print(self.format(record), style="yellow" if record.levelno >= logging.WARNING else None)

    def _worded(self, argument: object) -> object:
        if isinstance(argument, SeqdraftError):
            return argument.worded(self._spell)
        return self._spell(argument) if isinstance(argument, Option) else argument


@contextmanager
def progress(label: str, total: int | None = None, *, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar. The bar is drawn only on a terminal, and is gone afterwards."""
    if not (show and console.is_terminal):
        yield lambda _: None
        return
    clock = TimeElapsedColumn() if total is None else TimeRemainingColumn()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), clock
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=600,
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
