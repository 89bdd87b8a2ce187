// Short notices under the header: what went wrong, and what can be undone.

import { $, element, iconButton } from "./dom.js";

const LIFETIME = 15_000;

function show(className, children) {
  const close = iconButton("close", "Dismiss");
  const notice = element("div", { className }, [...children, close]);
  close.addEventListener("click", () => notice.remove());
  $("#notices").append(notice);
  const timer = setInterval(() => {
    if (notice.matches(":hover, :focus-within")) return;
    notice.remove();
    clearInterval(timer);
  }, LIFETIME);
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
  button.focus(); // the button that had the focus is gone
}

/** Any failure that nothing else has handled. */
export function report(error) {
  const full = "The browser's storage is full. Export or delete some conversations.";
  warn(error.name === "QuotaExceededError" ? full : error.message);
}

addEventListener("unhandledrejection", ({ reason }) => report(reason));
