"""Every graph that is written follows its role's declared signature."""

import pytest

from seqdraft import export_bundle
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graphs
from seqdraft.bundle.signatures import ROLES, signature
from tests.speech import whispers

OPTIONAL = {"positions", "source_lengths", "counts", "places"}  # inputs that some models' graphs do not read


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("name", ["t5", "bart", "t5gemma", "whisper"])
def test_graphs_follow_their_signatures(name, precision, bundle, tmp_path):
    if name == "whisper":
        path = export_bundle(whispers.save(tmp_path / "checkpoint", "tiny"), tmp_path / "bundle", precision=precision)
    else:
        path = bundle(name, precision)
    manifest = Bundle.open(path).manifest
    graphs = [each for target in ("portable", "cuda", "cpu") for each in Graphs(path, manifest.graphs, [target]).all()]
    declared = [graph for graph in graphs if graph.role in ROLES]
    assert {"encoder", "verify", "scores"} < {graph.role for graph in declared}
    for graph in declared:
        inputs, outputs = signature(manifest, graph.role, graph.target)
        assert inputs.keys() - OPTIONAL <= set(graph.inputs) <= inputs.keys(), graph.path.name
        assert set(graph.outputs) == outputs.keys(), graph.path.name
        assert graph.types == tuple(str((inputs | outputs)[tensor]) for tensor in graph.inputs + graph.outputs)
