// The message box. Its text and attachments are a draft, stored at each change, for each address.

import { go, here } from "./address.js";
import { attachmentView, readAttachment } from "./attachments.js";
import { $, element, iconButton, onActions } from "./dom.js";
import * as models from "./models.js";
import { offerUndo, report } from "./notices.js";
import * as store from "./store.js";

const box = $("#message");
let attachments = [];
let isSending = false;
let isTyped = false; // in this tab, since the draft was opened or sent
let changes = 0; // a draft that was read before the latest change is stale

const draftId = ({ conversation, editing = "" }, part) => `${conversation}/${editing}/${part}`;

function saveDraft(part, value, address = here()) {
  changes++;
  // An edit keeps an empty draft, which differs from none.
  const kept = value?.length || address.editing ? value : undefined;
  return store.saveDraft(draftId(address, part), address.conversation, kept);
}

const dropDraft = (address) => Promise.all(["text", "files"].map((it) => saveDraft(it, undefined, address)));

async function showDraft() {
  const [address, change] = [here(), ++changes];
  const { messages } = address.editing ? await store.read(address.conversation) : { messages: [] };
  const original = messages.find(({ id }) => id === address.editing);
  const [text, files] = await Promise.all(["text", "files"].map((it) => store.draft(draftId(address, it))));
  if (change !== changes) return;
  box.value = text ?? original?.content ?? "";
  attachments = files ?? original?.attachments ?? [];
  showAttachments();
}

function showAttachments() {
  const items = attachments.map((attachment, at) => {
    const remove = iconButton("close", `Remove ${attachment.name}`);
    const item = element("li", {}, [attachmentView(attachment), remove]);
    item.dataset.id = at;
    return item;
  });
  $("#attached").replaceChildren(...items);
  showSight();
}

function showSight() {
  const isBlind = models.selected()?.architecture.input_modalities.includes("image") === false;
  $("#blind").hidden = !(isBlind && attachments.some(({ url }) => url));
}

function setAttachments(list) {
  attachments = list;
  showAttachments();
  return saveDraft("files", list);
}

async function attach(files) {
  for (const file of [...files]) {
    await readAttachment(file).then((read) => setAttachments([...attachments, read])).catch(report);
  }
  box.focus();
}

/** Returns a function that brings the draft back as it is now. */
function remember() {
  const [address, text, files] = [here(), box.value, attachments];
  return async () => {
    await Promise.all([saveDraft("text", text, address), saveDraft("files", files, address)]);
    isTyped = true;
    go(address.conversation, address.editing);
    await showDraft();
  };
}

async function cancelEdit() {
  const address = here();
  if ((await store.draft(draftId(address, "text"))) !== undefined) offerUndo("Discarded the edit.", remember());
  await dropDraft(address);
  go(address.conversation);
}

/** Tabs at one address share its draft. */
async function followOtherTab() {
  const [text, undo] = [box.value, remember()];
  await showDraft();
  if (!isTyped || box.value.includes(text)) return;
  isTyped = false;
  offerUndo("Another tab changed or sent this draft.", undo);
}

/** `send` stores the message, and returns its conversation. Until then the draft stays. */
export function onSend(send) {
  $("#composer").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (isSending || $("#send").disabled || !(box.value.trim() || attachments.length)) return;
    const [address, content] = [here(), box.value];
    isSending = true;
    try {
      const conversation = await send({ content, attachments });
      const typedSince = box.value.startsWith(content) ? box.value.slice(content.length) : "";
      box.value = typedSince;
      isTyped = Boolean(typedSince);
      const saved = [setAttachments([]), dropDraft(address)];
      if (!address.editing) saved.push(saveDraft("text", typedSince, { conversation }));
      go(conversation);
      await Promise.all(saved);
    } finally {
      isSending = false;
    }
  });
}

box.addEventListener("input", () => {
  isTyped = true;
  saveDraft("text", box.value);
});
box.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape" && here().editing) cancelEdit();
  if (event.key !== "Enter" || event.shiftKey) return;
  if (matchMedia("(pointer: coarse)").matches) return; // a phone has no other way to break a line
  event.preventDefault();
  $("#composer").requestSubmit();
});

onActions($("#composer"), {
  attach: () => $("#files").click(),
  close: (at) => setAttachments(attachments.toSpliced(at, 1)),
  cancel: cancelEdit,
});
$("#files").addEventListener("change", ({ target }) => {
  attach(target.files);
  target.value = "";
});
box.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs copy text along with a picture of it.
  if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
  event.preventDefault();
  attach(files);
});
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser would leave the page to show the file
    $("#composer").classList.toggle("dropping", type === "dragover");
    if (type === "drop") attach(event.dataTransfer.files);
  });
}

function open() {
  isTyped = false;
  $("#editing").hidden = !here().editing;
  return showDraft();
}

addEventListener("hashchange", open);
store.events.addEventListener("draft", followOtherTab);
models.events.addEventListener("change", showSight);
open().then(() => {
  box.disabled = false; // only now, so that the draft replaces nothing that was typed
  box.focus();
});
