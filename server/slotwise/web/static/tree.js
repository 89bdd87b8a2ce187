// A conversation's messages are a tree. Siblings are versions of one turn, and one path is shown.

/** Each message's versions, oldest first, by the id of their parent. The roots' is null. */
export function childrenOf(messages) {
  const oldestFirst = messages.toSorted((a, b) => a.created - b.created);
  return Map.groupBy(oldestFirst, (message) => message.parent);
}

/** From a root through `leaf`, and on through the newest version of each later turn. */
export function pathOf({ messages, leaf }) {
  const parents = new Map(messages.map((message) => [message.id, message.parent]));
  const chosen = new Set();
  for (let id = leaf; id && !chosen.has(id); id = parents.get(id)) chosen.add(id);

  const children = childrenOf(messages);
  const path = [];
  for (let versions = children.get(null); versions; versions = children.get(path.at(-1).id)) {
    path.push(versions.find((message) => chosen.has(message.id)) ?? versions.at(-1));
  }
  return path;
}

/** The ids of a message and of all that follows it. */
export function branchOf(messages, id) {
  const children = childrenOf(messages);
  const ids = [id];
  for (const parent of ids) ids.push(...(children.get(parent) ?? []).map((child) => child.id));
  return ids;
}

/** How many messages at the front of a path are not sent to the model. */
export const omitted = (path, start) => Math.max(path.findIndex(({ id }) => id === start), 0);

/** A conversation's name, from its first message. */
export function titleOf({ content, attachments }) {
  const text = content.trim().replace(/\s+/g, " ") || attachments?.[0]?.name || "Untitled";
  return [...text.slice(0, 200)].slice(0, 80).join("");
}
