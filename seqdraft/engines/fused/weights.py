"""A model's or a drafter's weights, as the kernels want them."""

from pathlib import Path

import numpy as np

from seqdraft.bundle.drafters import DrafterConfig
from seqdraft.bundle.folder import damaged, read_header
from seqdraft.bundle.manifest import FLOAT_TYPES

TYPES = {"F32": FLOAT_TYPES["fp32"], "F16": FLOAT_TYPES["fp16"], "BF16": FLOAT_TYPES["bf16"], "I8": np.dtype(np.int8)}


class StoredWeights:
    """A weights file, read only as it is needed, and any tables that are made beside it."""

    def __init__(self, path: Path, tables: dict[str, np.ndarray] | None = None) -> None:
        self.path, self._tables = path, tables or {}
        try:
            self._entries, self._aliases, self._start = read_header(path)
        except (OSError, ValueError, AttributeError) as error:
            raise damaged(path.parent, f"{path.name} cannot be read ({error})") from error

    def stored_name(self, name: str) -> str:
        """Tied weights have the same."""
        return self._aliases.get(name, name)

    def shape(self, name: str) -> tuple[int, ...]:
        """Empty if there is no such weight."""
        entry = self._entries.get(self.stored_name(name))
        return tuple(entry["shape"]) if entry else ()

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) in self._entries

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self._tables:
            return self._tables[name]
        try:
            entry = self._entries[self.stored_name(name)]
            start = self._start + entry["data_offsets"][0]
            return np.memmap(self.path, TYPES[entry["dtype"]], "r", start, tuple(entry["shape"]))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise damaged(self.path.parent, f"{self.path.name} cannot be read ({error})") from error


def shortlist_tables(config: DrafterConfig, vocabulary: int) -> dict[str, np.ndarray]:
    """The shortlist's tokens, and each token's slot in it. The slot after the last stands for every other token."""
    shortlist = np.array(config.shortlist, np.int32)
    slots = np.full(vocabulary, len(shortlist), np.int32)
    slots[shortlist] = np.arange(len(shortlist))
    return {"shortlist": shortlist, "slots": slots}
