"""Thin commands over the library. Each is the function `command` in the module of its name."""

import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Annotated

import typer

import seqdraft
from seqdraft.cli.console import ConsoleHandler
from seqdraft.cli.flags import Factories, as_flag, flatten
from seqdraft.errors import SeqdraftError

COMMANDS = ("generate", "transcribe", "export", "info", "verify", "bench", "check-gpu", "build", "train", "serve")
DEFAULT_FACTORIES = Factories()


def application(commands: Sequence[str] = COMMANDS, factories: Factories = DEFAULT_FACTORIES) -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )

    @app.callback()
    def root(
        version: Annotated[
            bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
        ] = False,
    ) -> None:
        """Faster generation for encoder-decoder Transformers, with the same output."""

    for name in commands:
        app.command(name)(flatten(import_module(f"seqdraft.cli.{name.replace('-', '_')}").command, factories))
    return app


def main(arguments: Sequence[str] | None = None, factories: Factories = DEFAULT_FACTORIES) -> None:
    """Run a command and exit. A user's mistake gets one message; SEQDRAFT_DEBUG=1 shows everything."""
    debug = os.environ.get("SEQDRAFT_DEBUG", "0") not in ("", "0")
    if isinstance(sys.stdout, io.TextIOWrapper):  # help and tables have characters that some locales lack
        sys.stdout.reconfigure(errors="replace")
    # Importing every command and reading its flags would take longer than many a run.
    named = [name for name in (sys.argv[1:] if arguments is None else arguments)[:1] if name in COMMANDS]
    try:
        with _messages(debug), _unwinding_on_sigterm():
            application(named or COMMANDS, factories)(arguments, prog_name="seqdraft")
    except (SeqdraftError, OSError, MemoryError) as error:
        if debug:
            raise
        sys.exit(f"seqdraft: {_explained(error)}")


def _explained(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "Out of memory. Try a smaller --batch-size or --max-cache-bytes, or a lower --precision."
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    return error.worded(as_flag) if isinstance(error, SeqdraftError) else str(error)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"seqdraft {seqdraft.__version__}")
        raise typer.Exit


@contextmanager
def _messages(debug: bool) -> Iterator[None]:
    """Show our own log, and hide the libraries' advice to their programmers, which a user cannot act on."""
    log, handler = logging.getLogger("seqdraft"), ConsoleHandler(as_flag)
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if debug else logging.INFO)
    try:
        with warnings.catch_warnings():
            if not debug:
                os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
                os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")
            if not debug and not sys.warnoptions:
                for category in (DeprecationWarning, FutureWarning):
                    warnings.simplefilter("ignore", category)
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Clean up after `kill` or a scheduler as after Ctrl-C. By default Python would stop on the spot."""
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)
