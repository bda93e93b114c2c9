"""The cursor finds its place again after each kind of edit."""

from types import SimpleNamespace

import pytest

from seqdraft.runtime.drafters.input import Alignment, InputDrafter
from seqdraft.runtime.model.decoder import Verdict
from seqdraft.runtime.row import Row
from seqdraft.runtime.search import acceptance as accept
from tests import tiny


def following(guide, output):
    """What would be drafted after `output`. A piece that starts with "-" continues a word."""
    guide, output = guide.split(), output.split()
    pieces = sorted({*guide, *output})
    alignment = Alignment(tuple(map(pieces.index, guide)), lambda token: not pieces[token].startswith("-"))
    return " ".join(guide[alignment.follow(tuple(map(pieces.index, output))).next :])


@pytest.mark.parametrize(
    ("guide", "output", "draft"),
    [
        ("a b c d", "", "a b c d"),
        ("a b c d", "a b", "c d"),
        ("a b c d", "a X", "c d"),
        ("a b -b -b c d", "a X", "c d"),
        ("a b c d", "a X -X", "c d"),
        ("a b c d e", "a c", "d e"),
        ("a b c d", "a X b", "c d"),
        ("the a b c X the d", "the a b c the", "d"),
        ("p q r s t u v w q x y", "p q r s t u X q", "x y"),
        ("a b c d e f g h c z", "a b c d e f g a b c", "d e f g h c z"),
    ],
    ids=["start", "copy", "substitute", "long-word", "long-substitute", "delete", "insert", "near", "ahead", "longest"],
)
def test_draft_after_an_edit(guide, output, draft):
    assert following(guide, output) == draft


def test_going_back_gives_what_starting_again_would():
    guide = (1, 2, 3, 4, 2, 5, 6)
    used, fresh = Alignment(guide, bool), Alignment(guide, bool)
    used.follow((1, 2, 3, 4, 2, 5))
    assert used.follow((1, 9, 3)) == fresh.follow((1, 9, 3))


def test_edits_that_a_rejected_block_showed_are_in_the_next_draft():
    guide, changes = tuple(range(1, 16)), {2: 22, 7: 27, 12: 32}
    row, drafter = Row(guide, guide, (), True, SimpleNamespace(prefix=(), forced={})), InputDrafter(bool)
    (first,) = drafter.draft([row], 20)
    verdict = Verdict([*(changes.get(token, token) for token in first.tokens), 0], 0, {}, None, 0)
    verdict.extend(row, first.tokens, accept.exact(row, first.tokens, verdict))
    assert row.output == (1, 22)
    (second,) = drafter.draft([row], 20)
    assert row.output + second.tokens == tuple(changes.get(token, token) for token in guide)
    sure = dict(zip(second.tokens, second.confidence, strict=True))
    assert sure[6] > first.confidence[5] > sure[27]
    assert drafter.draft([row], 5)[0].tokens == second.tokens[:5]


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_the_first_draft_is_the_source_without_its_prefix(name, generator):
    text, prefix = " ".join(tiny.WORDS[:6]), f"{tiny.WORDS[20]} "
    forced = {"forced_bos_token_id": 0} if name == "bart" else {}
    first = generator(name).generate(text, prefix, "input", 16, trace=True, **forced).trace[0]
    assert first.accepted + first.rejected == tuple(generator(name).encode(text)[:-1])
