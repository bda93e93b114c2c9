"""Model families. Each turns a checkpoint into a `ModelDescription`: a description, and weights under our names."""

from collections.abc import Callable

from seqdraft.errors import SeqdraftError
from seqdraft.export.families import bart, m2m100, marian, mbart, pegasus, t5, t5gemma, whisper
from seqdraft.export.families.description import ModelDescription
from seqdraft.export.readers.folder import Checkpoint

FAMILIES: dict[str, Callable[[Checkpoint], ModelDescription]] = {
    "bart": bart.read,
    "m2m_100": m2m100.read,
    "marian": marian.read,
    "mbart": mbart.read,
    "mt5": t5.read,
    "pegasus": pegasus.read,
    "t5": t5.read,
    "t5gemma": t5gemma.read,
    "umt5": t5.read,
    "whisper": whisper.read,
}


def read_model(checkpoint: Checkpoint) -> ModelDescription:
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise SeqdraftError(
            f"{checkpoint.name} has model_type {kind!r}, which seqdraft does not support. "
            f"It exports these encoder-decoder types: {', '.join(FAMILIES)}."
        )
    return FAMILIES[kind](checkpoint)
