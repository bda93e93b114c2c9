"""«Prose» is marked, and all else must come back as it was."""

import pytest

from seqdraft import SeqdraftError
from tests.documents.models import careless, copy, plain, shout, shouted

PAGE = """\
<!DOCTYPE html>
<html lang="en">
<head>
  <meta charset="utf-8"><meta name="viewport" content="some width"><META NAME=Description content="«About us»">
  <title>«Fish» &amp; «chips»</title>
  <style>p { color: dark red }</style>
  <script>if (a<b) write("<p>some words</p>")</script>
</head>
<body>
<nav aria-label='«Main menu»'><a href=/>«Home»</a> | <a href="a b" title="«A tip»">«Our shop»</a></nav>
<h1>«A title»<a class="headerlink" href="#a">¶</a></h1>
<p>«It is» <b><i>«very»</i></b> «old,»
   «so run» <code>make <span>all</span> now</code> «or press» <img src=a.png alt="«the key»">&nbsp;«twice.» &copy 2020
<p translate=no title="no tip">kept <b translate="yes">«but not this»</b> and kept
<p>«See» <span class="a notranslate">the <span>red</span> door</span> «and» <svg><text>an icon</text></svg> «here.»<br>
«Next line»<!-- a comment -->
<ul><li translate="no">first item<li>«second item»</ul>
<textarea placeholder="«Type here»">some text</textarea><input value="a value">
<pre>some
code</pre><noscript><p>«No script»</p></noscript>
{% if a < b %}«Hello» {{ user|default:"some one" }}{% else %}«Goodbye»{% endif %} <?php echo "<p>some words"; ?>
</body></html>
<a href="cut off"""
XHTML = '<?xml version="1.0"?><html><script src="a"/><p>«Hello»<a id="x"/> <![CDATA[a > b c]]></p></html>'


@pytest.mark.parametrize("sample", [PAGE, XHTML], ids=["html", "xhtml"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_only_the_prose_changes(rewrite, sample, end):
    sample = sample.replace("\n", end)
    assert rewrite(copy, plain(sample), "html") == plain(sample)
    assert rewrite(shout, plain(sample), "html") == shouted(sample)
    assert rewrite(careless, plain(sample), "html") == shouted(sample)


def test_inline_tags_stay_inside_their_sentence_and_links_side_by_side_are_apart(rewrite):
    rewrite(copy, "<p>It&rsquo;s <a><b>very</b></a>\nold. Go.</p><a>Home</a> <a>Shop</a>", "html")
    assert rewrite.calls == [["It’s X1 very X2 old.", "Go.", "Home", "Shop"]]


def test_the_models_words_are_escaped_for_their_place(rewrite):
    page = rewrite(lambda _: "<b> & \"a'", "<p title=Tip>Text</p>", "html")
    assert page == '<p title="&lt;b&gt; &amp; &quot;a&#39;">&lt;b&gt; &amp; "a\'</p>'


@pytest.mark.parametrize(
    ("page", "options", "expected"),
    [
        (
            "<html lang=en xml:lang='en'><i lang=fr>",
            {"tgt_lang": "pt_BR"},
            "<html lang=pt-BR xml:lang='pt-BR'><i lang=fr>",
        ),
        ("<HTML>", {"prefix": "translate English to German: "}, '<HTML lang="de">'),
        ('<html lang="en">', {"prefix": "Correct this: "}, '<html lang="en">'),
    ],
)
def test_a_known_target_becomes_the_pages_language(rewrite, page, options, expected):
    assert rewrite(copy, page, "html", **options) == expected


def test_a_page_is_read_and_written_in_the_encoding_that_it_states(rewrite):
    head = b'<meta http-equiv="Content-Type" content="text/html; charset=ISO-8859-1">'
    assert rewrite({"café": "Łódź"}.get, head + b"caf\xe9", "html") == head + b"&#321;\xf3d&#378;"
    assert rewrite(lambda _: "schön", b"<html>nice", "html") == b"<html>sch&#246;n"
    assert rewrite(lambda _: "schön", b"<p>nice", "html") == "<p>schön".encode()


def test_the_depth_has_a_limit_which_omitted_end_tags_do_not_count_towards(rewrite):
    assert rewrite(shout, "<p>a<li><a>b<td>" * 600, "html") == "<p>A<li><a>B<td>" * 600
    with pytest.raises(SeqdraftError, match=r"Line 513 of .* nested 512 deep"):
        rewrite(copy, "<div>\n" * 100_000, "html")


def test_a_button_stays_in_its_sentence_and_buttons_side_by_side_are_read_apart(rewrite):
    rewrite(shout, "<p>Press <button>Save</button> to go on<p>Sure? <button>Yes</button> <button>No</button>", "html")
    assert rewrite.calls == [["Press X1 Save X2 to go on", "Sure?", "Yes", "No"]]
