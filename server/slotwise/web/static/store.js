// What lasts in the browser, in IndexedDB. Users keep their conversations here: a change to the
// records needs a new VERSION, an upgrade step, and one for files in transfer.js.
//
//   conversation  { id, title, updated, leaf, start }
//   message       { id, conversation, parent, created, role, content, attachments }
//     a reply has { reasoning, model, timings, thoughtTokens, context, end, error } too
//   attachment    { name, url } for an image, as a data URL, or { name, text }
//   draft         { id, conversation, value }
//
// Messages form a tree (tree.js), and only the tab that made one writes to it. An edit or a retry
// adds a sibling, and so does a second tab that answers the same message: nothing is overwritten.

import { openDB } from "./vendor/idb/index.js";

export const VERSION = 1;
const STORES = ["conversations", "messages", "drafts"];

const opened = openDB("slotwise", VERSION, {
  upgrade(db) {
    db.createObjectStore("conversations", { keyPath: "id" });
    for (const name of ["messages", "drafts"]) {
      db.createObjectStore(name, { keyPath: "id" }).createIndex("conversation", "conversation");
    }
  },
  blocking: () => location.reload(), // a newer page waits to upgrade the database
});

/** "change" follows a write in any tab, and "draft" a draft's in another tab. */
export const events = new EventTarget();
const tabs = new BroadcastChannel("slotwise-store");
tabs.onmessage = ({ data }) => events.dispatchEvent(new Event(data));

/** Not randomUUID, which plain HTTP lacks. */
export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(8));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function newMessage(conversation, parent, fields) {
  return { ...fields, id: newId(), conversation, parent, created: Date.now() };
}

/** Runs `work` on the stores, all or nothing. */
async function transact(work) {
  const transaction = (await opened).transaction(STORES, "readwrite");
  const stores = Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)]));
  const [result] = await Promise.all([work(stores), transaction.done]);
  return result;
}

async function change(work) {
  const result = await transact(work);
  tabs.postMessage("change");
  events.dispatchEvent(new Event("change"));
  return result;
}

/** The latest first. */
export async function conversations() {
  const all = await (await opened).getAll("conversations");
  return all.sort((a, b) => b.updated - a.updated);
}

/** A conversation with its `messages`. An unknown one is empty, and `append` creates it. */
export async function read(id) {
  const db = await opened;
  const [conversation, messages] = await Promise.all([
    db.get("conversations", id),
    db.getAllFromIndex("messages", "conversation", id),
  ]);
  return { id, ...conversation, messages };
}

/** The ids of the conversations that have a message for which `matches` holds. */
export async function search(matches) {
  const found = new Set();
  for await (const { value } of (await opened).transaction("messages").store) {
    if (matches(value)) found.add(value.conversation);
  }
  return found;
}

/** Adds messages to one conversation, which then shows the last. A new one gets `title`. */
export function append(added, title) {
  const { conversation: id, id: leaf, created: updated } = added.at(-1);
  return change(async ({ conversations, messages }) => {
    await conversations.put({ id, title, ...(await conversations.get(id)), leaf, updated });
    for (const message of added) await messages.add(message);
  });
}

export function amend(id, fields) {
  return change(async ({ conversations }) => {
    const conversation = await conversations.get(id);
    if (conversation) await conversations.put({ ...conversation, ...fields });
  });
}

/** Stores a reply as it grows. False if it has been deleted meanwhile. */
export function rewrite(reply) {
  return (reply.end ? change : transact)(async ({ messages }) => {
    return Boolean((await messages.getKey(reply.id)) && (await messages.put(reply)));
  });
}

/** Deletes a conversation. Returns its records, for `restore`. */
export function removeConversation(id) {
  return change(async (stores) => ({
    conversations: await take(stores.conversations, [id]),
    messages: await take(stores.messages, await keysIn(stores.messages, id)),
    drafts: await take(stores.drafts, await keysIn(stores.drafts, id)),
  }));
}

export function removeMessages(ids) {
  return change(async ({ messages }) => ({ messages: await take(messages, ids) }));
}

const keysIn = (store, conversation) => store.index("conversation").getAllKeys(conversation);

async function take(store, keys) {
  const records = await Promise.all(keys.map((key) => store.get(key)));
  await Promise.all(keys.map((key) => store.delete(key)));
  return records.filter(Boolean);
}

/** Adds the records that are missing, by the name of their store. */
export function restore(records) {
  return change(async (stores) => {
    for (const [name, list] of Object.entries(records)) {
      for (const record of list) {
        if (!(await stores[name].getKey(record.id))) await stores[name].add(record);
      }
    }
  });
}

export const draft = async (id) => (await (await opened).get("drafts", id))?.value;

/** Without a value, the draft is removed. */
export async function saveDraft(id, conversation, value) {
  const transaction = (await opened).transaction("drafts", "readwrite");
  const { store } = transaction;
  const written = value === undefined ? store.delete(id) : store.put({ id, conversation, value });
  transaction.commit(); // at once, because the page may be gone before the request's answer
  await Promise.all([written, transaction.done]);
  tabs.postMessage("draft");
}
