import pytest

from seqdraft import generate_document
from tests.documents.models import scripted


@pytest.fixture
def rewrite(generator, monkeypatch):
    """`rewrite(model, document, format)`, where the model is a function of a text. `rewrite.calls` has its inputs."""

    def call(model, *arguments, **options):
        call.calls = scripted(monkeypatch, model)
        return generate_document(generator("t5"), *arguments, **options)

    return call
