"""Ids and text equal AutoTokenizer's, from whichever files a checkpoint has."""

import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from huggingface_hub import hf_hub_download

from seqdraft import SeqdraftError
from seqdraft.export.readers.folder import Checkpoint
from seqdraft.export.tokenizers import read_text
from seqdraft.runtime.request.tokenizer import Text
from tests import tiny, tiny_families

USUAL = {"t5": "T5", "bart": "Bart", "marian": "Marian", "mbart": "MBart", "m2m_100": "M2M100", "pegasus": "Pegasus"}
FRAGMENTS = [*tiny_families.AWKWARD, *tiny.WORDS[:20], " ", "  ", "\n", "<new>", "newword", "The house isn't big."]
TEXTS = tiny_families.AWKWARD + ["".join(random.Random(seed).choices(FRAGMENTS, k=4)) for seed in range(150)]


def our_text(folder, scratch):
    """The runtime's tokenizer for a checkpoint, without exporting its weights."""
    checkpoint = Checkpoint(folder)
    files, text = read_text(checkpoint, USUAL[checkpoint.config["model_type"]])
    scratch.mkdir()
    for name, content in files.items():
        (scratch / name).write_bytes(content.encode() if isinstance(content, str) else content)
    stack = SimpleNamespace(vocab_size=checkpoint.config["vocab_size"])
    sizes = SimpleNamespace(encoder=stack, decoder=stack)
    manifest = SimpleNamespace(text=text, files=files, generation={}, architecture=sizes)
    return Text(SimpleNamespace(path=scratch, manifest=manifest))


def assert_same(folder, scratch):
    ours, theirs = our_text(folder, scratch), transformers.AutoTokenizer.from_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    before, after = ours.template(None)
    outputs = []
    for text in TEXTS:
        ids = theirs(text).input_ids
        assert [*before, *ours.encode(text, 1000)[0], *after] == ids, text
        if config["model_type"] == "marian" and "<pad>" not in text:
            ids = theirs(text_target=text).input_ids
            assert [*ours.encode(text, 1000, target=True)[0], *after] == ids, text
        outputs.append(ids)
    size = config["vocab_size"]
    if separate := getattr(theirs, "separate_vocabs", False):
        # transformers takes the special tokens' ids from the source's vocabulary, where the padding's differs.
        size = config["decoder_vocab_size"] - 1
    rng = random.Random(0)
    outputs += [[rng.randrange(size if rng.random() < 0.6 else min(size, 60)) for _ in range(9)] for _ in range(150)]
    for ids in (ids for ids in outputs if not separate or max(ids) < size):
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), ids
        assert ours.decode(ids, special_tokens=True) == theirs.decode(ids), ids
        assert all(ours.decode(ids).startswith(ours.settled(ids[:end])) for end in range(min(len(ids), 12))), ids


@pytest.mark.parametrize("name", tiny_families.FAMILIES)
def test_original_files(name, family, tmp_path):
    assert not (family(name) / "tokenizer.json").exists()
    assert_same(family(name), tmp_path / "ours")


@pytest.mark.parametrize("name", [name for name in tiny_families.FAMILIES if name != "marian-separate"])
def test_saved_again_with_added_tokens(name, family, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(family(name))
    tokenizer.add_tokens(["newword"])
    tokenizer.add_tokens([transformers.AddedToken("<new>", lstrip=True, rstrip=True, special=True)], True)
    tokenizer(["ban", "ban den kin mon"], padding=True, truncation=True, max_length=4)  # as a Trainer leaves it
    tokenizer.save_pretrained(tmp_path)
    shutil.copy(family(name) / "config.json", tmp_path)
    assert_same(tmp_path, tmp_path / "ours")


@pytest.mark.real
@pytest.mark.parametrize(
    ("model", "files"),
    [
        ("google-t5/t5-small", "tokenizer.json tokenizer_config.json"),
        ("google-t5/t5-small", "spiece.model"),
        ("google/flan-t5-small", "tokenizer.json tokenizer_config.json special_tokens_map.json"),
        ("google/flan-t5-small", "spiece.model tokenizer_config.json special_tokens_map.json"),
        ("facebook/bart-large-cnn", "tokenizer.json"),
        ("facebook/bart-large-cnn", "vocab.json merges.txt"),
    ],
)
def test_published_tokenizers(model, files, tmp_path):
    for name in ["config.json", *files.split()]:
        shutil.copy(Path(hf_hub_download(model, name)), tmp_path / name)
    assert_same(tmp_path, tmp_path / "ours")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("marian", "source.spm"),
        ("marian", "target.spm"),
        ("marian", "vocab.json"),
        ("marian-separate", "target_vocab.json"),
        ("m2m100", "sentencepiece.bpe.model"),
        ("mbart50", "sentencepiece.bpe.model"),
        ("t5-spiece", "spiece.model"),
    ],
)
@pytest.mark.parametrize("content", [None, b"", b"[1, 2", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_missing_or_damaged_file_is_named(name, file, content, family, tmp_path):
    folder = shutil.copytree(family(name), tmp_path / "model")
    (folder / file).unlink() if content is None else (folder / file).write_bytes(content)
    with pytest.raises(SeqdraftError, match=f"{file}.*git lfs pull" if content and b"lfs" in content else file):
        our_text(folder, tmp_path / "ours")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, "tokenizer.json.*BertJapaneseTokenizer"),
        ({"auto_map": {"AutoTokenizer": ["code.Tokenizer", None]}}, "auto_map"),
        ({"sp_model_kwargs": {"enable_sampling": True}}, "sp_model_kwargs"),
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"added_tokens_decoder": {"200": {"content": "x", "single_word": True}}}, "single_word"),
        ({"added_tokens_decoder": ["x"]}, "Save the tokenizer again"),
    ],
)
def test_a_tokenizer_that_would_differ_is_refused(settings, named, family, tmp_path):
    folder = shutil.copytree(family("marian"), tmp_path / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(SeqdraftError, match=named):
        our_text(folder, tmp_path / "ours")
