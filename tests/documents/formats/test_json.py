"""Locale files, and the placeholders and ICU arguments of their messages."""

import json

import pytest

from seqdraft import SeqdraftError
from tests.documents.models import careless, copy, plain, shout, shouted

LOCALE = r"""{
  // a "comment"
  "some key": {"list": ["«Say \"hello\"»\n\n«and see» https:\/\/example.org\/a", 1.50, null, true]},
  "settings": ["#ff00aa", "en-US", "YYYY-MM-dd", "rtl", ""],
  "@some key": {"description": "for translators"}, "@mention": "«A mention»",
  "vue": "«no apples» | «one apple» | {count} «apples,» @:some.key",
  "others": "«Hi» {{name}}«,» <0>«read»</0> $t(a.b) «or» :attribute «for» %(user)s«,» %1$s «and» $user$«: 50% done»",
  "brackets": "«Read» <«standard input»>«, not» <file>«,» <input disabled> «or» <Link external>«this»</Link> \ud83d",
  "icu": "«You have» {n, plural, offset:1 =0 {«none»} other {# «files of» {g, select, f {«hers»} other {«it''s»}}}}«.»",
}"""


def test_only_the_values_prose_changes(rewrite):
    assert rewrite(copy, plain(LOCALE), "json") == plain(LOCALE)
    assert rewrite(shout, plain(LOCALE), "json") == shouted(LOCALE)
    assert rewrite(careless, plain(LOCALE), "json") == shouted(LOCALE)


@pytest.mark.parametrize(
    ("message", "reply", "expected"),
    [
        ("Hi", 'a "b" \\ {c} <d> 5%', 'a "b" \\ {c} <d> 5%'),
        ("Hi %s", "5% X1", "5%% %s"),
        ("The {name}", "{a} l'X1", "(a) l’{name}"),
        ("<not set>", "a < b", "<a < b>"),
        ("<b>Hi</b>", "<i>", "<b>&lt;i></b>"),
        ("{n, plural, other {the {x}}}", "#{ l'X1", "{n, plural, other {'#{' l''{x}}}"),
    ],
)
def test_the_models_words_are_escaped_for_the_syntax_that_their_message_has(rewrite, message, reply, expected):
    assert json.loads(rewrite(lambda _: reply, json.dumps([message]), "json")) == [expected]


def test_a_file_that_escapes_its_letters_goes_on_doing_so(rewrite):
    assert rewrite(lambda _: "ü😀", r'["caf\u00e9"]', "json") == r'["\u00fc\ud83d\ude00"]'
    assert rewrite(lambda _: "ü", '["cafe"]', "json") == '["ü"]'


@pytest.mark.parametrize(
    ("format", "around"),
    [("text", "{}"), ("markdown", "- {}"), ("html", "<p>{}</p>"), ("srt", "0:01,0 --> 0:02,0\n{}")],
)
def test_every_format_rewrites_the_branches_of_an_icu_message(rewrite, format, around):
    sample = around.format("{n,plural,one{# «a»} other{<b>«b»</b>}}")
    assert rewrite(shout, plain(sample), format) == shouted(sample)


def test_a_malformed_icu_message_stays_with_a_warning(rewrite, caplog):
    assert rewrite(shout, "a {n, plural, one {b} other} c", "text") == "A {n, plural, one {b} other} C"
    assert "ICU message is malformed on line 1" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": "b" "c"}', "Line 2 of .*not valid JSON"),
        ('{"a": "b"}\n{"a": "c"}', "For JSON Lines.*field"),
        ("[" * 100_000, "nested 200 deep"),
        ('"' + "{a, select, other {" * 33 + "}}" * 33 + '"', "nested 32 deep"),
    ],
    ids=["syntax", "lines", "deep", "icu"],
)
def test_mistakes_are_named(rewrite, text, message):
    with pytest.raises(SeqdraftError, match=message):
        rewrite(copy, text, "json")
