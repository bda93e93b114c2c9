"""Running `bench`'s systems in this process, which is much quicker than starting one for each."""

from functools import partial

from seqdraft.evaluation.tasks import task_of
from seqdraft.evaluation.workers import take_turn


class InProcess:
    """In place of a `Worker`."""

    def __init__(self, make):
        self.make = make

    def ready(self):
        self.system = self.make()
        return list(self.system.notes), self.system.kernels

    def run(self, texts, **options):
        return take_turn(self.system, texts, options)

    def close(self):
        pass


def task_with(worker, bundle):
    task = task_of(bundle)
    return task._replace(bench=partial(task.bench, worker=worker))
