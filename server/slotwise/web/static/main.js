// Starts the page. Each part wires itself up; this ties together the few that span them.

import { go } from "./address.js";
import "./chat.js";
import { $ } from "./dom.js";
import { icon } from "./icons.js";
import "./list.js";
import * as models from "./models.js";
import { showChat, showPanel } from "./panels.js";
import { openSettings } from "./settings.js";
import "./status.js";
import { adoptSessionTurns } from "./transfer.js";

function toChat() {
  showChat();
  // On a phone the keyboard would cover the conversation.
  if (matchMedia("(pointer: fine)").matches) $("#message").focus();
}

function newChat() {
  go();
  toChat();
}

for (const button of document.querySelectorAll("[data-icon]")) button.prepend(icon(button.dataset.icon));
$("#new").addEventListener("click", newChat);
$("#list").addEventListener("click", ({ target }) => target.closest("a") && setTimeout(toChat));
$("#open-settings").addEventListener("click", () => openSettings(models.defaults()));

addEventListener("keydown", (event) => {
  if (!(event.ctrlKey || event.metaKey)) return;
  const key = `${event.shiftKey ? "shift+" : ""}${event.key.toLowerCase()}`;
  if (key === "shift+o") {
    newChat();
  } else if (key === "k") {
    showPanel("chats", true);
    $("#search").select();
  } else {
    return;
  }
  event.preventDefault();
});

adoptSessionTurns();
