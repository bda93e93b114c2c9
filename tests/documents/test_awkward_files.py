"""Files in which prose and structure are easily taken for each other."""

import pytest
from markdown_it import MarkdownIt

from tests.documents.models import copy, plain, shout, shouted

CUE = "00:01.000 --> 00:02.000\n"


@pytest.mark.parametrize(
    ("format", "sample"),
    [
        ("markdown", "---\n---\n«Hello.»\n\n---\n«Goodbye.»"),
        ("markdown", "---\n\ntitle: Keep me\n---\n«Hello.»"),
        ("markdown", "---\n\n«Only a rule.»\n\n---\n"),
        ("markdown", "<div>«Run this:»\n<pre>\nmake all\n\nmake test\n\n# done\n</pre>«And rest.»\n</div>\n\n«Bye.»"),
        ("markdown", "<div><!-- <pre> --><svg/>\n\n«Hello.»\n\n<pre>code</pre><svg></svg>"),
        ("markdown", "[TOC]\n\n«A term»\n: «and its meaning»"),
        ("text", "«Call» model.to() «or» os.path.join«, e.g. in the U.S.A. today.»"),
        ("text", "\x1b[32m«Coloured.»\x1b[0m"),
        ("vtt", f"WEBVTT\n \n{CUE}«Hello.»\n \na name\n{CUE} \n«Goodbye.»\n \nNOTE Keep this.\n"),
    ],
)
def test_only_the_prose_changes(rewrite, format, sample):
    assert rewrite(copy, plain(sample), format) == plain(sample)
    assert rewrite(shout, plain(sample), format) == shouted(sample)


def test_a_list_of_words_is_not_one_sentence(rewrite):
    rewrite(shout, "apples\nbananas\npears\n", "text")
    assert rewrite.calls == [["apples", "bananas", "pears"]]


@pytest.mark.parametrize("kept", [">", ">=", "*", "<!-- note -->", "<pre>x</pre>"])
def test_a_line_break_that_moves_starts_no_block(rewrite, kept):
    for padding in range(12):
        text = rewrite(lambda text, n=padding: text.upper() + " O" * n, f"one two three\nfour {kept} five", "markdown")
        assert [token.type for token in MarkdownIt().parse(text)] == ["paragraph_open", "inline", "paragraph_close"]


def test_a_hyphen_that_joins_a_stand_in_to_a_word_is_dropped(rewrite):
    assert (
        rewrite(lambda _: "Lies den X1-Leitfaden X2.", "Read the [guide](a).", "markdown") == "Lies den [Leitfaden](a)."
    )
    assert rewrite(shout, "Pass it **-v** now.", "markdown") == "PASS IT **-V** NOW."
