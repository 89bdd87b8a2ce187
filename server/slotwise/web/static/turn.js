// How one message looks. Each view is a node, and a `draw` that brings it up to date.

import { attachmentView } from "./attachments.js";
import { count, element, iconButton, patch, plural, rate } from "./dom.js";
import { markdownView } from "./markdown.js";

const ENDS = { length: "cut off at the token limit", stopped: "stopped", failed: "incomplete" };

export const turnView = (message) => (message.role === "user" ? question : answer)(message);

function article({ id, role, attachments = [] }, children) {
  const files = attachments.length && element("div", { className: "attachments" }, attachments.map(attachmentView));
  const node = element("article", { className: role }, [files, ...children]);
  node.dataset.id = id;
  return node;
}

function question(message) {
  const { content } = message;
  const actions = actionsView();
  const node = article(message, [
    content && element("div", { className: "said", dir: "auto" }, [content]),
    element("footer", {}, [actions.node]),
  ]);
  return { node, draw: (_, { versions }) => actions.draw(message, versions) };
}

function answer(message) {
  const summary = element("summary");
  const thought = element("div", { className: "prose" });
  const thinking = element("details", {}, [summary, thought]);
  const text = element("div", { className: "prose", dir: "auto" });
  const trouble = element("div", { className: "trouble" });
  const facts = element("p", { className: "facts" });
  const actions = actionsView();
  const footer = element("footer", {}, [actions.node, facts]);
  const node = article(message, [thinking, text, trouble, footer]);
  const [showThought, showText] = [thought, text].map(markdownView);
  let wasThinking = false;

  function draw(reply, { versions, isRunning, isLast, canShorten }) {
    const isThinking = isRunning && !reply.content;
    // Only a change folds it, so a reader's own choice holds.
    if (isThinking !== wasThinking) thinking.open = wasThinking = isThinking;
    thinking.hidden = !reply.reasoning.trim();
    const length = reply.thoughtTokens ? ` for ${plural(reply.thoughtTokens, "token")}` : "";
    summary.textContent = isThinking ? "Thinking…" : `Thought${length}`;
    showThought(reply.reasoning);
    showText(reply.content);
    patch(trouble, isLast && !isRunning ? waysOn(reply, canShorten) : []);
    patch(facts, factsOf(reply, isRunning).map((fact) => element("span", {}, [fact])));
    actions.draw(reply, versions);
    node.ariaBusy = isRunning;
  }

  return { node, draw };
}

function actionsView() {
  const position = element("span");
  const switcher = element("span", { className: "versions" }, [
    iconButton("previous", "Previous version"),
    position,
    iconButton("next", "Next version"),
  ]);
  const node = element("div", { className: "actions" }, [
    switcher,
    iconButton("copy", "Copy"),
    iconButton("edit", "Edit"),
    iconButton("retry", "Retry"),
    iconButton("delete", "Delete from here"),
  ]);

  function draw({ id }, versions) {
    switcher.hidden = versions.length < 2;
    position.textContent = `${versions.findIndex((each) => each.id === id) + 1}/${versions.length}`;
  }

  return { node, draw };
}

const contextUse = ({ prompt_n, cache_n, predicted_n }) => prompt_n + cache_n + predicted_n;

/** What went wrong with a reply, and buttons for what can be done about it. */
function waysOn({ end, error, content, timings, context }, canShorten) {
  if (end && !ENDS[end]) return [];
  const isFull = error?.fitting || (end === "length" && contextUse(timings) >= context);
  const button = (name, label) => element("button", { type: "button", name }, [label]);
  const advice = isFull && !canShorten ? " Shorten the message, or give the server a larger -c." : "";
  const message = error?.message ?? (isFull && "The context is full.");
  return [
    message && element("p", { role: "alert" }, [message + advice]),
    isFull && canShorten && button("shorten", "Leave out earlier messages"),
    !isFull && content && button("resume", "Continue"),
    !content && button("retry", "Try again"),
  ].filter(Boolean);
}

function factsOf({ timings, progress, context, model, end }, isRunning) {
  const ending = !isRunning && (end ? ENDS[end] : "interrupted");
  if (!timings?.predicted_n) {
    if (!isRunning) return [end === "edited" ? end : ending].filter(Boolean);
    if (!progress) return ["waiting for the model"];
    return [`reading the prompt: ${count(progress.processed)} of ${count(progress.total)} tokens`];
  }
  const { predicted_n, predicted_per_second, prompt_n, cache_n, draft_n } = timings;
  return [
    predicted_n > 1 && `${rate(predicted_per_second)} tokens/s`,
    plural(predicted_n, "token"),
    `prompt ${count(prompt_n + cache_n)}, ${count(cache_n)} cached`,
    context && `context ${count(contextUse(timings))} of ${count(context)}`,
    draft_n && `${count(timings.draft_n_accepted)} of ${count(draft_n)} drafts accepted`,
    model,
    ending,
  ].filter(Boolean);
}
