"""A merged LoRA adapter computes what PEFT's unmerged model does."""

import shutil

import peft
import pytest
import torch
import transformers

from seqdraft import SeqdraftError, export_bundle
from seqdraft.export.entry import open_bundle
from tests import tiny, tiny_families
from tests.export.checks import assert_logprobs_match, change_json, fingerprint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapt(base, rows=None, **options):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
    torch.manual_seed(0)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return train(peft.get_peft_model(model, peft.LoraConfig(**{"task_type": "SEQ_2_SEQ_LM", "r": 4, **options})))


def train(model):
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight += 0.05 * torch.randn(weight.shape)
    return model.eval()


@pytest.fixture(scope="module")
def plain(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    adapt(checkpoint("t5")).save_pretrained(folder)
    return folder


@pytest.fixture
def adapter(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("t5", {}),
        ("t5-gated", {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 3}),
        ("t5", {"use_dora": True, "modules_to_save": ["lm_head", "final_layer_norm", "shared"]}),
        ("t5", {"target_modules": ["embed_tokens", "lm_head", "o"]}),
        ("t5", {"target_modules": ["embed_tokens", "relative_attention_bias"], "use_dora": True}),
        ("t5", {"rows": 72}),
        ("t5", {"rows": 72, "modules_to_save": ["shared", "lm_head"]}),
        ("bart", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"^model\.decoder.*q_proj": 20}, "bias": "all"}),
        ("bart", {"rows": 72, "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("t5gemma", {"target_modules": ["q_proj", "embed_tokens", "out_proj"]}),
        ("t5gemma", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
    ],
)
def test_a_folder_and_a_model_in_memory(name, options, checkpoint, tmp_path):
    model, tokenizer = adapt(checkpoint(name), **options), tiny.load(str(checkpoint(name)))[1]
    model.save_pretrained(tmp_path / "adapter")
    merged = export_bundle(tmp_path / "adapter", tmp_path / "merged")
    assert_logprobs_match(merged, model, range(55, options.get("rows", 64)))
    assert fingerprint(export_bundle(model, tmp_path / "memory", tokenizer=tokenizer)) == fingerprint(merged)
    with pytest.raises(AssertionError):
        assert_logprobs_match(merged, tiny.load(str(checkpoint(name)))[0])


def merged_and_saved(name, modules, checkpoint, folder):
    model = adapt(checkpoint(name), modules_to_save=modules.split()).merge_and_unload()
    model.save_pretrained(folder)
    tiny.load(str(checkpoint(name)))[1].save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("name", "modules", "warned"),
    [
        ("bart", "shared", True),
        ("bart", "shared lm_head", True),
        ("t5", "shared lm_head", True),
        ("bart", "lm_head", False),
        ("bart", "embed_tokens", False),
        ("t5", "encoder.embed_tokens", False),
        ("t5", "decoder.embed_tokens", False),
        ("t5", "shared embed_tokens lm_head", False),
    ],
)
def test_a_merged_model_whose_tied_tables_came_apart(name, modules, warned, checkpoint, tmp_path, caplog):
    model = merged_and_saved(name, modules, checkpoint, tmp_path)
    assert_logprobs_match(tmp_path, model)
    assert ("decoder.embed_tokens.weight, so" in caplog.text) == warned


def test_a_file_that_cannot_say_which_table_was_used_is_refused(checkpoint, tmp_path):
    merged_and_saved("bart", "decoder.embed_tokens lm_head", checkpoint, tmp_path)
    with pytest.raises(SeqdraftError, match=r"no encoder\.embed_tokens.*model\.shared.* or model\.decoder\.embed_tok"):
        open_bundle(tmp_path)


@pytest.mark.parametrize("trained", ["shared", "lm_head"])
def test_a_t5_that_trained_one_of_two_tied_tables_is_refused_until_it_says_which(trained, checkpoint, tmp_path):
    model = merged_and_saved("t5", trained, checkpoint, tmp_path)
    with pytest.raises(SeqdraftError, match=r"shared\.weight or lm_head\.weight.*tie_word_embeddings"):
        open_bundle(tmp_path)
    if trained == "lm_head":
        change_json(tmp_path / "config.json", tie_word_embeddings=True)
        assert_logprobs_match(tmp_path, model)


@pytest.mark.parametrize(
    ("name", "modules"),
    [("marian", ["shared"]), ("marian", ["embed_tokens"]), ("marian", ["encoder.embed_tokens"]), ("t5gemma", None)],
)
def test_a_merge_in_a_family_whose_input_table_is_the_encoders(name, modules, tmp_path):
    tiny_families.save(tmp_path / "base", name)
    model = adapt(tmp_path / "base", target_modules=["q_proj"], modules_to_save=modules).merge_and_unload()
    model.save_pretrained(merged := shutil.copytree(tmp_path / "base", tmp_path / "merged"))
    assert_logprobs_match(merged, model)


def test_only_the_active_adapter_of_a_model_in_memory_counts(checkpoint, tmp_path):
    model, tokenizer = adapt(checkpoint("t5")), tiny.load(str(checkpoint("t5")))[1]
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["k"], init_lora_weights="olora"))
    model.set_adapter("second")
    assert_logprobs_match(export_bundle(train(model), tmp_path, tokenizer=tokenizer), model)
    with model.disable_adapter(), pytest.raises(SeqdraftError, match="merged or disabled"):
        export_bundle(model, tmp_path, tokenizer=tokenizer)
    unloaded = model.merge_and_unload()
    assert_logprobs_match(export_bundle(unloaded, tmp_path, tokenizer=tokenizer), unloaded)


def test_an_adapter_that_transformers_loaded(plain, checkpoint, tmp_path):
    model, tokenizer = transformers.AutoModelForSeq2SeqLM.from_pretrained(plain), tiny.load(str(checkpoint("t5")))[1]
    assert fingerprint(export_bundle(model, tmp_path, tokenizer=tokenizer)) == open_bundle(plain).manifest.fingerprint


def test_a_base_that_has_moved_can_be_named(adapter, plain, checkpoint, tmp_path):
    change_json(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(SeqdraftError, match=r"gone.*with base"):
        export_bundle(adapter, tmp_path / "bundle")
    with pytest.raises(SeqdraftError, match=r"which its base model lacks.*with base"):
        export_bundle(adapter, tmp_path / "bundle", base=checkpoint("bart"))
    named = export_bundle(adapter, tmp_path / "bundle", base=checkpoint("t5"))
    assert fingerprint(named) == open_bundle(plain).manifest.fingerprint


def test_the_cache_follows_the_base_and_the_adapters_own_tokenizer_wins(adapter, tmp_path):
    base = tiny.save(tmp_path / "base", "t5")
    change_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    tokenizer = tiny.word_tokenizer("t5")
    tokenizer.add_tokens(["novel"])
    tokenizer.save_pretrained(adapter)
    first = open_bundle(adapter)
    assert "novel" in (first.path / "tokenizer.json").read_text()
    tiny.save(base, "t5", seed=3)
    assert open_bundle(adapter).manifest.fingerprint != first.manifest.fingerprint


@pytest.mark.parametrize(
    "fields",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"lora_bias": True},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"trainable_token_indices": [5]},
        {"a_later_variant": True},
        {"lora_alpha": "eight"},
    ],
)
def test_what_is_not_implemented_is_refused_by_name(fields, adapter, tmp_path):
    change_json(adapter / "adapter_config.json", **fields)
    with pytest.raises(SeqdraftError, match=next(iter(fields))):
        export_bundle(adapter, tmp_path / "bundle")


def test_missing_weights_are_named(adapter, tmp_path):
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.raises(SeqdraftError, match=r"no adapter_model\.safetensors"):
        export_bundle(adapter, tmp_path / "bundle")
