// Requests to the server. Paths are relative, so the page works under any prefix or proxy.

import { $ } from "./dom.js";

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** A successful response. A request that lacks the key waits for it, and goes again. */
export async function request(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Refusal(body?.error?.message ?? `HTTP ${response.status}`, response.status);
    }
    if (key === sessionStorage.getItem("key")) await askForKey(key !== null);
  }
}

function askForKey(refused) {
  $("#lock-hint").textContent = refused
    ? "That key was refused."
    : "It stays in this tab until you close it.";
  if (!$("#lock").open) $("#lock").showModal();
  return new Promise((done) => $("#lock").addEventListener("close", done, { once: true }));
}

$("#lock form").addEventListener("submit", () => {
  sessionStorage.setItem("key", $("#key").value.trim());
  $("#key").value = "";
});

/** The chunks of a streamed chat completion. Throws unless the stream reaches its end. */
export async function* complete(body, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ ...body, stream: true }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
  throw new Error("the stream broke off");
}
