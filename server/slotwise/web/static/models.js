// The model picker. A router lists many models, with a status each; any other server lists one.

import { getJson, post } from "./api.js";
import { $, element, patch } from "./dom.js";
import { setSetting, settings } from "./settings.js";

const picker = $("#model");
let models = [];
let wanted = settings().model;

/** "change" follows each change to the selected model or to what is known of it. */
export const events = new EventTarget();

export const statusOf = ({ status }) => (status?.failed ? "failed" : (status?.value ?? "loaded"));
const isLoaded = (model) => statusOf(model) === "loaded";

export function selected() {
  return models.find(({ id }) => id === wanted) ?? models.find(isLoaded) ?? models[0];
}

export function select(name) {
  wanted = name;
  show();
}

/** Reads the list again. That loads no model. */
export async function refresh() {
  const { data, models: brief } = await getJson("v1/models");
  const chatting = data.filter((_, at) => brief[at].capabilities.includes("completion"));
  models = chatting.length ? chatting : data;
  wanted = selected()?.id; // so that it stays selected when another is loaded
  show();
}

export async function contextSize(name) {
  await refresh();
  return models.find(({ id }) => id === name)?.meta?.n_ctx;
}

/** The selected model's sampling settings, unless it would have to be loaded to tell them. */
export async function defaults() {
  const model = selected();
  if (!model?.meta) return {};
  const query = new URLSearchParams({ model: model.id, autoload: false });
  const props = await getJson(`props?${query}`).catch(() => null);
  return props?.default_generation_settings.params ?? {};
}

function show() {
  const groups = Map.groupBy(models, statusOf);
  const option = ({ id }) => element("option", { value: id }, [id]);
  const order = ["loaded", "loading", "sleeping", "unloaded", "failed"];
  const group = (label) => element("optgroup", { label }, groups.get(label).map(option));
  patch(picker, order.filter((status) => groups.has(status)).map(group));
  const model = selected();
  if (picker.value !== model?.id) picker.value = model?.id; // setting it disturbs an open menu
  picker.disabled = models.length < 2;
  $("#load").hidden = !model?.status;
  $("#load").textContent = model && ["loaded", "loading"].includes(statusOf(model)) ? "Unload" : "Load";
  events.dispatchEvent(new Event("change"));
}

picker.addEventListener("change", () => {
  setSetting("model", picker.value);
  select(picker.value);
});

$("#load").addEventListener("click", async ({ target, detail: clicks }) => {
  if (clicks > 1) return; // or a double click would do both
  await post(`models/${target.textContent.toLowerCase()}`, { model: selected().id });
  await refresh();
});
