// Requests to the server. Paths are relative, so the page works under any prefix or proxy.

import { apiKey, askForKey } from "./key.js";

const PATIENCE = 5000; // for the routes that describe the server, which wait for nothing

export class Refusal extends Error {
  /** `details` is the server's error object. */
  constructor(details, status) {
    super(details?.message ?? `HTTP ${status}`);
    this.details = details;
    this.status = status;
  }
}

/** A successful response. A request that lacks the key waits for it, and goes again. */
async function request(path, options) {
  for (;;) {
    const key = apiKey();
    const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
    const signal = options.method ? options.signal : AbortSignal.timeout(PATIENCE);
    const response = await fetch(path, { ...options, headers, signal });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Refusal(body?.error, response.status);
    }
    if (key === apiKey()) await askForKey();
  }
}

export const getJson = async (path) => (await request(path, {})).json();
export const getText = async (path) => (await request(path, {})).text();

export function post(path, body, signal) {
  const headers = { "content-type": "application/json" };
  return request(path, { method: "POST", headers, body: JSON.stringify(body), signal });
}

/** The chunks of a streamed chat completion. Throws unless the stream reaches its end. */
export async function* complete(body, signal) {
  const response = await post("v1/chat/completions", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error, chunk.error.code);
      yield chunk;
    }
  }
  throw new Error("the stream broke off");
}
