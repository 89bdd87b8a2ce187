// The live view: /props, /metrics and /slots, none of which waits for the model or wakes it.

import { Refusal, request } from "./api.js";
import { $, count, element, patch, rate } from "./dom.js";

const PERIOD = 1000;
const speeds = Array(60).fill(0);
let props = null; // read again after any failure, because another server may answer next
let before = null;

/** Looks up a series, as the sum of the samples that begin with `name`. */
function parseMetrics(text) {
  const samples = text.split("\n").filter((line) => line && !line.startsWith("#"));
  return (name) =>
    samples
      .filter((line) => line.startsWith(name) && /[ {]/.test(line[name.length]))
      .reduce((sum, line) => sum + Number(line.split(" ").at(-1)), 0);
}

function fill(bar, shares) {
  shares.forEach((share, at) => (bar.children[at].style.width = `${100 * (share || 0)}%`));
  return bar;
}

function gauge(id, parts, whole, caption) {
  const share = parts.reduce((sum, part) => sum + part) / whole;
  $(`${id} b`).textContent = whole ? `${Math.round(100 * share)}%` : "–";
  $(`${id} p`).textContent = caption;
  fill($(`${id} .bar`), parts.map((part) => part / whole));
}

function showSpeeds(metric) {
  const now = {
    seconds: performance.now() / 1000,
    written: metric("llamacpp:tokens_predicted_total"),
    read: metric("llamacpp:prompt_tokens_total"),
  };
  const speed = (name) => (before ? (now[name] - before[name]) / (now.seconds - before.seconds) : 0);
  const [writing, reading] = ["written", "read"].map((name) => Math.max(speed(name), 0));
  before = now;
  $("#writing").textContent = rate(writing);
  $("#reading").textContent = rate(reading);
  speeds.shift();
  speeds.push(writing);
  const top = Math.max(...speeds, 1);
  const points = speeds.map((each, at) => `${at},${20 - (19 * each) / top}`).join(" ");
  $("#history polyline").setAttribute("points", points);
  $("#history polygon").setAttribute("points", `0,20 ${points} 59,20`);
}

function showGauges(metric) {
  const pool = metric("slotwise:kv_pool_tokens");
  const active = metric("slotwise:kv_active_tokens");
  const idle = Math.max(metric("slotwise:kv_used_tokens") - active, 0);
  const held = `${count(active)} running, ${count(idle)} cached, of ${count(pool)}`;
  gauge("#pool", [active, idle], pool, held);

  const reused = metric("llamacpp:prompt_tokens_cached_total");
  const asked = reused + metric("llamacpp:prompt_tokens_total");
  gauge("#cache", [reused], asked, `${count(reused)} of ${count(asked)} prompt tokens`);

  const accepted = metric("llamacpp:spec_decode_num_accepted_tokens_total");
  const drafted = metric("llamacpp:spec_decode_num_draft_tokens_total");
  gauge("#drafts", [accepted], drafted, `${count(accepted)} of ${count(drafted)} drafted tokens`);

  $("#queue").textContent = `${count(metric("llamacpp:requests_deferred"))} waiting`;
}

function slotRow(slot) {
  const bar = element("div", { className: "bar" }, [element("i"), element("i")]);
  let [state, words] = ["idle", "idle"];
  if (slot.is_processing) {
    const prompt = slot.n_prompt_tokens;
    const written = slot.next_token[0].n_decoded;
    const read = Math.min(slot.n_prompt_tokens_cache + slot.n_prompt_tokens_processed, prompt);
    state = written ? "writing" : "reading";
    words = written ? `${count(prompt)} + ${count(written)}` : `${count(read)} of ${count(prompt)}`;
    fill(bar, [read, written].map((tokens) => tokens / (prompt + written)));
  }
  const label = (text) => element("span", {}, [text]);
  return element("li", { className: state, title: state }, [label(slot.id), bar, label(words)]);
}

function showProps() {
  const context = count(props.default_generation_settings.n_ctx);
  $("#model").textContent = `${props.model_alias} · ${context} tokens`;
  document.title = `${props.model_alias} · slotwise`;
  $("#slots-section").hidden = !props.endpoint_slots;
  for (const part of document.querySelectorAll(".measured")) part.hidden = !props.endpoint_metrics;
  const off = ["metrics", "slots"].filter((name) => !props[`endpoint_${name}`]);
  return off.map((name) => `Started with --no-${name}.`).join(" ");
}

function showState(state, notice) {
  $("#state").textContent = $("#state").className = state;
  $("#live").classList.toggle("stale", !props);
  $("#notice").textContent = notice;
}

async function refresh() {
  if (!props || props.role === "router") props = await (await request("props")).json();
  let state = "ready";
  if (props.endpoint_metrics) {
    const metric = parseMetrics(await (await request("metrics")).text());
    showSpeeds(metric);
    showGauges(metric);
    const states = ["sleeping", "restarting"];
    state = states.find((name) => metric(`slotwise:engine_state{state="${name}"}`)) ?? state;
  } else {
    await request("health");
  }
  if (props.endpoint_slots) patch($("#slots"), (await (await request("slots")).json()).map(slotRow));
  showState(state, showProps());
}

for (;;) {
  try {
    if (document.hidden) before = null;
    else await refresh();
  } catch (error) {
    props = before = null;
    if (!(error instanceof Refusal)) showState("offline", "The server does not answer.");
    else showState(error.status === 503 ? "loading" : "refused", error.message);
  }
  await new Promise((done) => setTimeout(done, PERIOD));
}
