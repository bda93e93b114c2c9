"""Dictionaries and BPE codes."""

import json
import random
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from seqdraft.errors import SeqdraftError
from seqdraft.export.readers.fairseq.tokenizer import make_tokenizer
from seqdraft.export.readers.fairseq.vocabulary import SPECIALS, read_codes, read_dictionary
from seqdraft.runtime.text.unknown_letters import UnknownTokens
from tests.export.readers.test_pickled import mutate

RNG = random.Random(0)
CORPUS = ["".join(RNG.choices("aaabbcdé.@", k=RNG.randint(1, 7))).replace("@@", "@") for _ in range(300)]


def start(word, form):
    return [*word, "</w>"] if form == "0.1" else [*word[:-1], word[-1] + "</w>"]


def merge(symbols, pair):
    return (
        "".join(f"[{s}]" for s in symbols).replace("[{}][{}]".format(*pair), "[{}{}]".format(*pair))[1:-1].split("][")
    )


def learn(form):
    words, merges = [start(word, form) for word in CORPUS], []
    for _ in range(70):
        merges.append(Counter(pair for word in words for pair in pairwise(word)).most_common(1)[0][0])
        words = [merge(word, merges[-1]) for word in words]
    return merges


def segment(text, merges, form):
    """BPE as Sennrich et al. (2016) define it, with `@@` joiners."""
    pieces = []
    for word in text.split():
        symbols = start(word, form)
        for pair in merges:
            symbols = merge(symbols, pair)
        *inner, last = filter(None, (symbol.removesuffix("</w>") for symbol in symbols))
        pieces += [f"{symbol}@@" for symbol in inner] + [last]
    return pieces


def load(symbols, codes):
    """As the runtime has it: from its file, and with ids past the dictionary read as <unk>."""
    tokenizer = Tokenizer.from_str(make_tokenizer(symbols, codes, check=True).to_str())
    return tokenizer, lambda text: [i if i < len(symbols) else 3 for i in tokenizer.encode(text).ids]


@pytest.mark.parametrize("form", ["0.1", "0.2", "fastBPE"])
def test_text_is_split_as_bpe_defines(tmp_path, form):
    merges = learn(form)
    lines = [" ".join(pair) + " 9" * (form == "fastBPE") for pair in merges + merges[:5]]  # a repeat is ignored
    (tmp_path / "codes").write_text("#version: 0.2\n" * (form == "0.2") + "\n".join(lines), "utf-8")
    counts = Counter(segment(" ".join(CORPUS), merges, form))
    symbols = [*SPECIALS, *(piece for piece, count in counts.items() if count > 3)]
    assert len(symbols) - 4 < len(counts)
    tokenizer, encode = load(symbols, tmp_path / "codes")

    @given(st.lists(st.sampled_from([*CORPUS[:40], *"abcé.☃", " ", " ", "  ", "\t", "\xa0"])).map("".join))
    def check(text):
        if "@@" not in text:
            ids = [symbols.index(piece) if piece in symbols else 3 for piece in segment(text, merges, form)]
            assert encode(text) == ids
            assert tokenizer.decode([0, *ids, 2]) == "".join(f"{symbols[i]} " for i in ids).replace("@@ ", "").rstrip()

    check()


def test_text_that_is_already_split():
    tokenizer, encode = load([*SPECIALS, "Gut@@", "ach", ":"], None)
    assert encode(" Gut@@ ach  Gutach :") == [4, 5, 3, 6]
    assert tokenizer.decode([4, 5, 3, 6, 4, 2]) == "Gutach <unk> : Gut"
    assert UnknownTokens(tokenizer, tokenizer.model.unk_token).lacking("Zoë", encode, 9) == []  # it stays <unk>


def test_gpt2_pieces_take_the_dictionarys_ids(tmp_path):
    gpt2, text = ByteLevelBPETokenizer(), " ".join(CORPUS[:30]) + "  it's ☃\n"
    gpt2.train_from_iterator([" ".join(CORPUS)], vocab_size=330, show_progress=False)
    gpt2.save_model(str(tmp_path))
    (tmp_path / "merges.txt").rename(tmp_path / "vocab.bpe")
    symbols = [*SPECIALS, *map(str, random.Random(0).sample(range(330), 330)), "madeupword0000"]
    with pytest.raises(SeqdraftError, match=r"no encoder\.json"):
        load(symbols, tmp_path / "vocab.bpe")
    (tmp_path / "encoder.json").write_text(json.dumps(["a"]))
    with pytest.raises(SeqdraftError, match="does not map pieces to ids"):
        load(symbols, tmp_path / "vocab.bpe")
    (tmp_path / "vocab.json").replace(tmp_path / "encoder.json")
    tokenizer, encode = load(symbols, tmp_path / "vocab.bpe")
    assert encode(text) == [symbols.index(str(number)) for number in gpt2.encode(text).ids]
    assert tokenizer.decode([0, *encode(text), 2]) == text


def test_odd_symbols_keep_their_ids(tmp_path):
    lines = ["a 5", "\u2028 4", "\xa0 3", "1 2 3", "a 1 #fairseq:overwrite", "<s> 1 #fairseq:overwrite"]
    (tmp_path / "dict.txt").write_bytes(("\ufeff" + "\r\n".join(lines) + " \r\n\r\n").encode())
    symbols = read_dictionary(tmp_path / "dict.txt")
    assert symbols[4:] == ["a", "\u2028", "\xa0", "1 2", "a", "<s>"]
    tokenizer, encode = load(symbols, None)
    assert (encode("a"), tokenizer.decode([4, 8, 7])) == ([8], "a a 1 2")


@pytest.mark.parametrize(
    ("read", "data", "message"),
    [
        (read_dictionary, b"a 1\nb\n", "Line 2 .* a count"),
        (read_dictionary, b"a 1\n\nb 1\n", "Line 2 .* a count"),
        (read_dictionary, b"a 1\na 2\n", "Line 2 .* repeats"),
        (read_dictionary, "a 1\n".encode("utf-16"), "not UTF-8"),
        (read_codes, b"#version: 0.2\na b\nab\n", "Line 3 .* two symbols"),
        (read_codes, b"#version: 0.3\na b\n", "version 0.1 or 0.2"),
        (read_codes, b"", "no merges"),
    ],
)
def test_a_bad_line_is_named(tmp_path, read, data, message):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(SeqdraftError, match=message):
        read(tmp_path / "file")


def test_damage_gives_a_clear_error(tmp_path):
    files = {"dict.txt": b"ab@@ 3\nabc 2\nc 2\nb@@ 1\n", "codes": b"#version: 0.2\na b\nab c</w>\nb b\n"}
    rng, refused = random.Random(0), 0
    for _ in range(300):
        damaged = rng.choice(list(files))
        for name, data in files.items():
            (tmp_path / name).write_bytes(mutate(data, rng) if name == damaged else data)
        try:
            tokenizer, encode = load(read_dictionary(tmp_path / "dict.txt"), tmp_path / "codes")
            assert tokenizer.decode(encode("abc abbc"))
        except SeqdraftError:
            refused += 1
    assert 100 < refused < 300
