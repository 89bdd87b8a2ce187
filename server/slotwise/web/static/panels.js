// The two side panels. A wide screen remembers which are open, and a narrow one shows one view.

import { $ } from "./dom.js";
import { setSetting, settings } from "./settings.js";

const narrow = matchMedia("(max-width: 50rem)");
const wide = matchMedia("(min-width: 75rem)");
const PANELS = ["chats", "live"];

export function showPanel(id, isOpen) {
  if (isOpen && narrow.matches) showChat();
  $(`#${id}`).hidden = !isOpen;
  $(`[aria-controls=${id}]`).ariaExpanded = isOpen;
}

/** Closes the panels if they cover the chat. */
export function showChat() {
  if (narrow.matches) for (const id of PANELS) showPanel(id, false);
}

function arrange() {
  showPanel("chats", !narrow.matches && (settings().chats ?? true));
  showPanel("live", !narrow.matches && (settings().live ?? wide.matches));
}

for (const id of PANELS) {
  $(`[aria-controls=${id}]`).addEventListener("click", () => {
    const isOpen = $(`#${id}`).hidden;
    showPanel(id, isOpen);
    if (!narrow.matches) setSetting(id, isOpen);
  });
}
narrow.addEventListener("change", arrange);
wide.addEventListener("change", arrange);
arrange();
