import pytest


@pytest.mark.parametrize(
    ("source", "replies", "expected"),
    [
        ("Put `a` in `b`.", {"Put X1 in X2.": "In X2 kommt X1."}, "In `b` kommt `a`."),
        ("The X1 has `a`.", {"The X1 has Q1.": "Q1 hat der X1."}, "`a` hat der X1."),
        ("The {n}th *big* one", {"The X1 th X2 big X3 one": "Der X1 te X2 große X3"}, "Der {n}te *große*"),
        ("[`a`](b) is *it*.", {"X1 is X2 it X3.": "X1 ist X2es X3."}, "[`a`](b) ist *es*."),
        ("%s of %d", {"X1 of X2": "X2 von X1", "of": "von"}, "%s von %d"),  # these are filled in by position
        ("Use `a` now", {"Use X1 now": "X1 X1", "Use": "Nimm", "now": "jetzt"}, "Nimm `a` jetzt"),
        ("A *b* c", {"A X1 b X2 c": "Z X1 X2 y", "A": "Z", "b": "y", "c": "w"}, "Z *y* w"),
        ("May first", {"May first": "1. Mai | *x*\n\n<b>"}, r"1\. Mai \| \*x\* \<b>"),
        ("She have a very\nbig cat", {"She have a very big cat": "Now she has a very big cat"}, None),
        ("> a b\n> c d", {"a b c d": "www - xxx yyy"}, "> www -\n> xxx yyy"),
        ("a\nb", {"a b": "z"}, "z"),
        ("你好。我很好。", {"你好。": "Hello.", "我很好。": "I am well."}, "Hello. I am well."),
    ],
)
def test_the_models_words_go_back_among_the_markup(rewrite, source, replies, expected):
    assert rewrite(replies.get, source, "markdown") == (expected or "Now she has a very\nbig cat")


def test_sentences_are_split_as_a_reader_would(rewrite):
    quotation = '"' + "This sentence is inside a long quotation. " * 4 + 'Is it?" she said.'
    rewrite(str, f"Dr. Smith paid $3.50, e.g. for\ntea. **Bold.** Next one.\n\n{quotation}", "markdown")
    (sentences,) = rewrite.calls
    assert sentences[:3] == ["Dr. Smith paid $3.50, e.g. for tea.", "Bold.", "Next one."]
    assert (len(sentences), sentences[-1]) == (8, 'Is it?" she said.')


def test_short_lines_of_plain_text_are_not_joined(rewrite):
    rewrite(str, "Jane Doe\nHigh Street\nDear Sir,\nThis long line was wrapped just before the name\nJohn Smith.")
    assert rewrite.calls == [
        ["Jane Doe", "High Street", "Dear Sir,", "This long line was wrapped just before the name John Smith."]
    ]


def test_speakers_and_sounds_are_sentences_of_their_own(rewrite):
    rewrite(str, "0:01,0 --> 0:02,0\n[door closes]\nwho is\nthere\n- Me\nJOHN: And me", "srt")
    assert rewrite.calls == [["[door closes]", "who is there", "Me", "JOHN: And me"]]


def test_no_cue_is_left_empty_or_broken(rewrite):
    cues = "0:01.0 --> 0:02.0\n{}\n\n0:03.0 --> 0:04.0\n{}\n"
    replies = {"Good morning": "Morgen", "Good": "Gut", "morning": "a -->\n\n<b"}
    assert rewrite(replies.get, cues.format("Good", "morning"), "vtt") == cues.format("Gut", "a --&gt; &lt;b")
    assert rewrite(replies.get, cues.format("Good", "morning"), "srt") == cues.format("Gut", "a -> <b")


@pytest.mark.parametrize(
    ("source", "replies", "expected"),
    [
        ("门**很**旧。", {"门 X1 很 X2 旧。": "It is X1 very X2 old."}, "It is **very** old."),
        ("门**很**旧。", {"门 X1 很 X2 旧。": "扉は X1 とても X2 古い。"}, "扉は**とても**古い。"),
        ("门~~很~~旧", {"门 X1 很 X2 旧": "Old", "门": "It is", "很": "very", "旧": "old"}, "It is ~~very~~ old"),
        ("**好。**走吧。", {"好。": "Good.", "走吧。": "Go."}, "**Good.** Go."),
        ("看https://a.org和a.yaml吧", {"看 X1 和 X2 吧": "See X1 and X2."}, "See https://a.org and a.yaml."),
        ("`make`를 실행", {"X1 를 실행": "Run X1 now"}, "Run `make` now"),
    ],
)
def test_a_source_without_spaces_gets_those_that_its_translation_needs(rewrite, source, replies, expected):
    assert rewrite(replies.get, source, "markdown") == expected
