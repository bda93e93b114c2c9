"""The cursor finds its place again after each kind of edit."""

from types import SimpleNamespace

import pytest

from seqdraft.generator import session_of
from seqdraft.runtime.drafters.input import Alignment, InputDrafter
from seqdraft.runtime.model.runner import ModelRunner
from seqdraft.runtime.row import RowState
from tests import tiny


def following(guide, output):
    """What would be drafted after `output`. A piece that starts with "-" continues a word."""
    guide, output = guide.split(), output.split()
    pieces = sorted({*guide, *output})
    alignment = Alignment(tuple(map(pieces.index, guide)), lambda token: not pieces[token].startswith("-"))
    return " ".join(guide[alignment.follow(tuple(map(pieces.index, output)))[0] :])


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


def test_edits_that_a_rejected_block_showed_are_in_the_next_draft(fresh):
    guide, changes, session = tuple(range(1, 16)), {2: 22, 7: 27, 12: 32}, session_of(fresh)
    row = RowState(guide, guide, (), True, SimpleNamespace(prefix=(), forced={}))
    drafter = InputDrafter(session.runner, SimpleNamespace(starts_word=bool))
    (first,) = drafter.draft([row], 20)
    row.output, row.rejected = (1, 22), (first.tokens[1:], [changes.get(token, token) for token in first.tokens[1:]])
    (second,) = drafter.draft([row], 20)
    assert row.output + second.tokens == tuple(changes.get(token, token) for token in guide)
    certainty = dict(zip(second.tokens, second.confidence, strict=True))
    assert certainty[6] > first.confidence[5] > certainty[27]
    assert drafter.draft([row], 5)[0].tokens == second.tokens[:5]


@pytest.mark.parametrize("lossy", [False, True])
def test_a_wholly_rejected_block_teaches_only_lossy_rows_whose_output_depends_on_it(lossy, fresh):
    guide = (1, 2, 3, 4)
    row = RowState(guide, guide, (), True, SimpleNamespace(prefix=(), forced={}), lossy=lossy)
    row.rejected = guide, [5, 6, 7, 8]
    (draft,) = InputDrafter(session_of(fresh).runner, SimpleNamespace(starts_word=bool)).draft([row], 3)
    assert draft.tokens == ((1, 2, 7) if lossy else (1, 2, 3))


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_the_first_draft_is_the_source_without_its_prefix(name, generator):
    text, prefix = " ".join(tiny.WORDS[:6]), f"{tiny.WORDS[20]} "
    forced = {"forced_bos_token_id": 0} if name == "bart" else {}
    first = generator(name).generate(text, prefix, "input", 16, trace=True, **forced).trace[0]
    assert first.accepted + first.rejected == tuple(generator(name).encode(text)[:-1])


def test_where_nodes_are_cheap_rival_matches_are_side_branches(fresh):
    guide, verifier = (4, 9, 5, 6, 9, 7, 8), session_of(fresh).runner
    drafter = InputDrafter(verifier, SimpleNamespace(starts_word=bool))
    row = RowState(guide, guide, (20, 9), False, SimpleNamespace(prefix=(), forced={}))
    assert drafter.draft([row], 16)[0].parents is None
    (draft,) = InputDrafter(ModelRunner(verifier.head, token_cost=0.005), drafter.text).draft([row], 16)
    assert {5, 7} <= {token for token, parent in zip(draft.tokens, draft.parents, strict=True) if parent == -1}
