"""What a design tells `attach` about one checkpoint."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from seqdraft.bundle.layout import Shapes
from seqdraft.export.graphs.builder import Builder


class DrafterParts(NamedTuple):
    shapes: Shapes  # every weight that the checkpoint must have
    graphs: Mapping[str, Callable[[Builder], None]]  # by role
    # The linear layers that the graph `quantised` holds in 8 bits. If empty, there is no such graph.
    quantised: tuple[str, ...] = ()
