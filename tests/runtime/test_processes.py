"""A Generator in another process: pickled by reference, or inherited through a fork."""

import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from seqdraft import Generator, SeqdraftError, export_bundle
from tests import tiny
from tests.runtime.support import Watcher

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_a_pickle_is_a_short_reference_that_use_does_not_change(bundle, greedy):
    fresh = Generator(bundle("t5"), "cpu", threads=1)
    before = pickle.dumps(fresh)
    fresh.generate("ban")
    with Generator(bundle("t5"), "cpu", threads=1) as another:
        assert before == pickle.dumps(fresh) == pickle.dumps(another)
    assert len(before) < 1000
    fresh.close()
    with pickle.loads(before) as copy:
        assert tiny.ids(copy.generate(list(greedy))) == list(greedy.values())
    with pytest.raises(SeqdraftError, match="closed"):
        copy.generate("ban")


def test_another_model_at_the_same_path_has_another_pickle_and_refuses_the_old(checkpoint, tmp_path):
    pickles = []
    for name in ("t5", "bart"):
        with Generator(export_bundle(checkpoint(name), tmp_path / "bundle"), "cpu", threads=1) as ours:
            pickles.append(pickle.dumps(ours))
        if name == "t5":
            (tmp_path / "bundle").rename(tmp_path / "old")
    assert pickles[0] != pickles[1]
    with pytest.raises(SeqdraftError, match="has changed"):
        pickle.loads(pickles[0]).generate("ban")


def test_a_pool_maps_a_bound_method(fresh, greedy):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert tiny.ids(pool.map_async(fresh.generate, greedy, 6).get(60)) == list(greedy.values())
        pool.close()  # ending it by signal can hang, if any library has left a handler for SIGTERM
        pool.join()


def test_a_child_forked_during_a_step_works(bundle, greedy):
    inside, go, context = threading.Event(), threading.Event(), multiprocessing.get_context("fork")
    with Generator(bundle("t5"), "cpu", threads=2) as ours, ThreadPoolExecutor(1) as pool:
        next(begun := ours.stream("ban", drafter="none", min_new_tokens=40))

        def child():
            assert tiny.ids(ours.generate(list(greedy))) == list(greedy.values())
            with pytest.raises(SeqdraftError, match="forked"):
                list(begun)
            ours.close()

        busy = pool.submit(ours.generate, "ban", drafter=Watcher(lambda _: (inside.set(), go.wait(60))))
        assert inside.wait(60)
        process = context.Process(target=child, daemon=True)
        process.start()
        go.set()
        process.join(60)
        assert process.exitcode == 0
        assert busy.result().token_ids
