"""A model's or a drafter's weights, as the kernels want them."""

from pathlib import Path

import numpy as np

from seqdraft.bundle.drafters import DrafterConfig
from seqdraft.bundle.folder import damaged, read_header
from seqdraft.bundle.manifest import numpy_type

TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "I8": "int8", "U8": "uint8"}
INPUTS_PER_ROW = {"I8": 1, "U8": 2}  # of an integer layer, which is stored by input


class StoredWeights:
    """A weights file, read only as it is needed, and any tables that are made beside it."""

    def __init__(
        self, path: Path, tables: dict[str, np.ndarray] | None = None, under: "StoredWeights | None" = None
    ) -> None:
        """`under` has the weights that this file does not replace."""
        self.path, self._tables, self._under = path, tables or {}, under
        try:
            self._entries, self._aliases, self._start = read_header(path)
        except (OSError, ValueError, AttributeError) as error:
            raise damaged(path.parent, f"{path.name} cannot be read ({error})") from error

    def stored_name(self, name: str) -> str:
        """Tied weights have the same."""
        return self._holder(name)._aliases.get(name, name)

    def shape(self, name: str) -> tuple[int, ...]:
        """Empty if there is no such weight. A linear layer's is [outputs, inputs], however it is stored."""
        if not (entry := self._holder(name)._entries.get(self.stored_name(name))):
            return ()
        if each := INPUTS_PER_ROW.get(entry["dtype"]):
            return entry["shape"][1], entry["shape"][0] * each
        return tuple(entry["shape"])

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) in self._holder(name)._entries

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self._tables:
            return self._tables[name]
        if (holder := self._holder(name)) is not self:
            return holder[name]
        try:
            entry = self._entries[self.stored_name(name)]
            start = self._start + entry["data_offsets"][0]
            return np.memmap(self.path, numpy_type(TYPES[entry["dtype"]]), "r", start, tuple(entry["shape"]))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise damaged(self.path.parent, f"{self.path.name} cannot be read ({error})") from error

    def _holder(self, name: str) -> "StoredWeights":
        return self._under if self._under and self._aliases.get(name, name) not in self._entries else self


def shortlist_tables(config: DrafterConfig, vocabulary: int) -> dict[str, np.ndarray]:
    """The shortlist's tokens, and each token's slot in it. The slot after the last stands for every other token."""
    shortlist = np.array(config.shortlist, np.int32)
    slots = np.full(vocabulary, len(shortlist), np.int32)
    slots[shortlist] = np.arange(len(shortlist))
    return {"shortlist": shortlist, "slots": slots}
