"""Calling transformers, which takes seconds to import: at export, and for a tokenizer that only it can run."""

import io
import logging
import threading
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory
from typing import Any

from seqdraft.errors import SeqdraftError

_IMPORTING = threading.RLock()  # transformers' lazy imports are not thread-safe, and nor are warning filters


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The transformers module with its warnings silenced. They concern calls that the user never made, or torch."""
    logger = logging.getLogger("transformers")
    with _IMPORTING, warnings.catch_warnings(action="ignore"):
        logger.disabled = True  # setting a level would not last, since importing the library sets its own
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


def load_tokenizer(archive: bytes, model: str) -> Any:
    """What AutoTokenizer makes of a zip file of the tokenizer files of `model`."""
    with ExitStack() as stack:
        files = zipfile.ZipFile(io.BytesIO(archive))
        try:
            files.extractall(folder := stack.enter_context(TemporaryDirectory(prefix="seqdraft-")))
        except OSError as error:
            raise SeqdraftError(
                f"Could not unpack the tokenizer of {model}: {error.strerror}. "
                "Check the free space in the temporary folder, or choose another with TMPDIR."
            ) from error
        loader = stack.enter_context(quiet_transformers()).AutoTokenizer
        try:
            return loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except ImportError as error:
            raise SeqdraftError(
                f"The tokenizer of {model} needs a package that is missing. {reason(error)}."
            ) from error
        except Exception as error:  # transformers' errors share no other base class, and tokenizers raises the bare one
            raise SeqdraftError(
                f"transformers cannot make a tokenizer from the {', '.join(files.namelist())} of {model} "
                f"({type(error).__name__}: {reason(error)}). Save the tokenizer again."
            ) from error


def reason(error: Exception) -> str:
    """One of transformers' messages, fit to go inside one of ours."""
    return " ".join(str(error).split())[:300].rstrip(".")
