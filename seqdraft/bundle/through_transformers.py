"""Calling transformers, which takes seconds to import: at export, and for a tokenizer that only it can run."""

import io
import logging
import threading
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

_IMPORTING = threading.RLock()  # its lazy imports are not safe between threads, and nor are warning filters


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The module, with its advice held back. That is about calls that the user never made, or installing torch."""
    logger = logging.getLogger("transformers")
    with _IMPORTING, warnings.catch_warnings(action="ignore"):
        logger.disabled = True  # a level would not last: importing the library sets its own
        try:
            import transformers
        finally:
            logger.disabled = False
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            yield transformers
        finally:
            logger.setLevel(level)


def load_tokenizer(archive: bytes) -> Any:
    """What AutoTokenizer makes of a zip file of a checkpoint's files."""
    with TemporaryDirectory(prefix="seqdraft-") as folder, quiet_transformers() as transformers:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
