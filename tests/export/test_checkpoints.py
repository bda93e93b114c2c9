"""Checkpoints as people have them, and those that must be refused."""

import gc
import json
import re
import shutil

import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file

from seqdraft import Generator, OptionError, SeqdraftError, export_bundle
from seqdraft.bundle.drafters import portable_graphs
from seqdraft.bundle.folder import WEIGHTS, Bundle
from seqdraft.export.entry import open_bundle
from tests import tiny
from tests.export.checks import TEXTS, assert_logprobs_match, assert_matches, change_json, fingerprint


@pytest.fixture
def copy(checkpoint, tmp_path):
    return lambda name: shutil.copytree(checkpoint(name), tmp_path / "model")


def save(folder, model, tokenizer, **options):
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("name", "dtype"), [("t5", torch.bfloat16), ("bart", torch.float16)])
def test_half_precision_shards(name, dtype, tmp_path):
    model, tokenizer = tiny.build(name)
    save(tmp_path, model.to(dtype), tokenizer, max_shard_size="20KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    assert_matches(tmp_path)
    shards[1].unlink()
    with pytest.raises(SeqdraftError, match=f"has no {shards[1].name}"):
        export_bundle(tmp_path, tmp_path / "bundle")


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", ["t5", "bart"])
def test_pytorch_model_bin(name, shards, copy, bundle, tmp_path):
    folder = copy(name)
    state = tiny.load(str(folder))[0].state_dict()  # with every name of a tied weight, as .bin files have
    (folder / "model.safetensors").unlink()
    if shards == 1:
        torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=name == "t5")
    else:
        places = {key: f"pytorch_model-{index % shards}.bin" for index, key in enumerate(state)}
        for file in set(places.values()):
            torch.save({key: state[key] for key in state if places[key] == file}, folder / file)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert fingerprint(export_bundle(folder, tmp_path / "bundle")) == fingerprint(bundle(name))


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_a_trainer_output_with_added_tokens_and_a_resized_embedding(name, tmp_path):
    model, tokenizer = tiny.build(name)
    tokenizer.add_tokens(["novel"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<task>"]})
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8, mean_resizing=False)
    tokenizer(TEXTS, padding="max_length", truncation=True, max_length=4)
    folder = save(tmp_path / "checkpoint-500", tiny.randomise(model, 2), tokenizer)
    for file in ("optimizer.pt", "training_args.bin", "rng_state.pth"):
        (folder / file).write_bytes(b"not for export")
    assert_matches(folder, [f"<task> {text} novel" for text in TEXTS])
    with pytest.raises(SeqdraftError, match=r"such as .*checkpoint-500"):
        export_bundle(tmp_path, tmp_path / "bundle")


@pytest.mark.parametrize("name", ["t5", "t5-gated", "mt5", "bart"])
def test_an_untied_head(name, copy):
    folder = copy(name)
    weights = load_file(folder / "model.safetensors")
    table = next(weight for key, weight in weights.items() if "shared" in key)
    weights["lm_head.weight"] = torch.randn(table.shape, generator=torch.Generator().manual_seed(1))
    if name == "bart":  # transformers then ties nothing
        weights |= {f"model.{side}.embed_tokens.weight": table.clone() for side in ("encoder", "decoder")}
    save_file(weights, folder / "model.safetensors")
    change_json(folder / "config.json", tie_word_embeddings=False, scale_decoder_outputs=None)
    assert_logprobs_match(folder, tiny.load(str(folder))[0])


@pytest.mark.parametrize("tied", [True, False])
def test_t5_keeps_its_output_scale_when_saved_again(tied, copy, tmp_path):
    """The scale changes no greedy token, so only the probabilities can show it."""
    folder = copy("t5")
    weights = load_file(folder / "model.safetensors")
    if not tied:
        save_file(weights | {"lm_head.weight": weights["shared.weight"].flip(0)}, folder / "model.safetensors")
    change_json(folder / "config.json", tie_word_embeddings=tied, scale_decoder_outputs=None)  # as published
    again = save(tmp_path / "again", *tiny.load(str(folder)))
    for saved in (folder, again):
        assert open_bundle(saved).manifest.architecture.output_scale == (32**-0.5 if tied else 1)
        assert_logprobs_match(saved, tiny.load(str(folder))[0])


def test_a_tied_embedding_stored_under_the_decoders_name(copy, bundle, tmp_path):
    folder = copy("bart")
    weights = load_file(folder / "model.safetensors")
    weights["model.decoder.embed_tokens.weight"] = weights.pop("model.shared.weight")
    save_file(weights, folder / "model.safetensors")
    assert fingerprint(export_bundle(folder, tmp_path / "bundle")) == fingerprint(bundle("bart"))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("t5", {"no_repeat_ngram_size": 1, "min_length": 6}),
        ("bart", {"forced_bos_token_id": 0, "suppress_tokens": [7, 8, 9]}),
        ("bart", {"forced_eos_token_id": None}),
        ("bart", {"force_bos_token_to_be_generated": True}),
    ],
)
def test_without_generation_config_the_settings_come_from_config(name, fields, copy):
    folder = copy(name)
    (folder / "generation_config.json").unlink()
    change_json(folder / "config.json", **fields)
    assert_matches(folder)


def test_an_older_name_of_a_field_counts(copy):
    folder = copy("bart")
    change_json(folder / "config.json", encoder_attention_heads=None, num_attention_heads=4)
    assert_logprobs_match(folder, tiny.load(str(folder))[0])


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_weights_that_generating_never_uses_are_left_out_with_a_warning(name, copy, bundle, tmp_path, caplog):
    folder = copy(name)
    extra = {"v_head.summary.weight": torch.ones(1, 32), "encoder.position_ids": torch.arange(4)}
    save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors")
    assert fingerprint(export_bundle(folder, tmp_path / "bundle")) == fingerprint(bundle(name))
    assert re.search(r"2 weights .* never uses, such as encoder\.position_ids", caplog.text)


@pytest.mark.parametrize(
    ("name", "fields", "named"),
    [
        ("t5", {"model_type": "longt5"}, "model_type 'longt5'"),
        ("t5", {"architectures": ["T5EncoderModel"]}, "architectures"),
        ("t5", {"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ("t5", {"quantization_config": {"load_in_8bit": True}}, "quantization_config"),
        ("t5", {"feed_forward_proj": "gated-mish"}, "feed_forward_proj"),
        ("t5", {"relative_attention_max_distance": 8}, "relative_attention_max_distance"),
        ("t5", {"num_layers": "two"}, "num_layers"),
        ("t5", {"num_layers": 1}, "does not use, such as encoder.block.1"),
        ("t5", {"num_layers": 3}, "no weight encoder.block.2"),
        ("t5", {"vocab_size": 70}, "shared.weight .* has shape"),
        ("bart", {"architectures": ["BartForSequenceClassification"]}, "architectures"),
        ("bart", {"activation_function": "tanh"}, "activation_function"),
        ("bart", {"normalize_before": True}, "normalize_before"),
        ("bart", {"encoder_attention_heads": 3}, "3 heads"),
        ("bart", {"tie_word_embeddings": False}, "no weight lm_head.weight"),
        ("t5gemma", {"decoder": {"rms_norm_eps": 0.1}}, "another rms_norm_eps"),
        ("t5gemma", {"decoder": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}}, "rope_type"),
    ],
)
def test_what_would_be_approximated_is_refused_by_name(name, fields, named, copy, tmp_path):
    folder = copy(name)
    change_json(folder / "config.json", **fields)
    with pytest.raises(SeqdraftError, match=named):
        export_bundle(folder, tmp_path / "bundle")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("content", [None, b"", b"{\xff"])
def test_a_missing_or_damaged_file_is_named(file, content, copy, tmp_path):
    folder = copy("t5")
    (folder / file).unlink() if content is None else (folder / file).write_bytes(content)
    with pytest.raises(SeqdraftError, match=file):
        export_bundle(folder, tmp_path / "bundle")


def test_integer_weights_and_other_pickles_are_refused(copy, tmp_path):
    folder = copy("t5")
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"shared.weight": weights["shared.weight"].to(torch.int8)}, folder / "model.safetensors")
    with pytest.raises(SeqdraftError, match=r"shared\.weight .* is I8"):
        export_bundle(folder, tmp_path / "bundle")
    (folder / "model.safetensors").unlink()
    torch.save({"epoch": 3, "state": weights}, folder / "pytorch_model.bin")
    with pytest.raises(SeqdraftError, match="other than named weights"):
        export_bundle(folder, tmp_path / "bundle")


def test_graphs_hold_no_weights_so_their_size_limit_does_not_bind(bundle):
    """An ONNX file cannot pass 2 GB. Every weight must be a reference into the weights file."""
    graphs = {graph.role: graph.path for graph in portable_graphs(Bundle.open(bundle("bart")))}
    for graph in graphs.values():
        for tensor in onnx.load(graph, load_external_data=False).graph.initializer:
            places = {entry.key: entry.value for entry in tensor.external_data}
            ids = tensor.data_type == onnx.TensorProto.INT64 and len(tensor.dims) == 1  # a head numbers the vocabulary
            assert places.get("location") == WEIGHTS or ids or tensor.ByteSize() < 100, tensor.name
    verify = onnx.load(graphs["verify"], load_external_data=False)
    assert sum(bool(tensor.external_data) for tensor in verify.graph.initializer) > 30


def test_a_changed_folder_is_exported_again(copy):
    folder = copy("t5")
    first = open_bundle(folder)
    assert open_bundle(folder).path == first.path
    tiny.save(folder, "t5", seed=3)
    assert open_bundle(folder).manifest.fingerprint != first.manifest.fingerprint


@pytest.mark.parametrize("name", ["bart", "marian-separate", "nllb"])
def test_a_model_in_memory_exports_as_its_folder_does(name, checkpoint, family, tmp_path):
    folder = checkpoint(name) if name in tiny.MODELS else family(name)
    model, tokenizer = tiny.load(str(folder))
    ours, saved = open_bundle(model, tokenizer=tokenizer), open_bundle(folder).manifest
    assert (ours.manifest.architecture, ours.manifest.text) == (saved.architecture, saved.text)
    with Generator(ours.path, "cpu", threads=1) as generator:
        results = generator.generate(TEXTS, max_new_tokens=12, tgt_lang="auto")
    assert tiny.ids(results) == tiny.oracle(folder, TEXTS, max_new_tokens=12)
    path = ours.path
    del ours
    gc.collect()
    assert not path.exists()


def test_a_generator_takes_a_model_as_it_now_stands(tmp_path):
    model, tokenizer = tiny.build("t5", seed=5)
    model.to(torch.bfloat16).generation_config.no_repeat_ngram_size = 1
    with Generator(model, "cpu", threads=1, tokenizer=tokenizer) as generator:
        results = generator.generate(TEXTS, max_new_tokens=12)
    assert tiny.ids(results) == tiny.oracle(save(tmp_path, model, tokenizer), TEXTS, max_new_tokens=12)


def test_options_for_another_kind_of_model_are_refused(checkpoint, bundle, tmp_path):
    model, tokenizer = tiny.load(str(checkpoint("t5")))
    for source, options, named in [
        (model, {}, "as tokenizer"),
        (model, {"tokenizer": tokenizer, "revision": "main"}, "revision applies only"),
        (checkpoint("t5"), {"tokenizer": tokenizer}, "tokenizer applies only"),
        (checkpoint("t5"), {"base": checkpoint("t5")}, "base applies only"),
        (bundle("t5"), {"revision": "main"}, "revision applies only"),
        (checkpoint("t5"), {"bpe_codes": "codes"}, "bpe_codes applies only"),
        (model.encoder, {"tokenizer": tokenizer}, "seq2seq model, not T5Stack"),
    ]:
        with pytest.raises(OptionError, match=named):
            export_bundle(source, tmp_path / "bundle", **options)


@pytest.mark.real
def test_flan_t5_small_saved_again(tmp_path):
    model, tokenizer = tiny.load("google/flan-t5-small")
    texts = ["Translate to German: The house is wonderful.", "Fix the grammar: She go to school every days."]
    assert_matches(save(tmp_path, model, tokenizer), texts)
    assert_logprobs_match(tmp_path, model)
