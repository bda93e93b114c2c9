"""Faster generation for encoder-decoder Transformers, with the same output.

These names are the whole public interface. Everything else may change between releases.
"""

import os
from importlib.metadata import version

# ONNX Runtime reports usage to its maker unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from seqdraft.engines.tensorrt.build import build_engines
from seqdraft.errors import InputError, OptionError, SeqdraftError
from seqdraft.export.entry import export_bundle
from seqdraft.export.tokenizers.numbers import id_tokenizer
from seqdraft.generator import Generator
from seqdraft.rewriting import generate_document
from seqdraft.runtime.draft import Draft
from seqdraft.runtime.drafters.user import Drafter, Row
from seqdraft.runtime.result import Result
from seqdraft.runtime.text.edits import Edit
from seqdraft.speech.transcript import Segment, Stretch, Transcript, Word
from seqdraft.training import train_drafter

__version__ = version("seqdraft")
__all__ = [
    "Draft",
    "Drafter",
    "Edit",
    "Generator",
    "InputError",
    "OptionError",
    "Result",
    "Row",
    "Segment",
    "SeqdraftError",
    "Stretch",
    "Transcript",
    "Word",
    "build_engines",
    "export_bundle",
    "generate_document",
    "id_tokenizer",
    "train_drafter",
]
