"""Generators on a CPU engine that a test can watch, or have behave as a GPU's does."""

import time
from functools import partial

from seqdraft.engines.base import Copy, Run
from seqdraft.engines.fused.cpu.engine import NativeEngine
from seqdraft.export.entry import open_bundle
from seqdraft.generator import generator_on, openers, session_of
from seqdraft.runtime.drafters.base import DrafterSet
from seqdraft.runtime.session import Session
from seqdraft.runtime.speculation.registry import KINDS


class WatchedEngine(NativeEngine):
    """Calls each of `hooks` with a graph's role and its tensors, before the launch that runs it.

    While it has hooks, it also lists its `copies`.
    """

    small_head = 0  # tiny models stand in for real ones, so they take the path that those do

    def __init__(self, bundle, sets=None):
        super().__init__(bundle, 1, sets)
        self.hooks, self.launches, self.copies = [], 0, []

    def prepare(self, operations, send=None, receive=None):
        launch = super().prepare(operations, send, receive)

        def watched():
            self.launches += receive is not None
            self.copies += [each for each in operations if isinstance(each, Copy)] if self.hooks else ()
            for hook in self.hooks:
                for graph, tensors in (each for each in operations if isinstance(each, Run)):
                    hook(graph.role, dict(zip(graph.inputs + graph.outputs, tensors, strict=True)))
            launch()

        return watched


class RemoteEngine(WatchedEngine):
    """As on a GPU, the host must wait for results and cannot reach the caches."""

    targets, synchronises, most_steps = ("portable",), True, 16

    def view(self, tensor):
        return None

    def chain_graph(self, graph):
        return None

    def download(self, tensor):
        return self.mirror(tensor).copy()


def watched(path, engine=WatchedEngine, clock=time.perf_counter, max_cache_bytes=None):
    on_engine = openers("cpu", 1)._replace(engine=engine, engine_on_same_device=lambda other, _: engine(other))
    return generator_on(Session(open_bundle(path), on_engine, max_cache_bytes, clock))


def engine_of(generator):
    return session_of(generator).engine


def record_runs(generator):
    """A list that gets each graph's role and its tensors from now on, until the next such list is made."""
    runs = []
    engine_of(generator).hooks = [lambda *run: runs.append(run)]
    return runs


def spied(generator, kind, draft):
    """A `drafter` for that generator, which is the named one with its drafts routed through `draft(original, ...)`."""
    session = session_of(generator)
    drafter = KINDS[kind].make(session.runner, session.text)
    drafter.draft = partial(draft, drafter.draft)
    return DrafterSet([drafter])


class StepClock:
    """A launch takes no time and the host's turn takes some, so that the most steps in a launch always pay."""

    now = 0.0

    def __call__(self):
        self.now += 1e-6
        return self.now
