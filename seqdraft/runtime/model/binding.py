"""The tensors and the operations of one shape of decoder call, worked out from its graphs' signatures."""

from collections.abc import Sequence

from seqdraft.engines.base import Copy, Operation, Run, Tensor
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.caches import FLOAT, INT
from seqdraft.runtime.model.head import EDITS, Head, HeadCall
from seqdraft.runtime.model.inputs import Layout
from seqdraft.runtime.model.launch import Binding, Spec, Tensors, specs_of

PER_STEP = ("starts", "positions", "distances")  # the inputs that the host writes for each step of a launch


class States:
    """The decoder's output at each node of its latest call, which trained drafters read before the next."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._width = batch, batch.bundle.manifest.architecture.width
        self._buffer: Tensor | None = None

    def tensor(self) -> Tensor:
        """-> [the most nodes of a call, width]"""
        batch, old = self._batch, self._buffer
        nodes = batch.pool.slots * (batch.max_block + 1)
        if old is None or old.shape[0] < nodes:
            self._buffer = new = batch.engine.allocate((nodes, self._width), FLOAT)
            if old is not None:
                batch.pool.copy([Copy(old.address, old.nbytes, new.address, old.nbytes, old.nbytes, 1)])
                batch.engine.free(old)
            return new
        return old


def bind_call(head: Head, states: States, layout: Layout, call: HeadCall, guesses: int) -> Binding:
    """Whatever a graph reads that no cache holds and no earlier graph makes comes from the host.

    `guesses` counts the tokens that drafters leave on the device for each row, earlier in the launch.
    """
    batch, steps, (size, *_) = head.batch, layout.steps, layout.caches
    graphs, fetched = head.chain(call, layout)
    graphs = [batch.graphs["splice"], *graphs] if guesses else graphs
    edits = call.edits or batch.engine.bucket("edits", 1)
    inputs: dict[str, Spec] = {}
    made: dict[str, Spec] = {}
    for graph in graphs:
        by_nodes = {"batch": layout.nodes[0], "block": layout.nodes[1], "edits": edits}
        sizes, present = layout.sizes() if "starts" in graph.inputs else by_nodes, {*batch.pool.tensors(size), *made}
        inputs |= specs_of(graph, sizes, [name for name in graph.inputs if name not in present and name != "drafted"])
        made |= specs_of(graph, sizes, graph.outputs)
    outputs, hidden = {name: made.pop(name) for name in fetched}, made.pop("hidden")
    if steps > 1:
        inputs |= {f"later_{name}": inputs[name] for name in EDITS if name in inputs}

    def operations(tensors: Tensors, earlier: Sequence[Tensors], step: int) -> list[Operation]:
        listed = _gather_drafts(batch, tensors, [each["drafted"] for each in earlier], guesses) if guesses else []
        if step:
            _carry_over(earlier[-1], tensors)
        for name, spec in made.items():
            # The state of the timestamp rules is read while the next is written, so it has two places in turn.
            tensors[name] = batch.scratch.get(f"{name}.{step % 2 * (name == 'next_timestamps')}", *spec)
        tensors["hidden"] = states.tensor().rows(step * size, size).view(*hidden.shape)
        return listed + [Run.of(graph, tensors | batch.pool.tensors(size)) for graph in graphs]

    return Binding(inputs, outputs, operations, steps, PER_STEP)


def _carry_over(last: Tensors, tensors: Tensors) -> None:
    """Give a later step what the last one chose, and the edits that hold whatever that was."""
    tensors["tokens"] = last["ruled_ids" if "ruled_ids" in last else "ids"]
    tensors |= {name: tensors[f"later_{name}"] for name in EDITS if name in tensors}
    if "next_timestamps" in last:
        tensors["timestamps"] = last["next_timestamps"]


def _gather_drafts(batch: Batch, tensors: Tensors, drafted: Sequence[Tensor], guesses: int) -> list[Operation]:
    """Put the drafters' outputs side by side, as the input `drafted`."""
    if len(drafted) == 1:
        tensors["drafted"] = drafted[0]
        return []
    tensors["drafted"] = whole = batch.scratch.get("drafted", (batch.size, guesses), INT)
    copies: list[Operation] = []
    address = whole.address
    for each in drafted:
        width = each.shape[1] * INT.itemsize
        copies.append(Copy(each.address, width, address, guesses * INT.itemsize, width, batch.size))
        address += width
    return copies
