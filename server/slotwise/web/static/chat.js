// What can be done in a conversation: send, stop, edit, retry, continue, copy and delete.

import { go, here } from "./address.js";
import { fullText } from "./attachments.js";
import { onSend } from "./composer.js";
import { $, copy, onActions, plural } from "./dom.js";
import { offerUndo } from "./notices.js";
import { generate, isRunning, newReply, stop } from "./reply.js";
import * as store from "./store.js";
import { reload, scrollToEnd, shown } from "./thread.js";
import { branchOf, childrenOf, omitted, pathOf, titleOf } from "./tree.js";

const IMAGE_WEIGHT = 2000; // in characters, for guessing what fits

/** The path up to a message, which is its last. */
function pathTo(id) {
  const { path } = shown();
  return path.slice(0, path.findIndex((message) => message.id === id) + 1);
}

/** Also before a new version hides them: out of sight, they would hold a slot to their end. */
function stopReplies() {
  for (const { id } of shown().path.filter(isRunning)) stop(id);
}

/** Stores a reply to the last message of `path`, after the `added` ones, and starts it. */
async function answer(path, { added = [], begun, start = shown().start } = {}) {
  stopReplies();
  const reply = newReply(path.at(-1), begun);
  const stored = store.append([...added, reply], titleOf(path[0]));
  generate(reply, path.slice(omitted(path, start)), stored);
  await stored;
  await reload();
  scrollToEnd();
}

onSend(async (fields) => {
  const { conversation: id, editing } = here();
  const stored = await store.read(id);
  const conversation = id || store.newId();
  // Another version may have been turned to since the edit began.
  const path = pathOf({ ...stored, leaf: editing ?? stored.leaf });
  const at = path.findIndex((message) => message.id === editing);
  const [before, original] = at < 0 ? [path] : [path.slice(0, at), path[at]];
  const add = (more) => store.newMessage(conversation, before.at(-1)?.id ?? null, { ...fields, ...more });
  if (original?.role === "assistant") {
    stopReplies();
    await store.append([add({ role: "assistant", reasoning: original.reasoning, end: "edited" })]);
  } else {
    const question = add({ role: "user" });
    const start = original && original.id === stored.start ? question.id : stored.start;
    await answer([...before, question], { added: [question], start });
    if (start === question.id) await store.amend(conversation, { start });
  }
  navigator.storage?.persist(); // asks the browser not to evict the conversations
  return conversation;
});

/** A new reply in place of this one, or after this question. An empty one is not kept. */
async function retry(id, options) {
  const path = pathTo(id);
  const old = path.at(-1).role === "assistant" && path.pop();
  const isEmpty = old && !old.content && !old.reasoning && shown().path.at(-1).id === id;
  await answer(path, options);
  if (isEmpty) await store.removeMessages([id]);
  $("#message").focus({ preventScroll: true });
}

/** Sends only the latest turns from now on: as many as fill about half of the context. */
async function shorten(id) {
  const path = pathTo(id);
  const reply = path.pop();
  const sent = path.slice(omitted(path, shown().start));
  const weight = (it) => fullText(it).length + IMAGE_WEIGHT * (it.attachments?.length ?? 0);
  const weightFrom = (at) => sent.slice(at).reduce((sum, message) => sum + weight(message), 0);
  const room = (weightFrom(0) * (reply.error?.fitting ?? 1)) / 2;
  const first = sent.find(({ role }, at) => role === "user" && weightFrom(at) <= room) ?? sent.at(-1);
  await store.amend(reply.conversation, { start: first.id });
  await retry(id, { start: first.id, begun: reply.content ? reply : undefined });
}

async function turnVersion(id, button, step) {
  const path = pathTo(id);
  const { parent, conversation } = path.at(-1);
  const versions = childrenOf(shown().messages).get(parent);
  const next = versions.at((versions.findIndex((it) => it.id === id) + step) % versions.length);
  await store.amend(conversation, { leaf: next.id });
  await reload();
  $(`[data-id="${next.id}"] [name=${button.name}]`)?.focus();
}

async function remove(id) {
  const { id: conversation, messages, path } = shown();
  const { parent } = pathTo(id).at(-1);
  const removed = await store.removeMessages(branchOf(messages, id));
  offerUndo(`Deleted ${plural(removed.messages.length, "message")}.`, async () => {
    await store.restore(removed);
    await store.amend(conversation, { leaf: path.at(-1).id });
  });
  await store.amend(conversation, { leaf: parent });
}

const actions = {
  copy(id, button) {
    const code = button.closest("figure")?.querySelector("pre").textContent.replace(/\n$/, "");
    copy(code ?? pathTo(id).at(-1).content, button);
  },
  edit(id) {
    go(shown().id, id);
    $("#message").focus();
  },
  retry: (id) => retry(id),
  resume: (id) => retry(id, { begun: pathTo(id).at(-1) }),
  shorten,
  lengthen: () => store.amend(shown().id, { start: null }),
  previous: (id, button) => turnVersion(id, button, -1),
  next: (id, button) => turnVersion(id, button, 1),
  delete: remove,
};
onActions($("#turns"), actions, ["previous", "next"]);

$("#stop").addEventListener("click", stopReplies);
