"""Thin commands over the library. Each is the function `command` in the module of its name."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from seqdraft.cli.flags import flatten
from seqdraft.errors import SeqdraftError

COMMANDS = ("generate", "export", "verify", "bench", "build", "train", "serve")


def application() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def root() -> None:
        """Faster generation for encoder-decoder Transformers, with the same output."""

    for name in COMMANDS:
        if find_spec(f"seqdraft.cli.{name}"):
            app.command(name)(flatten(import_module(f"seqdraft.cli.{name}").command))
    return app


def main() -> None:
    log = logging.getLogger("seqdraft")
    log.addHandler(logging.StreamHandler(sys.stderr))
    log.setLevel(logging.INFO)
    try:
        application()(prog_name="seqdraft")
    except SeqdraftError as error:
        sys.exit(f"seqdraft: {error}")
