// Asks the server how it is, each second. None of these routes waits for a model or wakes one.

import { getJson, getText, Refusal } from "./api.js";
import { $ } from "./dom.js";
import * as live from "./live.js";
import * as models from "./models.js";

const PERIOD = 1000;
let trouble = "connecting"; // the server's state, unless it is ready

function showState() {
  const model = models.selected();
  const status = model ? models.statusOf(model) : "no model";
  const state = trouble ?? (status === "loaded" ? "ready" : status);
  if ($("#state").textContent !== state) $("#state").textContent = $("#state").dataset.state = state;
  $("#state").title = model?.status?.error ?? "";
}

async function refresh() {
  // Everything is read each time, because another server may have taken this one's place.
  const props = await getJson("props");
  const [metrics, slots] = await Promise.all([
    props.endpoint_metrics ? getText("metrics").then(live.parseMetrics) : null,
    props.endpoint_slots ? getJson("slots") : null,
    models.refresh(),
  ]);
  if (!metrics) await getJson("health");
  live.show(metrics, slots);
  if (props.role === "router") return null;
  if (props.is_sleeping) return "sleeping";
  return metrics?.('slotwise:engine_state{state="restarting"}') ? "restarting" : null;
}

function explain(error) {
  if (error instanceof Refusal) return [error.status === 503 ? "loading" : "refused", error.message];
  if (error.name === "TimeoutError") return ["not answering", "The server is there, but does not answer."];
  return ["offline", "The server cannot be reached."];
}

async function watch() {
  for (;;) {
    try {
      if (document.hidden) live.pause();
      else trouble = await refresh();
    } catch (error) {
      const [state, notice] = explain(error);
      trouble = state;
      live.showStale(notice);
    }
    showState();
    await new Promise((done) => setTimeout(done, PERIOD));
  }
}

models.events.addEventListener("change", showState);
watch();
