"""Ids and text equal AutoTokenizer's, from whichever files a checkpoint has."""

import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import transformers
from huggingface_hub import hf_hub_download

from seqdraft import Generator, SeqdraftError, export_bundle
from seqdraft.bundle.folder import damaged
from seqdraft.bundle.held import HeldFolder
from seqdraft.export.readers.folder import Checkpoint
from seqdraft.export.tokenizers import read_text
from seqdraft.runtime.text.tokenizer import Text
from tests import tiny, tiny_families
from tests.export.checks import assert_matches, change_json

FRAGMENTS = [*tiny_families.AWKWARD, *tiny.WORDS[:20], " ", "  ", "\n", "<new>", "newword", "The house isn't big."]
TEXTS = tiny_families.AWKWARD + ["".join(random.Random(seed).choices(FRAGMENTS, k=4)) for seed in range(150)]


def our_text(folder, scratch):
    """The runtime's tokenizer for a checkpoint, without exporting its weights."""
    checkpoint = Checkpoint(folder)
    files, text = read_text(checkpoint)
    scratch.mkdir()
    for name, content in files.items():
        (scratch / name).write_bytes(content.encode() if isinstance(content, str) else content)
    stack = SimpleNamespace(vocab_size=checkpoint.config["vocab_size"])
    sizes = SimpleNamespace(encoder=stack, decoder=stack)
    manifest = SimpleNamespace(text=text, files=files, generation={}, architecture=sizes)
    return Text(Mock(path=scratch, manifest=manifest, folder=HeldFolder(scratch, files, damaged)))


def assert_same(folder, scratch):
    ours = our_text(folder, scratch)
    theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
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
        text = ours.decode(ids)
        assert text == theirs.decode(ids, skip_special_tokens=True), ids
        assert ours.decode(ids, special_tokens=True) == theirs.decode(ids), ids
        assert all(text.startswith(ours.settled(ids[:end])) for end in range(min(len(ids), 12))), ids
    return ours


@pytest.mark.parametrize("name", tiny_families.FAMILIES)
def test_original_files(name, family, tmp_path):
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


LETTERS = sorted(set("".join(tiny.WORDS)))
WORD_PIECES = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *LETTERS,
    *(f"##{letter}" for letter in LETTERS),
    "ban",
    *"日本,.",
]
BPE = tiny_families.numbered("<s>", "<pad>", "</s>", "<unk>", "<mask>", *LETTERS, "Ġ", "ba", "ban")
BERT = {"vocab.txt": "\n".join(WORD_PIECES)}
FAIRSEQ_DICTIONARY = "".join(
    f"{piece} 1\n" for piece in tiny_families.spelt(tiny_families.pieces(**tiny_families.UNKNOWN_FIRST))
)


def write(folder, tokenizer, files, **settings):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer, **settings}))
    if not (folder / "config.json").exists():
        size = len(transformers.AutoTokenizer.from_pretrained(folder))
        (folder / "config.json").write_text(json.dumps({"model_type": "bart", "vocab_size": size}))
    return folder


@pytest.mark.parametrize(
    ("tokenizer", "files", "settings", "scheme"),
    [
        ("BertTokenizer", BERT, {}, "tokenizers"),
        ("BertTokenizerFast", BERT, {"do_lower_case": False, "clean_up_tokenization_spaces": True}, "tokenizers"),
        ("BertTokenizer", BERT, {"split_special_tokens": True}, "transformers"),
        ("BertJapaneseTokenizer", BERT, {"word_tokenizer_type": "basic"}, "transformers"),
        ("ProphetNetTokenizer", {"prophetnet.tokenizer": BERT["vocab.txt"]}, {}, "transformers"),
        (
            "GPT2Tokenizer",
            {"vocab.json": json.dumps(BPE), "merges.txt": "#version: 0.2\nb a\nba n\n"},
            {},
            "tokenizers",
        ),
        (
            "PhobertTokenizer",
            {"vocab.txt": "ban 1\nd@@ 1\ne@@ 1\nn 1\n", "bpe.codes": "b a 1\nba n</w> 1\n"},
            {},
            "transformers",
        ),
        ("XLMRobertaTokenizer", {"sentencepiece.bpe.model": None}, {}, "tokenizers"),
        ("BartphoTokenizer", {"sentencepiece.bpe.model": None, "dict.txt": FAIRSEQ_DICTIONARY}, {}, "transformers"),
    ],
)
def test_any_class_from_its_own_files(tokenizer, files, settings, scheme, tmp_path):
    files = {name: content or tiny_families.pieces(**tiny_families.UNKNOWN_FIRST) for name, content in files.items()}
    ours = assert_same(write(tmp_path / "model", tokenizer, files, **settings), tmp_path / "ours")
    assert ours.format.scheme == scheme
    if tokenizer != "GPT2Tokenizer":
        assert [ours.count_unknown(ours.encode(text, 9)[0], target=False) for text in ("ban", "ban Ж")] == [0, 1]


@pytest.mark.parametrize(
    "settings",
    [
        {"sp_model_kwargs": {"reverse": True}},
        {"split_special_tokens": True},
        {"added_tokens_decoder": {"200": {"content": "ban", "single_word": True}}},
    ],
)
def test_settings_that_only_transformers_implements(settings, family, tmp_path):
    folder = shutil.copytree(family("marian"), tmp_path / "model")
    change_json(folder / "tokenizer_config.json", **settings)
    assert assert_same(folder, tmp_path / "ours").format.scheme == "transformers"


def test_a_bundle_carries_a_tokenizer_that_only_transformers_runs(tmp_path):
    tiny.build("bart", vocab_size=len(WORD_PIECES))[0].save_pretrained(folder := tmp_path / "model")
    assert_matches(write(folder, "BertJapaneseTokenizer", BERT, word_tokenizer_type="basic"))
    expected = transformers.AutoTokenizer.from_pretrained(folder)("ban den").input_ids
    bundle = export_bundle(folder, tmp_path / "bundle")
    shutil.rmtree(folder)
    with Generator(bundle, "cpu", "int8", 1) as generator:
        assert generator.encode("ban den") == expected
        assert "".join(generator.stream("ban den")) == generator.generate("ban den").text


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_a_tokenizer_of_another_kind_than_its_class_is_taken_as_saved(name, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(name), tmp_path / "model")
    change_json(folder / "tokenizer_config.json", tokenizer_class=None)
    assert our_text(folder, tmp_path / "ours").encode("ban den", 9) == ((4, 16), True)


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_an_editors_byte_order_mark_and_line_ends_change_nothing(end, tmp_path):
    clean = our_text(write(tmp_path / "clean", "BertTokenizer", BERT), tmp_path / "first")
    edited = write(tmp_path / "edited", "BertTokenizer", {"vocab.txt": "\ufeff" + end.join(WORD_PIECES)})
    assert our_text(edited, tmp_path / "second").vocabularies() == clean.vocabularies()


@pytest.mark.parametrize(
    ("tokenizer", "files", "named"),
    [
        ("BertTokenizer", {}, r"no tokenizer\.json or vocab\.txt"),
        ("BertTokenizer", {"vocab.txt": ""}, r"vocab\.txt cannot be read"),
        ("BartTokenizer", {"vocab.json": json.dumps(BPE)}, r"merges\.txt"),
        ("BartTokenizer", {"tokenizer.json": "{}"}, r"tokenizer\.json.*Save the tokenizer again"),
        ("SomeonesTokenizer", {}, r"no tokenizer\.json"),
        ("BertJapaneseTokenizer", BERT, "needs a package.*fugashi"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_is_never_left_empty(tokenizer, files, named, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bart"}')
    with pytest.raises(SeqdraftError, match=named):
        our_text(write(tmp_path, tokenizer, files, word_tokenizer_type="mecab"), tmp_path / "ours")


def test_a_tokenizers_own_code_is_never_run(family, tmp_path, caplog):
    folder = shutil.copytree(family("t5-spiece"), tmp_path / "model")
    (folder / "own.py").write_text("raise SystemExit")
    change_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    assert_same(folder, tmp_path / "ours")
    assert "auto_map" in caplog.text


@pytest.mark.parametrize(
    ("name", "token", "code"),
    [
        ("mbart", "[abc]", "[abc]"),
        ("mbart50", "abc_XX", "abc_XX"),
        ("nllb", "klingon", "klingon"),
        ("m2m100", "__abc__", "abc"),
        ("marian-multilingual", ">>abc_Latn<<", "abc_Latn"),
    ],
)
@pytest.mark.parametrize("special", [True, False])
def test_an_added_token_is_a_language(name, token, code, special, family, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(family(name))
    tokenizer.add_tokens([token], special_tokens=special)
    tokenizer.save_pretrained(tmp_path)
    shutil.copy(family(name) / "config.json", tmp_path)
    ours, added = our_text(tmp_path, tmp_path / "ours"), tokenizer.convert_tokens_to_ids(token)
    assert ours.language("tgt_lang", code) == added != tokenizer.unk_token_id
    assert added in sum(ours.template(None, code) if name.startswith("marian") else ours.template(code), ())
    assert not {"</s>", "<mask>", "<unk>"} & set(ours.format.languages)


@pytest.mark.parametrize("name", ["t5-spiece", "marian"])
def test_a_huge_run_that_is_one_token_changes_no_id(name, family, tmp_path):
    text = "ban " + "晶酣" * 150_000 + " den"
    expected = transformers.AutoTokenizer.from_pretrained(family(name))(text, add_special_tokens=False).input_ids
    assert our_text(family(name), tmp_path / "ours").encode(text, 64) == (tuple(expected), True)


@pytest.mark.parametrize("name", ["t5-spiece", "nllb", "marian", "m2m100", "bert"])
def test_letters_that_the_vocabulary_lacks_come_back(name, family, tmp_path):
    folder = write(tmp_path / "model", "BertTokenizer", BERT) if name == "bert" else family(name)
    ours, source = our_text(folder, tmp_path / "ours"), "Жban den baЯn ban 晶酣 denЮ"
    lacking = ours.lacking(source, 99)
    outputs = [source] if name == "bert" else [source, "denЮ ban baЯn baЯn Жban", "denЮs 晶酣"]
    for output in outputs:  # WordPiece has one unknown token for a whole word, so only the order tells them apart
        ids = ours.encode(output, 99, target=True)[0]
        assert ours.decode(ids) != output
        assert ours.restored(ids, lacking)[0].replace("晶 酣", "晶酣") == output
        starts = [ours.settled(ids[:end], lacking) for end in range(len(ids))]
        assert all(map(ours.restored(ids, lacking)[0].startswith, starts))
    if name != "bert":
        ids = ours.encode("kinЮ Жmon", 99, target=True)[0]
        assert ours.restored(ids, lacking) == (ours.decode(ids), [])
