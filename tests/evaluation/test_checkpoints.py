"""The oracle and the peers run every kind of checkpoint, in the languages asked for."""

import peft
import pytest
import torch

from seqdraft import Generator, export_bundle
from seqdraft.bundle.folder import Bundle
from seqdraft.evaluation.original import find_checkpoint
from seqdraft.evaluation.peer_ctranslate2 import CTranslate2, converted
from seqdraft.evaluation.peer_transformers import Transformers
from seqdraft.evaluation.systems import Machine
from seqdraft.evaluation.workload import Workload
from tests import tiny, tiny_families

TEXTS = tiny.sentences(5)


def assert_all_agree(run, inputs, path, **languages):
    flags = [part for name, code in languages.items() for part in (f"--{name.replace('_', '-')}", code)]
    out, error = run("verify", path, "-i", inputs, "--drafter", "none", "--max-new-tokens", 6, *flags)
    assert error is None, out
    assert "5 of 5 same as transformers" in out

    options = {"max_new_tokens": 6, "batch_size": 2, **languages}
    with Generator(path, "cpu", threads=1) as generator:
        expected = tiny.ids(generator.generate(TEXTS, drafter="none", **options))
    assert len(set(map(tuple, expected))) > 1
    workload, machine = Workload(Bundle.open(path), TEXTS, options), Machine("cpu", 1)
    checkpoint = find_checkpoint(workload.bundle.manifest, None)
    assert tiny.ids(Transformers(workload, machine, checkpoint).generate(TEXTS)) == expected
    assert tiny.ids(CTranslate2(workload, machine, converted(workload, checkpoint)).generate(TEXTS)) == expected


@pytest.mark.parametrize(
    ("name", "languages"),
    [
        ("marian-multilingual", {"tgt_lang": "spa"}),
        ("mbart", {"src_lang": "fr_XX", "tgt_lang": "ro_RO"}),
        ("mbart50", {"src_lang": "fr_XX", "tgt_lang": "ro_RO"}),
        ("m2m100", {"src_lang": "fr", "tgt_lang": "ro"}),
        ("nllb", {"src_lang": "deu_Latn", "tgt_lang": "fra_Latn"}),
        ("pegasus", {}),
        ("byt5", {}),
    ],
)
def test_each_family(name, languages, run, inputs, tmp_path):
    folder = tiny_families.save(tmp_path / "checkpoint", name)
    if name.startswith("marian"):  # published ones start from a zero embedding, which CTranslate2 takes for granted
        model, _ = tiny.load(str(folder))
        model.model.shared.weight.data[model.config.pad_token_id] = 0
        model.save_pretrained(folder)
    assert_all_agree(run, inputs, export_bundle(folder, tmp_path / "bundle"), **languages)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_lora_adapter(run, inputs, checkpoint, tmp_path):
    base, _ = tiny.build("t5")
    base.name_or_path = str(checkpoint("t5"))
    torch.manual_seed(0)
    peft.get_peft_model(base, peft.LoraConfig(r=4, init_lora_weights=False)).save_pretrained(tmp_path / "adapter")
    path = export_bundle(tmp_path / "adapter", tmp_path / "bundle")
    assert_all_agree(run, inputs, path)
    assert "fault" in run("verify", path, "-i", inputs, "--max-new-tokens", 6, "--checkpoint", checkpoint("t5"))[1]


def test_a_model_from_memory_needs_its_checkpoint_named(run, inputs, checkpoint, tmp_path):
    model, tokenizer = tiny.build("t5")
    path = export_bundle(model, tmp_path / "bundle", tokenizer=tokenizer)
    arguments = ("verify", path, "-i", inputs, "--drafter", "none", "--max-new-tokens", 6)
    assert "--checkpoint" in run(*arguments)[1]
    assert run(*arguments, "--checkpoint", checkpoint("t5"))[1] is None
