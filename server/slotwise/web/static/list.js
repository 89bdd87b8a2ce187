// The list of conversations: search, rename, delete, export and import.

import { go, here } from "./address.js";
import { fullText } from "./attachments.js";
import { $, element, iconButton, onActions, patch, plural } from "./dom.js";
import { offerUndo, report, tell } from "./notices.js";
import * as store from "./store.js";
import { exportAll, exportMarkdown, importFile } from "./transfer.js";

const DAY = 86_400_000;
const AGES = { Today: 0, Yesterday: 1, "Last 7 days": 6, "Last 30 days": 29, Older: Infinity };
let reads = 0;

/** Case and accents do not count in a search. */
const fold = (text) => text.normalize("NFKD").replace(/\p{Diacritic}/gu, "").toLowerCase();

async function matching(query) {
  const all = await store.conversations();
  if (!query) return all;
  const found = await store.search((message) => fold(fullText(message)).includes(query));
  return all.filter(({ id, title }) => found.has(id) || fold(title).includes(query));
}

function ageOf({ updated }) {
  const days = (new Date().setHours(0, 0, 0, 0) - updated) / DAY;
  return Object.keys(AGES).find((name) => days <= AGES[name]);
}

function row({ id, title }) {
  const ariaCurrent = id === here().conversation ? "page" : null;
  const node = element("div", { className: "row" }, [
    element("a", { href: `#${id}`, title, ariaCurrent }, [title]),
    iconButton("edit", "Rename"),
    iconButton("export", "Export as Markdown"),
    iconButton("delete", "Delete conversation"),
  ]);
  node.dataset.id = id;
  return node;
}

async function show() {
  const [read, query] = [++reads, fold($("#search").value.trim())];
  const groups = Map.groupBy(await matching(query), ageOf);
  if (read !== reads) return;
  const rows = [...groups].flatMap(([age, group]) => [element("h2", {}, [age]), ...group.map(row)]);
  const none = query ? "Nothing matches." : "Conversations stay in this browser.";
  patch($("#list"), rows.length ? rows : [element("p", {}, [none])]);
}

async function rename(id) {
  const input = $("#rename input");
  input.value = (await store.read(id)).title;
  $("#rename form").onsubmit = () => void store.amend(id, { title: input.value.trim() });
  $("#rename").showModal();
  input.select();
}

async function remove(id) {
  const wasOpen = id === here().conversation;
  const removed = await store.removeConversation(id);
  if (!removed.conversations.length) return;
  if (wasOpen) go();
  offerUndo(`Deleted “${removed.conversations[0].title}”.`, async () => {
    await store.restore(removed);
    if (wasOpen) go(id);
  });
}

onActions($("#chats"), {
  edit: rename,
  export: exportMarkdown,
  delete: remove,
  "export-all": exportAll,
  import: () => $("#imported").click(),
});
$("#imported").addEventListener("change", ({ target }) => {
  const [file] = target.files;
  target.value = "";
  importFile(file).then((added) => tell(`Imported ${plural(added, "conversation")}.`), report);
});
$("#rename [type=button]").addEventListener("click", () => $("#rename").close());
$("#search").addEventListener("input", show);
store.events.addEventListener("change", show);
addEventListener("hashchange", show);
show();
