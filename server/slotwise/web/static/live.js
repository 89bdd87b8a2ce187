// The live view of the server, drawn from /metrics and /slots.

import { $, count, element, patch, rate } from "./dom.js";

const speeds = Array(60).fill(0);
let before = null; // the totals at the last look

/** Looks up a series, as the sum of the samples that begin with `name`. */
export function parseMetrics(text) {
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
  const label = (text) => element("span", {}, [`${text}`]);
  return element("li", { className: state, title: state }, [label(slot.id), bar, label(words)]);
}

/** A router's slots come under the names of their models. */
function showSlots(slots) {
  const rows = [...Map.groupBy(slots, (slot) => slot.model)].flatMap(([model, group]) => [
    model && element("li", { className: "model" }, [model]),
    ...group.map(slotRow),
  ]);
  patch($("#slots"), rows.filter(Boolean));
}

/** Either is null if its route was turned off. */
export function show(metrics, slots) {
  if (metrics) {
    showSpeeds(metrics);
    showGauges(metrics);
  }
  if (slots) showSlots(slots);
  for (const part of document.querySelectorAll(".measured")) part.hidden = !metrics;
  $("#slots-section").hidden = !slots;
  const off = [!metrics && "--no-metrics", !slots && "--no-slots"].filter(Boolean);
  $("#notice").textContent = off.length ? `Started with ${off.join(" and ")}.` : "";
  $("#live").classList.remove("stale");
}

/** The next speeds must not span the gap. */
export function pause() {
  before = null;
}

export function showStale(notice) {
  pause();
  $("#notice").textContent = notice;
  $("#live").classList.add("stale");
}
