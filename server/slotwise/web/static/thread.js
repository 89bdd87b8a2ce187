// The open conversation on the screen. It follows the address, the store and the replies under way.

import { here } from "./address.js";
import { $, element, place } from "./dom.js";
import * as models from "./models.js";
import * as replies from "./reply.js";
import * as store from "./store.js";
import { childrenOf, omitted, pathOf } from "./tree.js";
import { turnView } from "./turn.js";

const scroller = $("#scroller");
const divider = element("p", { className: "divider" }, [
  "The model is not sent the messages above. ",
  element("button", { type: "button", name: "lengthen" }, ["Send them again"]),
]);
let conversation = { messages: [] };
let views = new Map();
let reads = 0;

/** The conversation, with the `path` that is shown. */
export const shown = () => ({ ...conversation, path: pathOf(conversation) });
export const scrollToEnd = () => (scroller.scrollTop = scroller.scrollHeight);

export async function reload() {
  const read = ++reads;
  const fresh = await store.read(here().conversation);
  if (read !== reads) return;
  const isOther = fresh.id !== conversation.id;
  conversation = fresh;
  document.title = [fresh.title, "slotwise"].filter(Boolean).join(" · ");
  draw();
  if (!isOther) return;
  scrollToEnd();
  const model = shown().path.findLast((message) => message.model)?.model;
  if (model) models.select(model);
}

function draw() {
  const { path, messages, start } = shown();
  const [children, skipped] = [childrenOf(messages), omitted(path, start)];
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  views = new Map(path.map((message) => [message.id, views.get(message.id) ?? turnView(message)]));
  const nodes = path.map((message, at) => {
    const { node, draw } = views.get(message.id);
    draw(message, {
      versions: children.get(message.parent),
      isRunning: replies.isRunning(message),
      isLast: at === path.length - 1,
      canShorten: at - skipped > 1,
    });
    node.classList.toggle("omitted", at < skipped);
    node.classList.toggle("edited", message.id === here().editing);
    return node;
  });
  place($("#turns"), skipped ? nodes.toSpliced(skipped, 0, divider) : nodes);
  $("#welcome").hidden = path.length > 0;
  const isRunning = path.some(replies.isRunning);
  if (!isRunning && document.activeElement === $("#stop")) $("#message").focus();
  $("#stop").hidden = !isRunning;
  $("#send").disabled = isRunning && !here().editing;
  if (wasAtEnd) scrollToEnd();
}

replies.events.addEventListener("progress", ({ detail: reply }) => {
  const at = conversation.messages.findIndex(({ id }) => id === reply.id);
  if (at < 0) return;
  conversation.messages[at] = reply;
  draw();
});
store.events.addEventListener("change", reload);
addEventListener("hashchange", reload);
reload();
