"""Models whose output is known, and a document of each format with every kind of thing to keep."""

import re

from seqdraft import Generator, Result


class Scripted(Generator):
    """Answers with `script(text)`, and lists the texts of each call in `calls`."""

    def follow(self, script, calls=None):
        self.script, self.calls = script, [] if calls is None else calls
        return self

    def generate(self, texts, **options):
        self.calls.extend([texts] if texts else [])
        return [Result(text=self.script(text), token_ids=[1], steps=1, finish_reason="stop") for text in texts]


def copy(text):
    return text


def shout(text):
    return text.upper()


def careless(text):
    """Drops every stand-in."""
    return re.sub(r"X\d+", "", text).upper()


# «Prose» is marked, so that one sample gives both the input and what a model that shouts must make of it.
SAMPLES = {
    "text": """\
«A title»
=======

«This is a paragraph that was wrapped by an editor, and Dr. Jones wrote
it. See» https://example.org/a_(b)«, or write to» me@example.org« today.»

  - «Hello» {name}«, you have» %d «new messages» 🎉
  2. «Open» ~/notes/todo.txt «with» --dry-run «or» max_length«.»

> «A quoted mail that goes»
> «on for two lines.»
""",
    "markdown": """\
---
title: Keep me
---

# «The title» #

[![«a badge»](b.svg)](https://example.org) [named] ![«a picture»](p.png "its title")

«Run» `pip install
x` «and read the» [«short guide»](docs/guide.md "Guide")«, the» [«other one»][named] «or» <https://example.org/x>«.»
«It is» **«very»** «fast,» _«really»_«, and» ~~«slow»~~ «at» $x^2 + y$ «with» <kbd>Ctrl</kbd> &amp; «a note»[^1]«.»\\
«A star» \\* «stays.»

```python
print("Keep. Me.")
```

    indented code

> [!NOTE]
> «A quotation that is»
> «wrapped.»

1. «First item»
   «goes on.»
   - [x] «Nested» {{ value }} «item»
\t- «Tabbed»

«Setext heading»
---

| «Name» | «Name» |
|:--|--:|
| `a \\| b` | «One. Two.» |
| 1 |

<details><summary>«More words»</summary>
<pre>raw text</pre>
</details>

<!-- a comment -->

$$
e = mc^2
$$

[named]: https://example.org/ref "A title"
[^1]: «The note itself.»
""",
    "srt": """\
1
00:00:01,000 --> 00:00:02,500 X1:10 X2:20
<i>«Hello there.»</i>

2
00:00:03,000 --> 00:00:04,000
{\\an8}- «Who is» <font color="#ff0000">«that»</font>«?»
- «A friend.»

3
00:00:05,000 --> 00:00:06,000

4
00:00:07,000 --> 00:00:08,000
«This sentence is on two
lines, and it runs»


5
00:00:09,000 --> 00:00:10,000
«into the next cue.»
6
00:00:11,000 --> 00:00:12,000
♪ «A song» ♪
1984
""",
    "vtt": """\
WEBVTT - a title
Language: en

STYLE
::cue { color: red }

NOTE Keep this.

intro
00:01.000 --> 00:02.000 align:start
<v Roger Moore>«Fish» &amp; «chips,» <00:01.500><c.loud>«please»</c>«.»

NOTE
And this.

2
00:03.000 --> 00:04.000
«The end.»
""",
}


def plain(sample):
    return re.sub("[«»]", "", sample)


def shouted(sample):
    return re.sub("«(.*?)»", lambda prose: prose[1].upper(), sample, flags=re.DOTALL)
