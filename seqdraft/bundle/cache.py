"""The user's cache: where it is, what its entries are called, and locks between the processes that share it."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from tempfile import gettempdir

from filelock import FileLock
from platformdirs import user_cache_path


def cache_folder() -> Path:
    """Where everything derived goes. Deleting it loses nothing but time."""
    return Path(os.environ.get("SEQDRAFT_CACHE") or user_cache_path("seqdraft")).expanduser()


def digest(*parts: object) -> str:
    """A short stable name for a cache entry."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def lock(path: Path, purpose: str) -> FileLock:
    """A lock on `path` between the processes that share a cache. The lock file is in the cache, not beside `path`."""
    folder = cache_folder() / "locks"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    folder = folder if os.access(folder, os.W_OK) else Path(gettempdir())
    return FileLock(folder / f"seqdraft-{digest(str(path), purpose, str(Path.home()))}.lock")
