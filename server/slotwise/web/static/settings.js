// The reader's settings, which all tabs share, and their dialog. An empty one leaves the default.

import { $ } from "./dom.js";

const KEY = "slotwise.settings";
const form = $("#settings form");
const samplers = [...form.querySelectorAll("#sampling input")];
const controls = [...form.querySelectorAll("[name]"), $("#budget")];

export const settings = () => JSON.parse(localStorage.getItem(KEY)) ?? {};

export function setSetting(name, value) {
  localStorage.setItem(KEY, JSON.stringify({ ...settings(), [name]: value }));
}

/** The settings as fields of a chat request. */
export function requestFields() {
  const { budget, ...chosen } = settings();
  const set = samplers.filter(({ name }) => chosen[name]);
  return {
    ...Object.fromEntries(set.map(({ name }) => [name, Number(chosen[name])])),
    ...(budget && { reasoning_budget_tokens: Number(budget), enable_thinking: budget !== "0" }),
  };
}

/** `defaults` is a promise of the server's values, which empty fields then show. */
export async function openSettings(defaults) {
  $("#settings").showModal();
  const values = await defaults;
  for (const input of samplers) {
    const value = values[input.name] ?? "default";
    const isUnset = value === -1 || value === 2 ** 32 - 1;
    input.placeholder = isUnset ? input.dataset.unset : value;
  }
}

function show() {
  const chosen = settings();
  for (const control of controls) control.value = chosen[control.name] ?? "";
  showTheme();
}

function showTheme() {
  document.documentElement.style.colorScheme = settings().theme ?? "";
}

for (const control of controls) {
  control.addEventListener("input", () => {
    if (control.validity.valid) setSetting(control.name, control.value);
    showTheme();
  });
}

$("#reset").addEventListener("click", () => {
  for (const { name } of samplers) setSetting(name, "");
  show();
});
$("#settings").addEventListener("close", show);
addEventListener("storage", show);
show();
