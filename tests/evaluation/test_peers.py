"""A comparison is fair only if the peers do the same work: here, write the same tokens."""

import pytest

from seqdraft import Generator, export_bundle
from seqdraft.bundle.folder import Bundle
from seqdraft.evaluation.original import find_checkpoint
from seqdraft.evaluation.peer_ctranslate2 import CTranslate2, converted
from seqdraft.evaluation.peer_transformers import Transformers
from seqdraft.evaluation.systems import Machine
from seqdraft.evaluation.workload import Workload
from tests import tiny

TEXTS = tiny.sentences(7)
MACHINE = Machine("cpu", 1)


def peers(path, **options):
    workload = Workload(Bundle.open(path), TEXTS, {"batch_size": 3, **options})
    checkpoint = find_checkpoint(workload.bundle.manifest, None)
    return CTranslate2(workload, MACHINE, converted(workload, checkpoint)), Transformers(workload, MACHINE, checkpoint)


def assert_same(path, **options):
    with Generator(path, "cpu", threads=1) as generator:
        expected = generator.generate(TEXTS, drafter="none", **options)
    assert len({result.text for result in expected}) > 3
    for peer in peers(path, **options):
        outputs = peer.generate(TEXTS)
        assert tiny.ids(outputs) == tiny.ids(expected), type(peer)
        assert [output.text for output in outputs] == [result.text for result in expected]
        assert not peer.notes
        assert {len(output.token_ids) for output in peer.generate(TEXTS, max_new_tokens=1)} == {1}
    return tiny.ids(expected)


@pytest.mark.parametrize("name", tiny.MODELS)
def test_peers_write_our_output(name, bundle):
    assert_same(bundle(name), max_new_tokens=16, prefix="ban ", truncate=9)


def test_the_checkpoints_settings_reach_the_peers(tmp_path):
    settings = {"min_length": 9, "max_length": 14, "no_repeat_ngram_size": 2, "forced_bos_token_id": 0, "num_beams": 4}
    path = export_bundle(tiny.save(tmp_path / "checkpoint", "bart", generation=settings), tmp_path / "bundle")
    outputs = assert_same(path, num_beams=1)
    assert {ids[0] for ids in outputs} == {0}
    assert 9 <= min(map(len, outputs)) <= max(map(len, outputs)) == 13


def test_the_users_settings_reach_the_peers(bundle):
    plain = assert_same(bundle("t5"), max_new_tokens=12)
    words = {"suppress_tokens": plain[0][:1], "bad_words_ids": [plain[1][:2]], "eos_token_id": [1, plain[2][-2]]}
    for options in (words, {"min_new_tokens": 11}, {"num_beams": 3, "early_stopping": True}):
        assert assert_same(bundle("t5"), max_new_tokens=12, **options) != plain


def test_a_setting_that_a_peer_lacks_is_named(bundle):
    ctranslate2, transformers = peers(bundle("t5", "int8"), encoder_no_repeat_ngram_size=2)
    assert "encoder_no_repeat_ngram_size" in ctranslate2.notes[0]
    assert "fp32" in transformers.notes[0]
