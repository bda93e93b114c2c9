import pytest

from tests import tiny
from tests.watching import watched


@pytest.fixture
def fresh(bundle):
    """A Generator of the test's own, which it may close or break."""
    with watched(bundle("t5")) as generator:
        yield generator


@pytest.fixture(scope="session")
def greedy(checkpoint):
    """Some texts, and transformers' output for each from the tiny T5, at the bundle's capacity."""
    texts = tiny.sentences(12, seed=1)
    outputs = tiny.oracle(checkpoint("t5"), texts, max_new_tokens=48)
    assert len({len(output) for output in outputs}) > 3, "rows should finish at different times"
    return dict(zip(texts, outputs, strict=True))
