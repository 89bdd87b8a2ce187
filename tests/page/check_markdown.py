import random

import pytest

from tests.support.server import Server

RENDER = """async (texts) => {
  const { markdown } = await import("./static/markdown.js");
  return texts.map((text) => {
    const box = document.createElement("div");
    for (const block of markdown(text)) box.append(block);
    const all = [...box.querySelectorAll("*")];
    return {
      html: box.innerHTML.replaceAll(/ (target|rel)="\\w+"| class=""/g, ""),
      tags: all.map((node) => node.localName),
      attributes: all.flatMap((node) => node.getAttributeNames()),
      schemes: all.filter((node) => node.href).map((node) => node.href.split(":")[0]),
    };
  });
}"""
TAGS = "p h3 h4 h5 h6 hr pre code blockquote ul ol li table tr th td em strong del a"
CASES = {
    "a\nb\n\nc": "<p>a\nb</p><p>c</p>",
    "# A\r\ntext": "<h3>A</h3><p>text</p>",
    "#hashtag": "<p>#hashtag</p>",
    "**a *b* c** ~~d~~ _e_": "<p><strong>a <em>b</em> c</strong> <del>d</del> <em>e</em></p>",
    "***a***": "<p><em><strong>a</strong></em></p>",
    "*a **b** c*": "<p><em>a <strong>b</strong> c</em></p>",
    "2 * 3 * 4, a*b*c": "<p>2 * 3 * 4, a*b*c</p>",
    "snake_case_name, __init__": "<p>snake_case_name, __init__</p>",
    r"\*a\* \(x\)": r"<p>*a* \(x\)</p>",
    "`**a**` and ``b`c``": "<p><code>**a**</code> and <code>b`c</code></p>",
    "**not closed yet": "<p>**not closed yet</p>",
    "```py\n# a\n\n  <b>": "<pre><code># a\n\n  &lt;b&gt;</code></pre>",
    "```make\nall:\n\tcc\n```": "<pre><code>all:\n\tcc</code></pre>",
    "````\n```\n````\nafter": "<pre><code>```</code></pre><p>after</p>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "a\n* * *": "<p>a</p><hr>",
    "3. a\n  - b\n\n4. c": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>'
    ),
    "- a\n\t- b": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li></ul>",
    "- a\n  ```\n  b\n   c\n  ```": "<ul><li><p>a</p><pre><code>b\n c</code></pre></li></ul>",
    "|a|b|\n|-|-:|\n|1\\||2|": (
        '<table><tr><th>a</th><th class="right">b</th></tr>'
        '<tr><td>1|</td><td class="right">2</td></tr></table>'
    ),
    "[a](https://a.test/b_(c))": '<p><a href="https://a.test/b_(c)">a</a></p>',
    "See https://a.test/b.": '<p>See <a href="https://a.test/b">https://a.test/b</a>.</p>',
    "![a](https://a.test/b.png)": '<p><a href="https://a.test/b.png">a</a></p>',
    "[a](javascript:alert(1))": "<p>[a](javascript:alert(1))</p>",
    "<img src=x onerror=alert(1)>": "<p>&lt;img src=x onerror=alert(1)&gt;</p>",
}
PIECES = (
    *(
        "*",
        "**",
        "_",
        "`",
        "```",
        "~~",
        "\n",
        "\n\n",
        "\t",
        "  ",
        "> ",
        "- ",
        "1. ",
        "# ",
        "|",
        "-|",
    ),
    *("[", "](", ")", "![", "\\", "a", "https://a.test", "javascript:a", "<script>", '" onclick="'),
    *("\r", "\u2028", "\u00a0"),
)


@pytest.fixture(scope="module")
def server(dense_model):
    with Server(dense_model) as server:
        yield server


@pytest.fixture
def render(visit, server):
    page = visit(server)
    return lambda texts: page.evaluate(RENDER, list(texts))


def test_each_construct(render):
    assert dict(zip(CASES, (each["html"] for each in render(CASES)), strict=True)) == CASES


def test_any_text_makes_only_harmless_elements(render):
    rng = random.Random(0)
    soups = ("".join(rng.choices(PIECES, k=rng.randint(1, 40))) for _ in range(3000))
    streamed = (text[:end] for text in CASES for end in range(len(text)))
    runs = (piece * 20_000 for piece in PIECES)  # a model caught in a loop
    for made in render([*soups, *streamed, *runs]):
        assert set(made["tags"]) <= set(TAGS.split())
        assert set(made["attributes"]) <= {"href", "target", "rel", "start", "class"}
        assert set(made["schemes"]) <= {"http", "https"}
