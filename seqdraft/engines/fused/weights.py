"""A model's or a drafter's weights, as the kernels read them."""

import numpy as np

from seqdraft.bundle.drafters import DrafterConfig
from seqdraft.bundle.held import HeldFile
from seqdraft.bundle.tensors import StoredTensor, TensorFile

INPUTS_PER_ROW = {"I8": 1, "U8": 2}  # the inputs in one stored row of a quantised matrix, which is stored input-major


class StoredWeights:
    """A weights file that is held open and read only as it is needed, and any tables that are made beside it."""

    def __init__(
        self, tensors: TensorFile, tables: dict[str, np.ndarray] | None = None, under: TensorFile | None = None
    ) -> None:
        """`under` has the weights that this file does not replace."""
        self.tensors, self.path, self._tables, self._under = tensors, tensors.file.path, tables or {}, under

    def stored_name(self, name: str) -> str:
        """The name under which a weight is stored. Tied weights share one stored name."""
        return self._holder(name)[name].name if name in self else name

    def shape(self, name: str) -> tuple[int, ...]:
        """Empty if there is no such weight. A linear layer's shape is [outputs, inputs], however it is stored."""
        if not (tensor := self._holder(name).get(name)):
            return ()
        if each := INPUTS_PER_ROW.get(tensor.code):
            return tensor.shape[1], tensor.shape[0] * each
        return tensor.shape

    def locate(self, name: str) -> tuple[HeldFile, StoredTensor]:
        """The file and the entry that hold a weight, for reading the weight in parts."""
        holder = self._holder(name)
        return holder.file, holder[name]

    def __contains__(self, name: str) -> bool:
        return name in self._holder(name)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._tables[name] if name in self._tables else self._holder(name).read(name)

    def _holder(self, name: str) -> TensorFile:
        return self._under if self._under is not None and name not in self.tensors else self.tensors


def shortlist_tables(config: DrafterConfig, vocabulary: int) -> dict[str, np.ndarray]:
    """The shortlist's tokens, and each token's slot in it. The slot after the last stands for every other token."""
    shortlist = np.array(config.shortlist, np.int32)
    slots = np.full(vocabulary, len(shortlist), np.int32)
    slots[shortlist] = np.arange(len(shortlist))
    return {"shortlist": shortlist, "slots": slots}
