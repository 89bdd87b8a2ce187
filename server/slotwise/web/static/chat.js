// The conversation: sending, streaming and stopping. It lasts as long as the tab.

import { complete, Refusal } from "./api.js";
import { $ } from "./dom.js";
import { answer, question } from "./turn.js";

let turns = JSON.parse(sessionStorage.getItem("turns")) ?? [];
let running = null; // the AbortController of the reply in progress

function show() {
  const nodes = turns.map((turn) => (turn.role === "user" ? question(turn) : answer(turn).node));
  $("#turns").replaceChildren(...nodes);
  $("#scroller").scrollTop = $("#scroller").scrollHeight;
}

/** Keeps the end in view across a change, unless the reader has scrolled away from it. */
function following(change) {
  const box = $("#scroller");
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (atEnd) box.scrollTop = box.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  $("#send").textContent = running ? "Stop" : "Send";
  $("#clear").disabled = Boolean(running);
}

function requestBody() {
  const budget = $("#budget").value;
  return {
    messages: turns.map(({ role, content, reasoning }) => ({
      role,
      content,
      reasoning_content: reasoning,
    })),
    ...(budget && { reasoning_budget_tokens: Number(budget), enable_thinking: budget !== "0" }),
    reasoning_format: "deepseek",
    return_progress: true,
    timings_per_token: true,
    stream_options: { include_usage: true },
  };
}

function absorb(reply, { choices: [choice], timings, prompt_progress, usage }) {
  reply.content += choice?.delta.content ?? "";
  reply.reasoning += choice?.delta.reasoning_content ?? "";
  reply.end ??= choice?.finish_reason;
  reply.timings = timings ?? reply.timings;
  reply.progress = prompt_progress ?? reply.progress;
  reply.thoughtTokens = usage?.completion_tokens_details.reasoning_tokens;
}

async function receive(reply, draw) {
  let frame = 0;
  setRunning(new AbortController());
  try {
    for await (const chunk of complete(requestBody(), running.signal)) {
      absorb(reply, chunk);
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => following(draw));
    }
  } catch (error) {
    reply.end = running.signal.aborted ? "stopped" : "failed";
    if (reply.end === "failed") {
      const lost = "The connection to the server failed.";
      $("#problem").textContent = error instanceof Refusal ? error.message : lost;
    }
  }
  setRunning(null);
  following(draw);
}

async function send(content) {
  const asked = { role: "user", content };
  const reply = { role: "assistant", content: "", reasoning: "" };
  const view = answer(reply);
  const nodes = [question(asked), view.node];
  $("#message").value = $("#problem").textContent = "";
  $("#turns").append(...nodes);
  $("#scroller").scrollTop = $("#scroller").scrollHeight;
  turns.push(asked);
  await receive(reply, view.draw);
  if (reply.timings?.predicted_n) {
    turns.push(reply);
  } else {
    // Nothing came of it: hand the message back, before whatever was typed since.
    turns.pop();
    for (const node of nodes) node.remove();
    $("#message").value = [content, $("#message").value].filter(Boolean).join("\n");
  }
  sessionStorage.setItem("turns", JSON.stringify(turns));
}

$("#composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else if ($("#message").value.trim()) send($("#message").value);
});

$("#message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  if (matchMedia("(pointer: coarse)").matches) return; // a phone has no other way to break a line
  event.preventDefault();
  if (!running) $("#composer").requestSubmit();
});

$("#clear").addEventListener("click", () => {
  turns = [];
  sessionStorage.removeItem("turns");
  $("#problem").textContent = "";
  show();
  $("#message").focus();
});

show();
