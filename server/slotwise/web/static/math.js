// A plugin for markdown-it that turns TeX into MathML, between dollars or brackets.

import { tex } from "./vendor/plugin-tex/index.js";
import temml from "./vendor/temml/temml.mjs";

const LONGEST = 10_000; // a growing formula is typeset anew for each chunk
const DOUBLED = /\$\$([^$]+)\$\$/y;
// A formula ends neither within a code span nor where a variable starts, as in $HOME/$USER.
const SINGLE = /\$(?:[^$`\\]|\\.)*\$(?![A-Z_{])/sy;

export function math(parser) {
  function render(source, displayMode) {
    try {
      const options = { displayMode, throwOnError: true, maxSize: [20, 200] };
      if (source.length <= LONGEST) return temml.renderToString(source, options);
    } catch {
      // Broken, or not yet whole.
    }
    return `<code>${parser.utils.escapeHtml(source)}</code>`;
  }

  parser.use(tex, { delimiters: "all", render });
  // The plugin knows $$ only on lines of its own. Models also write it within a sentence.
  parser.inline.ruler.before("math_inline_dollar", "doubled_dollars", doubledDollars);
  parser.inline.ruler.before("math_inline_dollar", "plain_dollar", plainDollar);
  parser.block.ruler.before("math_block_dollar", "formula_and_text", formulaAndText);
}

function doubledDollars(state, silent) {
  DOUBLED.lastIndex = state.pos;
  const match = DOUBLED.exec(state.src);
  if (!match || DOUBLED.lastIndex > state.posMax) return false;
  if (!silent) state.push("math_inline", "math", 0).content = match[1];
  state.pos = DOUBLED.lastIndex;
  return true;
}

function plainDollar(state, silent) {
  SINGLE.lastIndex = state.pos;
  if (state.src[state.pos] !== "$" || SINGLE.test(state.src)) return false;
  if (!silent) state.pending += "$";
  state.pos++;
  return true;
}

/** Otherwise such a line would open a formula that takes in the rest of the reply. */
function formulaAndText(state, line) {
  const content = state.getLines(line, line + 1, 0, false).trim();
  if (!/^\$\$[^$]+\$\$./.test(content)) return false;
  state.push("paragraph_open", "p", 1).map = [line, line + 1];
  Object.assign(state.push("inline", "", 0), { content, children: [] });
  state.push("paragraph_close", "p", -1);
  state.line = line + 1;
  return true;
}
