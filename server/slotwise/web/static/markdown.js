// The Markdown that chat models write, as DOM nodes. Every prefix of a text is valid input.
// HTML stays text, and an image becomes a link: a model must not make the browser fetch anything.

import { element } from "./dom.js";

const DEEPEST = 12; // of quotes and lists; anything deeper stays text

const FENCE = /^(\s*)(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)]) +/;
const UNDERLINE = /^(?=.*\|)(?=.*-)[ |:-]+$/; // a table's second line

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

// Each reader takes the lines of its block off the front of `lines`.
const BLOCKS = [
  [(lines) => FENCE.test(lines[0]), code],
  [(lines) => HEADING.test(lines[0]), heading],
  [(lines) => RULE.test(lines[0]), (lines) => lines.shift() && element("hr")],
  [(lines) => QUOTE.test(lines[0]), quote],
  [(lines) => ITEM.test(lines[0]), list],
  [(lines) => lines[0].includes("|") && UNDERLINE.test(lines[1] ?? ""), table],
];

const readerOf = (lines) => BLOCKS.find(([starts]) => starts(lines))?.[1];
const indentOf = (line) => line.search(/\S|$/);
const dedent = (line, width) => line.slice(Math.min(indentOf(line), width));

function take(lines, wanted) {
  const taken = [];
  while (lines.length && wanted(lines[0])) taken.push(lines.shift());
  return taken;
}

function blocks(lines, depth) {
  if (depth > DEEPEST) return [element("p", {}, [lines.join("\n")])];
  const made = [];
  while (lines.length) {
    if (lines[0].trim()) made.push((readerOf(lines) ?? paragraph)(lines, depth));
    else lines.shift();
  }
  return made;
}

function paragraph(lines) {
  const text = take(lines, (line) => line.trim() && !readerOf(lines));
  return element("p", {}, inline(text.join("\n").trim()));
}

function heading(lines) {
  const [, marks, text] = HEADING.exec(lines.shift());
  return element(`h${Math.min(marks.length + 2, 6)}`, {}, inline(text)); // the page has h1 and h2
}

function code(lines) {
  const [, indent, fence] = FENCE.exec(lines.shift());
  const closing = new RegExp(`^\\s*${fence}+\\s*$`);
  const body = take(lines, (line) => !closing.test(line));
  lines.shift();
  const text = body.map((line) => dedent(line, indent.length)).join("\n");
  return element("pre", {}, [element("code", {}, [text])]);
}

function quote(lines, depth) {
  const body = take(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, blocks(body, depth + 1));
}

function list(lines, depth) {
  const start = ITEM.exec(lines[0])[2];
  const items = [];
  while (lines.length && readerOf(lines) === list) {
    const [marker, indent, number] = ITEM.exec(lines[0]);
    if (!number !== !start) break;
    const first = lines.shift().slice(marker.length);
    // Models indent by a tab or by two to four spaces, whatever the marker's width.
    const inside = (line) => indentOf(line) > indent.length + 1 || line[indent.length] === "\t";
    const rest = take(lines, (line) => !line.trim() || inside(line));
    const body = [first, ...rest.map((line) => dedent(line, marker.length))];
    items.push(element("li", {}, blocks(body, depth + 1)));
  }
  return start ? element("ol", { start }, items) : element("ul", {}, items);
}

function table(lines) {
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  const [head, underline] = lines.splice(0, 2).map(cells);
  const sides = underline.map((cell) => (/:-+:/.test(cell) ? "center" : /-:/.test(cell) && "right"));
  const row = (tag, texts) => {
    const cell = (text, at) => element(tag, { className: sides[at] || "" }, inline(text.trim()));
    return element("tr", {}, texts.map(cell));
  };
  const body = take(lines, (line) => line.includes("|")).map((line) => row("td", cells(line)));
  return element("table", {}, [row("th", head), ...body]);
}

// The earliest match wins, and of those the first listed. A span's length is bounded, so that
// marks which never close cost linear time. Only http and https make links.
const SPANS = [
  /\\(?<escaped>[*_`~|#>])/,
  /(?<!`)(?<ticks>`+)(?<code>[^`].{0,999}?)(?<!`)\k<ticks>(?!`)/,
  /\*\*\*(?<both>[^\s*][^*]{0,999})\*\*\*/,
  /\*\*(?<strong>[^\s*].{0,999}?)(?<!\s)\*\*(?!\*)/,
  /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,999}?)(?<![\s*_])\k<mark>(?![\w*])/,
  /~~(?<struck>[^\s~][^~]{0,999})~~/,
  /!?\[(?<label>[^[\]]{0,999})\]\((?<href>https?:\/\/(?:[^\s()]|\([^\s()]*\)){1,999})\)/,
  /\b(?<url>https?:\/\/[^\s<>()]{0,999}[\w/])/,
];
const SPAN = new RegExp(SPANS.map((pattern) => pattern.source).join("|"), "gs");

function inline(text) {
  const made = [];
  let at = 0;
  for (const match of text.matchAll(SPAN)) {
    made.push(text.slice(at, match.index), span(match.groups));
    at = match.index + match[0].length;
  }
  return [...made, text.slice(at)];
}

function span({ escaped, code, both, strong, em, struck, label, href, url }) {
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  if (both) return element("em", {}, [element("strong", {}, inline(both))]);
  if (strong) return element("strong", {}, inline(strong));
  if (em) return element("em", {}, inline(em));
  if (struck) return element("del", {}, inline(struck));
  const link = { href: href ?? url, target: "_blank", rel: "noreferrer" };
  return element("a", link, label ? inline(label) : [link.href]);
}
