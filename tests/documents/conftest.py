import pytest

from seqdraft import generate_document
from tests.documents.models import Scripted


@pytest.fixture(scope="session")
def scripted(bundle):
    with Scripted(bundle("t5"), "cpu", threads=1) as generator:
        yield generator


@pytest.fixture
def rewrite(scripted):
    """`rewrite(model, document, format)`, where the model is a function of a text. `rewrite.calls` has its inputs."""

    def call(model, *arguments, **options):
        call.calls = scripted.follow(model).calls
        return generate_document(scripted, *arguments, **options)

    return call
