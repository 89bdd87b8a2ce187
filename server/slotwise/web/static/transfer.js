// Conversations in and out: as JSON with every version, as Markdown, and from the earlier page.

import { go } from "./address.js";
import { decode, fullText } from "./attachments.js";
import { element } from "./dom.js";
import * as store from "./store.js";
import { pathOf, titleOf } from "./tree.js";

const FORMAT = "slotwise-conversations";

function download(name, type, parts) {
  const href = URL.createObjectURL(new Blob(parts, { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export async function exportAll() {
  const conversations = await Promise.all((await store.conversations()).map(({ id }) => store.read(id)));
  const text = JSON.stringify({ format: FORMAT, version: store.VERSION, conversations }, null, 1);
  download(`${FORMAT}-${new Date().toISOString().slice(0, 10)}.json`, "application/json", [text]);
}

/** The versions that are shown. */
export async function exportMarkdown(id) {
  const conversation = await store.read(id);
  const turns = pathOf(conversation).flatMap((message) => [
    `## ${message.role === "user" ? "User" : (message.model ?? "Assistant")}`,
    message.reasoning?.trim().replace(/^/gm, "> "),
    ...(message.attachments ?? []).map(({ url }) => url && `![](${url})`),
    fullText(message),
  ]);
  const text = [`# ${conversation.title}`, ...turns].filter(Boolean).join("\n\n");
  download(`${conversation.title}.md`, "text/markdown", [text, "\n"]);
}

/** Adds what the store lacks of an exported file, or nothing. Returns how many it has. */
export async function importFile(file) {
  const refuse = (why) => new Error(`${file.name} was not imported: ${why}.`);
  let data;
  try {
    data = JSON.parse(decode(new Uint8Array(await file.arrayBuffer())));
  } catch {
    throw refuse("it is not JSON");
  }
  if (data?.format !== FORMAT) throw refuse("it is not an export of slotwise's conversations");
  if (data.version !== store.VERSION) throw refuse(`this page reads version ${store.VERSION} only`);
  if (!Array.isArray(data.conversations)) throw refuse("it lists no conversations");
  const damaged = data.conversations.findIndex((conversation) => !isConversation(conversation));
  if (damaged >= 0) throw refuse(`conversation ${damaged + 1} is damaged`);
  await store.restore({
    conversations: data.conversations.map(({ messages, ...conversation }) => conversation),
    messages: data.conversations.flatMap(({ messages }) => messages),
  });
  return data.conversations.length;
}

const isText = (value) => typeof value === "string";
const isId = (value) => isText(value) && /^[\w-]+$/.test(value);
const isListOf = (list, isItem) => Array.isArray(list) && list.every((it) => it && isItem(it));

function isConversation(it) {
  const isOwn = (message) => message.conversation === it.id && isMessage(message);
  return isId(it?.id) && isText(it.title) && Number.isFinite(it.updated) && isListOf(it.messages, isOwn);
}

function isMessage({ id, parent, role, content, reasoning, attachments = [] }) {
  // Any other URL would have the server fetch it.
  const isAttachment = ({ name, url, text }) => isText(name) && (url ? /^data:image\//.test(url) : isText(text));
  const hasRole = role === "user" || (role === "assistant" && isId(parent) && isText(reasoning));
  return isId(id) && (parent === null || isId(parent)) && hasRole && isText(content) && isListOf(attachments, isAttachment);
}

/** The page used to keep one conversation in the tab's session storage, as a list of turns. */
export async function adoptSessionTurns() {
  const turns = JSON.parse(sessionStorage.getItem("turns"));
  if (turns?.length) {
    const [conversation, messages] = [store.newId(), []];
    for (const { progress, ...turn } of turns) {
      messages.push(store.newMessage(conversation, messages.at(-1)?.id ?? null, turn));
    }
    await store.append(messages, titleOf(messages[0]));
    go(conversation);
  }
  sessionStorage.removeItem("turns");
}
