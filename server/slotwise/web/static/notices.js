// Short notices under the header: what went wrong, and what can be undone.

import { $, element, iconButton } from "./dom.js";

const LIFETIME = 15; // in seconds, while the reader is on the page

function show(className, children) {
  const close = iconButton("close", "Dismiss");
  const notice = element("div", { className }, [...children, close]);
  close.addEventListener("click", () => notice.remove());
  $("#notices").append(notice);
  let left = LIFETIME;
  const timer = setInterval(() => {
    if (!document.hasFocus() || notice.matches(":hover, :focus-within") || --left > 0) return;
    notice.remove();
    clearInterval(timer);
  }, 1000);
  return notice;
}

export const tell = (text) => show("", [element("span", {}, [text])]);

export function warn(text) {
  const isShown = [...$("#notices").children].some((notice) => notice.textContent === text);
  if (!isShown) show("error", [element("span", { role: "alert" }, [text])]);
}

export function offerUndo(text, undo) {
  const button = element("button", {}, ["Undo"]);
  const notice = show("", [element("span", {}, [text]), button]);
  button.addEventListener("click", async () => {
    await undo();
    notice.remove();
    $("#message").focus();
  });
  // A button that had the focus is gone.
  if (document.activeElement !== $("#message")) button.focus();
}

/** Any failure that nothing else has handled. */
export function report(error) {
  const full = "The browser's storage is full. Export or delete some conversations.";
  warn(error.name === "QuotaExceededError" ? full : error.message);
}

addEventListener("unhandledrejection", ({ reason }) => report(reason));
