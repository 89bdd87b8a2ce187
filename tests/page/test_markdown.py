"""What becomes of a model's text in a browser."""

import random
import re

import pytest

from tests.support.fuzzing import SCALE, SEED
from tests.support.server import Server

RENDER = """async (texts) => {
  const { markdownView } = await import("./static/markdown.js");
  const box = document.body.appendChild(document.createElement("div"));
  box.hidden = true;
  const show = markdownView(box);  // one view for all, as when a reply grows
  return texts.map((text) => {
    show(text);
    const all = [...box.querySelectorAll(":not(figcaption *)")];
    return {
      html: box.innerHTML,
      tags: all.filter((node) => node instanceof HTMLElement).map((node) => node.localName),
      attributes: all.flatMap((node) => node.getAttributeNames()),
      links: all.map((node) => node.getAttribute("href")).filter(Boolean),
    };
  });
}"""
NOISE = re.compile(
    r'(?<=>)\n(?=<)|(?<=<br>)\n| (target|rel)="\w+"|<figc.*?</figcaption>|</?figure>'
)
TAGS = """p br h1 h2 h3 h4 h5 h6 hr pre code span blockquote ul ol li em strong s a
    table thead tbody tr th td figure figcaption input"""
SITE = "https://a.test"  # never asked: the `visit` fixture would fail the test
CASES = {
    "a\nb\r\n\r\nc": "<p>a<br>b</p><p>c</p>",
    "A\n===\n## B": "<h1>A</h1><h2>B</h2>",
    "__a__ *b* ~~c~~ 2 * 3": "<p><strong>a</strong> <em>b</em> <s>c</s> 2 * 3</p>",
    "    a <b>": "<pre><code>a &lt;b&gt;\n</code></pre>",
    "```js\n1": '<pre><code class="language-js"><span class="hljs-number">1</span></code></pre>',
    "```none\n<b>\n```": '<pre><code class="language-none">&lt;b&gt;\n</code></pre>',
    "- [x] a\n- [ ] b": (
        '<ul><li class="task"><input type="checkbox" disabled="" checked="">a</li>'
        '<li class="task"><input type="checkbox" disabled="">b</li></ul>'
    ),
    "|a|\n|-:|\n|1\\|2|": (
        '<table><thead><tr><th style="text-align:right">a</th></tr></thead>'
        '<tbody><tr><td style="text-align:right">1|2</td></tr></tbody></table>'
    ),
    f"See {SITE}/b_(c).": f'<p>See <a href="{SITE}/b_(c)">{SITE}/b_(c)</a>.</p>',
    "[a][1]": "<p>[a][1]</p>",
    f"[a][1]\n\n[1]: {SITE}/": f'<p><a href="{SITE}/">a</a></p>',
    "setup.py costs $5 or $10": "<p>setup.py costs $5 or $10</p>",
    "$HOME/$USER": "<p>$HOME/$USER</p>",
    "$5 for `a=$b`": "<p>$5 for <code>a=$b</code></p>",
    "the $n$th": "<p>the <math><mi>n</mi></math>th</p>",
    r"$a$ \(b\)": "<p><math><mi>a</mi></math> <math><mi>b</mi></math></p>",
    "$$a$$ so\n\n*b*": "<p><math><mi>a</mi></math> so</p><p><em>b</em></p>",
    "$$\n\\frac{": "<code>\\frac{</code>",
    f"![a]({SITE}/b.png)": f'<p><a href="{SITE}/b.png">a</a></p>',
    "[a](javascript:b) [c](/slots)": "<p>[a](javascript:b) [c](/slots)</p>",
    "<img src=x onerror=a()>": "<p>&lt;img src=x onerror=a()&gt;</p>",
    r"$\ref{a}$": '<p><a class="tml-ref"></a></p>',
    rf"$\href{{{SITE}}}{{a}}$": rf"<p><code>\href{{{SITE}}}{{a}}</code></p>",
}
PIECES = (
    *("*", "**", "_", "`", "```", "~~", "\n", "\n\n", "\t", "  ", "> ", "- ", "1. ", "# ", "|"),
    *("-|", "[", "](", ")", "![", "\\", "a", SITE, "javascript:a", "<script>", '" onclick="'),
    *("\r", "\u2028", "\u00a0", "$", "$$", "\\(", "\\)", "{", "}", "[ ] ", "js\n"),
    *(r"$\label{message}a$", r"$\ref{a}$", r"$\includegraphics{a}$", r"$\color{red}a$"),
)


@pytest.fixture(scope="module")
def server(chromium, tmp_path_factory):
    with Server(None, "--models-dir", tmp_path_factory.mktemp("none")) as server:
        yield server


@pytest.fixture
def render(visit, server):
    page = visit(server).page
    return lambda texts: page.evaluate(RENDER, list(texts))


def test_each_construct(render):
    made = (NOISE.sub("", each["html"]) for each in render(CASES))
    assert dict(zip(CASES, made, strict=True)) == CASES


def test_any_text_makes_only_harmless_elements(render):
    rng = random.Random(SEED)
    soups = ("".join(rng.choices(PIECES, k=rng.randint(1, 40))) for _ in range(200 * SCALE))
    streamed = (text[:end] for text in CASES for end in range(len(text)))
    runs = (piece * 100 * SCALE for piece in PIECES)  # a model caught in a loop
    for made in render([*soups, *streamed, *runs]):
        assert set(made["tags"]) <= set(TAGS.split())
        assert not [name for name in made["attributes"] if re.match("on|src|id$|name$", name)]
        assert all(re.match("https?://|mailto:", link) for link in made["links"]), made["html"]


def test_the_hosts_of_links_are_not_looked_up_ahead(visit, server):
    assert visit(server).page.reload().headers["x-dns-prefetch-control"] == "off"
