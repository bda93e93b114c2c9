"""Writing files and folders so that an interruption leaves the old version or the new one."""

import glob
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from seqdraft.bundle.cache import cache_folder, lock
from seqdraft.errors import SeqdraftError


def sibling(path: Path, purpose: str) -> Path:
    """An unused hidden name on the same file system, so that renaming it to `path` is atomic."""
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.{purpose}")


@contextmanager
def staged_file(destination: Path) -> Iterator[Path]:
    """Yield a path to write; it replaces `destination` only if the block succeeds."""
    destination = destination.resolve()
    staged = sibling(destination, "partial")
    try:
        yield staged
        if destination.exists():
            shutil.copymode(destination, staged)
        staged.replace(destination)
    finally:
        staged.unlink(missing_ok=True)


@contextmanager
def staged_folder(destination: Path, check: Callable[[Path], None] = lambda _: None) -> Iterator[Path]:
    """Yield an empty folder to fill; it replaces `destination` only if the block succeeds.

    `check` raises if what stands at the destination must not be replaced. It runs before the work
    and again just before the swap.
    """
    destination = destination.resolve()
    staged = sibling(destination, "partial")
    try:
        with lock(destination, "write"):
            _sweep(destination)
            check(destination)
            staged.mkdir(parents=True)
            yield staged
            check(destination)
            _swap(staged, destination)
    except OSError as error:
        cached = destination.is_relative_to(cache_folder().resolve())
        in_use = isinstance(error, PermissionError) and destination.exists()
        raise SeqdraftError(
            f"Could not write {destination}: {error.strerror or error}. Nothing was changed. "
            f"{'On Windows, first close any program that has it open, such as a server. ' * in_use}"
            f"Check the free space and the permissions there, or choose another place{' with SEQDRAFT_CACHE' * cached}."
        ) from error
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _sweep(destination: Path) -> None:
    """Clear up after a writer that was killed outright. The caller holds the lock, so none is at work."""
    for left in destination.parent.glob(f".{glob.escape(destination.name[:100])}.{'[0-9a-f]' * 8}.*"):
        if left.suffix == ".old" and not destination.exists():
            left.rename(destination)
        elif left.suffix in (".old", ".partial"):
            # Renamed first: should another user be writing it after all, their export fails and publishes nothing.
            with suppress(OSError):
                shutil.rmtree(left.rename(sibling(destination, "partial")), ignore_errors=True)


def _swap(staged: Path, destination: Path) -> None:
    old = sibling(destination, "old")
    try:
        if destination.exists():
            destination.rename(old)
        staged.rename(destination)
    finally:
        if old.exists() and not destination.exists():
            old.rename(destination)
        shutil.rmtree(old, ignore_errors=True)
