// How one message of the conversation looks.

import { count, element, patch, rate } from "./dom.js";
import { markdown } from "./markdown.js";

export const question = (turn) => element("article", { className: "user" }, [turn.content]);

/** A reply's node, and a function that brings it up to date with `turn`. */
export function answer(turn) {
  const summary = element("summary");
  const thought = element("div", { className: "prose" });
  const thinking = element("details", {}, [summary, thought]);
  const text = element("div", { className: "prose" });
  const footer = element("footer");
  const node = element("article", { className: "assistant" }, [thinking, text, footer]);
  let wasThinking = false;

  function draw() {
    const isThinking = !turn.content && !turn.end;
    // Only a change folds it, so a reader's own choice holds.
    if (isThinking !== wasThinking) thinking.open = wasThinking = isThinking;
    thinking.hidden = !turn.reasoning.trim();
    const length = turn.thoughtTokens ? ` for ${count(turn.thoughtTokens)} tokens` : "";
    summary.textContent = isThinking ? "Thinking…" : `Thought${length}`;
    patch(thought, markdown(turn.reasoning));
    patch(text, markdown(turn.content));
    patch(footer, facts(turn).map((fact) => element("span", {}, [fact])));
    node.ariaBusy = !turn.end;
  }

  draw();
  return { node, draw };
}

const ENDS = { length: "cut off at the token limit", stopped: "stopped", failed: "incomplete" };

function facts({ timings, progress, end }) {
  if (!timings?.predicted_n) {
    if (end) return [ENDS[end] ?? ""];
    if (!progress) return ["waiting for a slot"];
    return [`reading the prompt: ${count(progress.processed)} of ${count(progress.total)} tokens`];
  }
  const { predicted_n, predicted_per_second, prompt_n, cache_n, draft_n } = timings;
  return [
    predicted_n > 1 && `${rate(predicted_per_second)} tokens/s`,
    `${count(predicted_n)} tokens`,
    `prompt ${count(prompt_n + cache_n)}, ${count(cache_n)} cached`,
    draft_n && `${count(timings.draft_n_accepted)} of ${count(draft_n)} drafts accepted`,
    ENDS[end],
  ].filter(Boolean);
}
