// Getting a reply. It is stored before it is shown, so a reload loses nothing that was seen.
// A stored reply without an `end`, which no tab reports to be writing, was interrupted.

import { complete, Refusal } from "./api.js";
import { requestContent } from "./attachments.js";
import { count } from "./dom.js";
import * as models from "./models.js";
import { report } from "./notices.js";
import { requestFields, settings } from "./settings.js";
import * as store from "./store.js";

const PAUSE = 50; // between two saves, in milliseconds
const HEARTBEAT = 400; // a save even without a chunk, so that other tabs know the reply lives
const SILENCE = 3000; // after which they take its tab to be gone

/** "progress" has a reply of any tab as its `detail`, whenever that grows or stops. */
export const events = new EventTarget();
const own = new Map(); // AbortControllers, by the id of their reply
const foreign = new Map(); // timers that end in SILENCE, likewise
const tabs = new BroadcastChannel("slotwise-replies");

export const isRunning = ({ id, end }) => !end && (own.has(id) || foreign.has(id));
const announce = (reply) => events.dispatchEvent(new CustomEvent("progress", { detail: reply }));

export function stop(id) {
  own.get(id)?.abort();
  tabs.postMessage({ stopped: id });
}

tabs.onmessage = ({ data: { stopped, reply } }) => {
  if (stopped) return own.get(stopped)?.abort();
  const expire = () => foreign.delete(reply.id) && announce(reply);
  clearTimeout(foreign.get(reply.id));
  foreign.set(reply.id, setTimeout(expire, SILENCE));
  announce(reply);
};

/** A reply to `parent`. With `begun`, it takes up that reply where it stopped. */
export function newReply(parent, begun = { content: "", reasoning: "" }) {
  const { content, reasoning, thoughtTokens } = begun;
  const fields = { role: "assistant", content, reasoning, thoughtTokens };
  return store.newMessage(parent.conversation, parent.id, { ...fields, model: models.selected()?.id });
}

/** Fills `reply` once `stored` resolves, which must have put it in the store. */
export async function generate(reply, history, stored) {
  const controller = new AbortController();
  own.set(reply.id, controller);
  try {
    await stored;
    await stream(reply, history, controller);
  } finally {
    own.delete(reply.id);
  }
}

async function stream(reply, history, controller) {
  let [progress, end, context] = [];
  let savedAt = 0; // in the future while a save is under way

  /** False if the store failed, as a full one does. */
  async function save() {
    savedAt = Infinity;
    const snapshot = { ...reply };
    const exists = await store.rewrite(snapshot).catch(report);
    if (exists === false) controller.abort();
    tabs.postMessage({ reply: { ...snapshot, progress } });
    announce({ ...snapshot, progress });
    savedAt = performance.now();
    return exists !== undefined;
  }

  const saveIfDue = () => performance.now() - savedAt > PAUSE && save();
  const heartbeat = setInterval(saveIfDue, HEARTBEAT);
  try {
    for await (const chunk of complete(requestBody(reply, history), controller.signal)) {
      absorb(reply, chunk);
      progress = chunk.prompt_progress ?? progress;
      end ??= chunk.choices[0]?.finish_reason;
      context ??= models.contextSize(chunk.model).then((size) => (reply.context = size), () => {});
      saveIfDue();
    }
    await context;
    reply.end = end;
  } catch (error) {
    reply.end = controller.signal.aborted ? "stopped" : "failed";
    if (reply.end === "failed") reply.error = describe(error);
  }
  clearInterval(heartbeat);
  while (!(await save())) await new Promise((done) => setTimeout(done, HEARTBEAT));
}

function requestBody(reply, history) {
  const { system } = settings();
  const said = [...history, reply].filter(({ role, content }) => role === "user" || content);
  const messages = said.map((message) => ({
    role: message.role,
    content: requestContent(message),
    reasoning_content: message.reasoning || undefined,
  }));
  return {
    model: reply.model,
    messages: system?.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    ...requestFields(),
    ...(reply.content && { continue_final_message: true, add_generation_prompt: false }),
    reasoning_format: "deepseek",
    return_progress: true,
    timings_per_token: true,
    stream_options: { include_usage: true },
  };
}

function absorb(reply, { choices: [choice], model, timings, usage }) {
  reply.content += choice?.delta.content ?? "";
  reply.reasoning += choice?.delta.reasoning_content ?? "";
  reply.model = model;
  reply.timings = timings ?? reply.timings;
  reply.thoughtTokens ||= usage?.completion_tokens_details.reasoning_tokens;
}

function describe(error) {
  if (!(error instanceof Refusal)) return { message: "The connection to the server failed." };
  if (error.details?.type !== "exceed_context_size_error") return { message: error.message };
  // The server's own message repeats itself, in the words that each coding agent looks for.
  const { n_prompt_tokens: tokens, n_ctx: room } = error.details;
  const message = `This conversation has ${count(tokens)} tokens, and the context holds ${count(room)}.`;
  return { message, fitting: room / tokens };
}
