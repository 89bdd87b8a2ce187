// The API key, which stays in the tab's session storage, and the dialog that asks for it.

import { element } from "./dom.js";

const hint = element("p");
const input = element("input", {
  type: "password",
  ariaLabel: "API key",
  autocomplete: "off",
  required: true,
  pattern: String.raw`\s*[!-~]+\s*`,
  title: "One word of ASCII characters",
});
const form = element("form", { method: "dialog" }, [
  element("h2", {}, ["This server needs an API key"]),
  hint,
  input,
  element("button", { className: "primary" }, ["Connect"]),
]);
const dialog = element("dialog", { id: "lock", ariaLabel: "Sign in" }, [form]);
document.body.append(dialog);

form.addEventListener("submit", () => {
  sessionStorage.setItem("key", input.value.trim());
  input.value = "";
});

export const apiKey = () => sessionStorage.getItem("key");

export function askForKey() {
  hint.textContent = apiKey() ? "That key was refused." : "It stays in this tab until you close it.";
  if (!dialog.open) dialog.showModal();
  return new Promise((done) => dialog.addEventListener("close", done, { once: true }));
}
