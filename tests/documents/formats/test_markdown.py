"""Pages as sites hold them. «Prose» is marked, and all else must come back as it was."""

import re

import pytest
from markdown_it import MarkdownIt

from tests.documents.models import careless, copy, plain, shout, shouted

MDX = """\
---
title: Start: {{ here }}
---

import Tabs from '@theme/Tabs';
import {
  One,

  Two,
} from './parts.js'
import './style.css'

export const Note = ({children}) => {
  const words = `one line

and another`;

  return <b onClick={() => alert("some words")}>{children}</b>;
};

«import duties are high.»

## «Install it» {#install}

{/* a comment

that goes on */}

<Tabs
  groupId="os"

  values={[
    {label: 'My system', value: a > b},
  ]}>
  <TabItem value="one" label="A label">
    «Run this»
    ```sh
make all

make test
    ```

    - «One item»
    - «Another» [«link»](a.md)
  </TabItem>
  <TabItem value="two">

        «Deeply indented.»

  </TabItem>
</Tabs>

<Tab value="a">«First text»</Tab>
<Tab value="b">«Second text»</Tab>

<div style={{color: 'dark red'}} className="row">

    «Not code.»

</div>

    real code

«See» <Chart data={rows.filter(row => row.n > 1)} title="a < b" /> «for» {props.name} «today.»

<CodeBlock language="js">
  let some = words;

  let more = words;
</CodeBlock>

{items.map(item => (

  <li key={item}>some words</li>
))}

<Image
  alt="«A cat»"
  src={cat}
/>

:::tip[«My title»]{.wide}
«Some advice.»
:::

::::warning «Take care»

:::note
«Nested.»
:::

::::
"""
MKDOCS = """\
!!! note inline end "«A title»"

    «The water is cold.»

        some code

    ??? tip
        «Nested text
        goes on.»

???+ example ""
    «Open.»

=== "«First tab»"

    ``` py
    print("some words")
    ```

===! "«Second tab»"
    1.  «An item»

        !!! warning

            «Deep.»

«Press» ++ctrl+alt+del++ «to» ==«mark»== «or» ^^«insert»^^ H~2~O «with» \\(a + b\\) «here.»
{ .annotate }

[«Sign up»](a.md){ .md-button } «and» :material-check:{ .lg title="yes" } «or» [«the class»][module.Class] «too.»

«A term»

:   «Its meaning.»

    «And more of it.»

--8<-- "docs/some words.md"

--8<--
first file
--8<--

::: library.module
  options:
    show source: true

/// details | «A summary»
    type: warning

«Inside.»
///

<div class="grid cards" markdown>
- «One card»
- «Two cards»
</div>

\\[
a + b

= c
\\]

\\begin{align}
x &= y \\\\
\\end{align}

*[HTML]: «A language»
"""
MYST = """\
(my-label)=
# «A title»

% a comment
% in two lines

````{admonition} «Read this»
:class: tip
:name: some name

«The body, with» {ref}`«a guide» <my-label>` «and» {py:func}`run it` «in it.»

```{code-block} python
:caption: kept
print("some words")
```
````

```{figure} images/some cat.png
:alt: «A cat»
:width: 200px

«The caption.»
```

```{note}
---
class: wide one
---
«A note.»
```

:::{math}
a plus b
:::

:::{my-box} an argument
«Prose.»
:::

```{toctree}
getting started
```

+++ {"some": "cell"}

:author: «The first field»
:date: «The second field»
"""
JEKYLL = """\
---
# only a comment
---
{% include figure.html
   caption="some words" %}

«Read» [«the post»]({% post_url 2020-01-01-name %}) «and» [«this page»]({{ site.baseurl }}/a b) «now.»
{: .lead title="some words" }

![«A dog»]({{ "/dog.png" | relative_url }})

> «A quotation.»
{: .note }

{% highlight ruby linenos %}
def some words

  puts more
end
{% endhighlight %}

{% comment %}
not shown
{% endcomment %}

{::comment}
nor this
{:/comment}

{% if user %}«Welcome back,» {{ user.name }}«.»{% endif %}

«Write» {% raw %}{{ some words }} here{% endraw %} «instead.»

{% for row in rows %}
| «First cell» | {{ row.name }} |
| «Second cell» | «Third cell» |
{% endfor %}

{{< highlight go >}}
some code
{{< /highlight >}}

[guide]: {{ site.url }}/guide
"""
HUGO = """\
{{< tabs name="a" >}}
{{< tab name="Linux" codelang="bash" >}}
mkdir backup

echo it is ready
{{< /tab >}}
{{< tab codelang="bash" include="a" />}}
{{% tab name="English" lang="en" %}}
«Some prose.»
{{% /tab %}}
{{< tab codelang=json >}}some words{{< /tab >}}{{< /tabs >}}

{{< tabpane >}}
{{< tab header="Code" >}}
make all
{{< /tab >}}
{{< tab header="Prose" text=true >}}
«More prose.»
{{< /tab >}}
{{< /tabpane >}}

«Run» {{< highlight go >}}some code{{< /highlight >}} «now.»
"""
NOT_TO_TRANSLATE = """\
«See» <span translate=no>a <span>b</span> c</span> «or» <img class="notranslate" alt="a cat"> `<i translate="no">`«.»

<div TRANSLATE='no'>

# A heading

<p translate="yes">«But this.»</p>

</div>

```
<div translate="no">
```

«One that is» <b translate="no">left open

<ul><li translate="no">first<li>«second»</ul>
"""
DEEP = "".join("  " * depth + "- «An item»\n" for depth in range(400)) + "\n«The end.»\n"


@pytest.mark.parametrize(
    "sample",
    [
        MDX,
        MKDOCS,
        MYST,
        JEKYLL,
        HUGO,
        NOT_TO_TRANSLATE,
        DEEP,
        "> " * 300 + "«Quoted.»\n\n«The end.»",
        "---\n«Only a rule.»\n\n---\n«More.»",
        "---\n# «A heading»\n\n«Note: this is prose.»\n\n«So is this.»\n\n---\n",
        "---\nlast modified: 'one\ntwo'\n---\n«Hello.»",
        '+++\n[extra]\ntitle = "Keep me"\n+++\n«Hello.»',
        '«See» ![«a *small*\ncat»](a.png) «and» <img src="a b" alt="«a dog»"> «but not» `![a bird](a.png)`«.»',
        "«The name» snake\\_case «stays.»",
        "<!-- a\n\nnote --> «Some words.»\n\n{.wide}\n«More.»\n\n<button>«Red»</button>\n<button>«Pink»</button>",
    ],
    ids=["mdx", "mkdocs", "myst", "jekyll", "hugo", "protected", *"abcdefghi"],
)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_only_the_prose_changes(rewrite, sample, end):
    sample = sample.replace("\n", end)
    assert rewrite(copy, plain(sample), "markdown") == plain(sample)
    assert rewrite(shout, plain(sample), "markdown") == shouted(sample)
    assert rewrite(careless, plain(sample), "markdown") == shouted(sample)


@pytest.mark.parametrize(
    "page",
    [
        "{}\n$$\na\n+ b\n=\nc\n$$ (label)\n{}",
        "> {}\n> $$\n> a b\n> $$\n> {}",
        "- {}\n  $$a b$$\n  {}",
        "{} $$\na b\n$$\n{}",
        "{}\n\\[\na b\n\\] {}",
    ],
)
def test_display_maths_keeps_its_lines(rewrite, page):
    replies = {"It is given by": "Es ist", "where it ends": "wo es dann am Ende auch aufhört"}
    assert rewrite(replies.get, page.format(*replies), "markdown") == page.format(*replies.values())


def test_an_alt_text_is_a_sentence_of_its_own(rewrite):
    replies = {"Click X1 now.": "Jetzt X1 klicken.", "the icon": 'das "Symbol" [a]'}
    assert rewrite(replies.get, "Click ![the icon](a) now.", "markdown") == r'Jetzt ![das "Symbol" \[a\]](a) klicken.'
    assert rewrite(replies.get, '<img alt="the icon">', "markdown") == '<img alt="das &quot;Symbol&quot; [a]">'


def test_an_entity_inside_a_word_is_read_as_its_letter(rewrite):
    replies = {"The café isn’t cooperating with AT&T.": "Das Café kooperiert nicht mit AT&T."}
    source = "The caf&eacute; isn&#8217;t co&shy;operating with AT&amp;T."
    assert rewrite(replies.get, source, "markdown") == "Das Caf&eacute; kooperiert nicht mit AT&amp;T."
    assert rewrite(copy, source, "markdown") == source


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        (
            "[a](#known-problems)\n# Known problems",
            '[new a](#known-problems)\n# <a id="known-problems"></a>new Known problems',
        ),
        ("# Use\n# Use\n# Other\n\n[1]: #use-1", '# new Use\n# <a id="use-1"></a>new Use\n# new Other\n\n[1]: #use-1'),
        (
            'Café `x`?\n---\n<a href="#caf%C3%A9-x">1</a>',
            '<a id="café-x"></a>new Café `x`?\n---\n<a href="#caf%C3%A9-x">1</a>',
        ),
        ("[1](#a)\n# A {#a}", "[1](#a)\n# new A {#a}"),
        ("[1](#10)\n# 10", "[1](#10)\n# 10"),
    ],
)
def test_a_link_to_a_heading_still_leads_there(rewrite, page, expected):
    assert rewrite(lambda text: f"new {text}", page, "markdown") == expected


@pytest.mark.parametrize("reply", ["100. Jahrestag", "123456789) x", "2024.", "!!! note", "::: x", "a {b} c"])
def test_the_models_words_stay_a_paragraph(rewrite, reply):
    page = rewrite(lambda _: reply, "Some words", "markdown")
    assert MarkdownIt().render(page) == f"<p>{reply}</p>\n"
    assert not re.search(r"\A(!!!|:::)|(?<!\\)\{", page)
