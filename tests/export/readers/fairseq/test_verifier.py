import re
import sys
from argparse import Namespace
from types import ModuleType

import numpy as np
import pytest
import torch

from seqdraft import Generator, SeqdraftError, export_bundle
from seqdraft.export.readers.fairseq import FairseqCheckpoint
from tests import tiny
from tests.export.readers.fairseq import saving

TEXTS = tiny.sentences(6, seed=3)


@pytest.mark.parametrize("kind", saving.KINDS)
def test_output_matches_transformers(tmp_path, kind):
    expected = [saving.oracle(kind, text, 16) for text in TEXTS]
    assert len({token for output in expected for token in output}) > 12
    with Generator(saving.save(tmp_path, kind), "cpu", threads=1) as generator:
        for drafter in ("none", "input", "twin"):
            results = generator.generate(TEXTS, drafter=drafter, block_size=4, max_new_tokens=16)
            assert tiny.ids(results) == expected
    symbols = ["", "", "", "<unk>", *(saving.TARGET if kind == "transformer" else saving.SOURCE)]
    assert [result.text for result in results] == [
        " ".join(symbols[token] for token in output if token > 2) for output in expected
    ]


def test_a_piece_that_the_dictionary_lacks_is_unknown(tmp_path):
    with Generator(saving.save(tmp_path), "cpu", threads=1) as generator:
        by_text, by_ids = generator.generate(["bat ☃ ban", [3, 3, 3, 4, 2]], max_new_tokens=12, logprobs=True)
    assert by_text.token_ids == by_ids.token_ids
    assert by_text.logprobs == pytest.approx(by_ids.logprobs, abs=1e-4)


@pytest.mark.parametrize(("favourite", "length"), [(2, 2), (1, 201)], ids=["end", "padding"])
def test_fairseqs_generation_rules(tmp_path, favourite, length):
    state = saving.weights("transformer")
    state["decoder.layers.2.final_layer_norm.weight"] = torch.zeros(32)
    state["decoder.layers.2.final_layer_norm.bias"] = torch.ones(32)
    state["decoder.output_projection.weight"] = head = torch.zeros(4 + len(saving.TARGET), 32)
    head[favourite], head[9] = 2, 1
    with Generator(saving.save(tmp_path, state=state, max_target_positions=1024), "cpu", threads=1) as generator:
        assert generator.generate("ban").token_ids == [9] * (length - 1) + [2]


def assert_same_model(path, other):
    ours, theirs = FairseqCheckpoint(path).model(), FairseqCheckpoint(other).model()
    assert (ours.architecture, ours.weights.keys()) == (theirs.architecture, theirs.weights.keys())
    for name, load in ours.weights.items():
        np.testing.assert_array_equal(load(), theirs.weights[name]())


def test_the_older_layout(tmp_path):
    new, old = saving.weights("transformer"), {}
    for name, weight in new.items():
        norms = ["self_attn_layer_norm", *["encoder_attn_layer_norm"] * name.startswith("decoder"), "final_layer_norm"]
        for number, norm in enumerate(norms):
            name = name.replace(norm, f"layer_norms.{number}")
        if ".q_proj." in name:
            parts = [new[name.replace("q_proj", f"{letter}_proj")] for letter in "qkv"]
            old[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
        elif not re.search("[kv]_proj", name):
            old[name.replace("output_projection.weight", "embed_out")] = weight
    content = {"args": Namespace(**saving.KINDS["transformer"]), "model": old}
    torch.save(content, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    assert_same_model(tmp_path / "old.pt", saving.save(tmp_path))


@pytest.mark.parametrize("container", ["dict", "omegaconf", "hydra"])
def test_arguments_in_cfg(tmp_path, monkeypatch, container):
    module = ModuleType("omegaconf")
    for name in ("DictConfig", "AnyNode"):
        setattr(module, name, type(name, (Namespace,), {"__module__": "omegaconf"}))
    monkeypatch.setitem(sys.modules, "omegaconf", module)

    def node(value, parent=None):
        """As omegaconf pickles it: every node also points back at its parent."""
        if not isinstance(value, dict):
            return module.AnyNode(_val=value, _parent=parent)
        config = module.DictConfig(_parent=parent)
        config._content = {name: node(entry, config) for name, entry in value.items()}
        return config

    arguments = dict(saving.KINDS["pre-norm"])
    task = {"_name": arguments.pop("task")} | {name: arguments.pop(name) for name in ("source_lang", "target_lang")}
    if container == "hydra":
        model = {"_name": arguments.pop("arch"), "encoder": {}, "decoder": {}, "source_lang": "${task.source_lang}"}
        for name, value in arguments.items():
            side, _, rest = name.partition("_")
            model.get(side, model)[rest if side in model else name] = value
    else:
        model = Namespace(**arguments)
    cfg = {"model": model, "task": task, "bpe": {"_name": "fastbpe"}}
    state = saving.weights("pre-norm") | {"encoder.layers.0.fc1_weight": torch.zeros(1)}  # fairseq 0.12's spare
    torch.save({"args": None, "cfg": cfg if container == "dict" else node(cfg), "model": state}, tmp_path / "cfg.pt")
    assert_same_model(tmp_path / "cfg.pt", saving.save(tmp_path, "pre-norm"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"arch": "fconv"}, "arch='fconv'"),
        ({"arch": "block"}, "--drafter"),
        ({"task": "translation_multi_simple_epoch"}, "task='translation_multi_simple_epoch'"),
        ({"bpe": "sentencepiece"}, "bpe='sentencepiece'.*--bpe-codes none"),
        ({"activation_fn": "tanh"}, "activation_fn='tanh'"),
        ({"cross_self_attention": True}, "cross_self_attention=True"),
        ({"encoder_normalize_before": True}, "decoder_normalize_before"),
        ({"decoder_attention_heads": 5}, "decoder_attention_heads=5"),
        ({"decoder_attention_heads": None}, "does not record its decoder_attention_heads"),
        ({"encoder_layers": "2"}, "encoder_layers .* not valid"),
        ({"encoder_layers": 1}, "does not use, such as encoder.layers.1"),
        ({"encoder_layers": 3}, "no usable weight encoder.layers.2"),
        ({"decoder_learned_pos": True}, "no usable weight decoder.embed_positions.weight"),
        ({"share_all_embeddings": True}, "one joint dictionary"),
        ({"source_lang": "fr"}, "no dict.fr.txt beside .*--source-dict"),
        ({"source_lang": None}, "no dict.txt beside .*--source-dict"),
        ({"target_lang": "en"}, "gives 64 symbols .* has 54 .*--target-dict"),
    ],
)
def test_what_cannot_be_exported_is_named(tmp_path, arguments, message):
    with pytest.raises(SeqdraftError, match=message):
        export_bundle(saving.save(tmp_path, **arguments), tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_other_files_are_named(tmp_path):
    with pytest.raises(SeqdraftError, match=r"no file missing\.pt"):
        Generator("missing.pt")
    torch.save(saving.weights("transformer"), tmp_path / "bare.pt")
    with pytest.raises(SeqdraftError, match="not a fairseq checkpoint"):
        Generator(tmp_path / "bare.pt")


def test_finding_the_codes(tmp_path):
    model, codes = saving.save(tmp_path), tmp_path / "bpecodes"
    text, first = codes.read_text(), FairseqCheckpoint(model).identity()
    codes.unlink()
    with pytest.raises(SeqdraftError, match=r"no BPE codes beside .*--bpe-codes none"):
        FairseqCheckpoint(model)
    for name in ("bpe.32000", "code"):
        (tmp_path / name).write_text(text)
        assert FairseqCheckpoint(model).identity() != first
    (tmp_path / "code").write_text("a b\n")
    with pytest.raises(SeqdraftError, match=r"several BPE codes .*bpe\.32000, code"):
        FairseqCheckpoint(model)
    with pytest.raises(SeqdraftError, match="do not belong together"):
        FairseqCheckpoint(model, bpe_codes=tmp_path / "code").model()


@pytest.mark.parametrize("codes", ["data/bpecodes", "none"])
def test_the_command_takes_files_from_elsewhere(tmp_path, monkeypatch, codes):
    from typer.testing import CliRunner

    from seqdraft.cli import application

    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    saving.save(tmp_path / "data").rename("model.pt")
    flags = f"--source-dict data/dict.en.txt --target-dict data/dict.de.txt --bpe-codes {codes}"
    assert CliRunner().invoke(application(), f"export model.pt -o bundle {flags}").exit_code == 0
    with Generator("bundle", "cpu", threads=1) as generator:
        assert generator.generate(TEXTS[0], max_new_tokens=16).token_ids == saving.oracle("transformer", TEXTS[0], 16)
