"""A model whose tokens are not text: its tokenizer, its sources, and the distance between its tokens."""

import numpy as np
import pytest

from seqdraft import Generator, InputError, OptionError, SeqdraftError, export_bundle, id_tokenizer
from tests import drafters, tiny
from tests.cli.running import FAST, run

SOURCES = np.random.default_rng(0).integers(4, tiny.VOCABULARY, (40, 6))


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbers")
    tiny.build("bart")[0].save_pretrained(folder)
    with pytest.raises(SeqdraftError, match="id_tokenizer"):
        export_bundle(folder, folder / "bundle")
    id_tokenizer(tiny.VOCABULARY).save_pretrained(folder)
    return folder


def spelt(rows):
    return [" ".join(map(str, row)) for row in rows]


def test_lines_of_ids_go_in_and_come_out(numbers):
    lines = spelt(SOURCES[:4])
    ran = run("generate", numbers, *FAST, "--max-new-tokens", 9, stdin="\n".join(lines).encode())
    assert ran.out.splitlines() == spelt(tiny.oracle(numbers, SOURCES[:4].tolist(), max_new_tokens=9))
    assert tiny.load(str(numbers))[1](lines).input_ids == SOURCES[:4].tolist()


@pytest.mark.parametrize("word", ["x", "-1", "1.5", "4,5", str(tiny.VOCABULARY)])
def test_a_word_that_is_not_an_id_is_refused(numbers, word):
    with Generator(numbers, "cpu", threads=1) as generator, pytest.raises(InputError, match=r"Input 1.*lacks"):
        generator.generate(["4 5", f"4 {word} 5"])


@pytest.mark.parametrize("size", [0, True, "256", 1 << 40])
def test_the_size_is_checked(size):
    with pytest.raises(OptionError, match="vocab_size"):
        id_tokenizer(size)


def test_ids_train_the_drafter_that_their_text_does(numbers, tmp_path):
    weights = []
    for name, sources in (("ids", SOURCES), ("text", spelt(SOURCES))):
        result = drafters.train(export_bundle(numbers, tmp_path / name), "blockwise", sources=sources, steps=3)
        weights.append((result.checkpoint / "model.safetensors").read_bytes())
    assert weights[0] == weights[1]
    for sources, message in (([[4], [tiny.VOCABULARY]], "Input 1.*ids run from"), (SOURCES[0], "list of token ids")):
        with pytest.raises(InputError, match=message):
            drafters.train(result.bundle, "blockwise", sources=sources)


def test_no_distance_lets_a_draft_end_the_output(generator):
    class Ending:
        def draft(self, rows, block_size):
            return [[1] for _ in rows]  # the end token

    texts, model = tiny.sentences(4, seed=1), generator("t5")
    greedy = tiny.ids(model.generate(texts, drafter="none"))
    assert max(map(len, greedy)) > 1
    assert tiny.ids(model.generate(texts, drafter=Ending(), accept_distance=tiny.VOCABULARY)) == greedy
