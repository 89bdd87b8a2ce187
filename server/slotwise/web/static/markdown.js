// A model's Markdown as DOM nodes, with code highlighted and TeX as MathML.
//
// Three guards keep it harmless: markdown-it leaves HTML as text and images as links, DOMPurify
// keeps only what is listed here, and the page's content security policy stands behind both.

import { element, iconButton, place } from "./dom.js";
import { math } from "./math.js";
import hljs from "./vendor/cdn-assets/highlight.min.js";
import DOMPurify from "./vendor/dompurify/purify.es.mjs";
import MarkdownIt from "./vendor/markdown-it/markdown-it.esm.min.mjs";

const LONGEST = 30_000; // characters that are highlighted, anew for each chunk
const PROSE = "p br h1 h2 h3 h4 h5 h6 hr pre code span blockquote ul ol li em strong s a";
const TABLES = "table thead tbody tr th td";
const MATH = `math menclose merror mfrac mi mmultiscripts mn mo mover mpadded mphantom mprescripts
  mroot mrow ms mspace msqrt mstyle msub msubsup msup mtable mtd mtext mtr munder munderover`;
const MATH_ATTRIBUTES = `accent accentunder columnalign depth display displaystyle fence form height
  largeop linethickness lspace mathbackground mathcolor mathsize mathvariant maxsize minsize
  movablelimits notation rspace scriptlevel separator stretchy symmetric voffset width`;
const ALLOWED = {
  ALLOWED_TAGS: `${PROSE} ${TABLES} ${MATH}`.split(/\s+/),
  ALLOWED_ATTR: `href title start class style ${MATH_ATTRIBUTES}`.split(/\s+/),
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true, highlight });
const { escapeHtml } = parser.utils;
parser.use(math);
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
parser.linkify.set({ fuzzyLink: false }); // or setup.py and README.md would be links
parser.renderer.rules.image = (tokens, at) => {
  const url = tokens[at].attrGet("src");
  return `<a href="${escapeHtml(url)}">${escapeHtml(tokens[at].content || url)}</a>`;
};

function highlight(code, language) {
  if (code.length > LONGEST || !hljs.getLanguage(language)) return "";
  return hljs.highlight(code, { language, ignoreIllegals: true }).value;
}

/** Returns a function that shows a text in `container`. Only blocks that changed are made anew. */
export function markdownView(container) {
  let [shown, blocks] = ["", []];
  return (text) => {
    if (text === shown) return;
    shown = text;
    const [env, lines] = [{}, text.split(/\r\n?|\n/)];
    blocks = topLevel(parser.parse(text, env)).map((tokens, at) => {
      // A link's definition may come after its use.
      const key = JSON.stringify([lines.slice(...(tokens[0].map ?? [])), env.references]);
      return blocks[at]?.key === key ? blocks[at] : { key, nodes: render(tokens, env) };
    });
    place(container, blocks.flatMap((block) => block.nodes));
  };
}

function topLevel(tokens) {
  const blocks = [];
  for (const token of tokens) {
    if (token.level === 0 && token.nesting >= 0) blocks.push([]);
    blocks.at(-1).push(token);
  }
  return blocks;
}

function render(tokens, env) {
  const fragment = DOMPurify.sanitize(parser.renderer.render(tokens, parser.options, env), ALLOWED);
  const each = (selector, change) => fragment.querySelectorAll(selector).forEach(change);
  each("[href]", confineLink);
  each("pre", frameCode);
  each("li", markTask);
  return [...fragment.children];
}

/** A link leads to another site, in a new tab. TeX's \ref would lead into this page. */
function confineLink(link) {
  if (!parser.validateLink(link.getAttribute("href"))) link.removeAttribute("href");
  else Object.assign(link, { target: "_blank", rel: "noreferrer" });
}

function frameCode(pre) {
  const language = pre.firstChild.className.replace("language-", "");
  const caption = [element("span", {}, [language]), iconButton("copy", "Copy code")];
  const figure = element("figure", {}, [element("figcaption", {}, caption)]);
  pre.replaceWith(figure);
  figure.append(pre);
}

function markTask(item) {
  const text = (item.querySelector(":scope > p:first-child") ?? item).firstChild;
  const mark = text?.nodeValue?.match(/^\[([ xX])\] /);
  if (!mark) return;
  text.deleteData(0, mark[0].length);
  const checked = mark[1] !== " ";
  text.before(element("input", { type: "checkbox", disabled: true, defaultChecked: checked }));
  item.className = "task";
}
