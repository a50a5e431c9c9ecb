// The playground's form: sends each message with the conversation so far, and streams the reply.

import { byId, call } from "./common.js";
import { Turn, clear, messages } from "./conversation.js";

let models = [];
let running = null;

/** Keeps the menus in step with the cluster. */
export function offer(status) {
  models = status.models;
  const draftOf = (each) => (each.role === "drafter" ? (each.name ?? each.model) : each.head?.name);
  const names = new Set(status.instances.filter((each) => each.alive).map(draftOf).filter(Boolean));
  fill(byId("drafter"), [["any", ""], ["none", "none"], ...[...names].map((name) => [name, name])]);
  fill(byId("model"), models.map(({ name }) => [name, name]));
  byId("model-choice").hidden = models.length < 2;
  showModel();
}

const chosenModel = () => models.find(({ name }) => name === byId("model").value);

function showModel() {
  const { chat } = chosenModel();
  byId("system-choice").hidden = !chat;
  byId("no-template").hidden = chat;
}

function fill(select, choices) {
  const values = choices.map(([, value]) => value);
  if (values.join("\n") === [...select.options].map(({ value }) => value).join("\n")) return;
  const chosen = select.value;
  select.replaceChildren(...choices.map(([text, value]) => new Option(text, value)));
  if (values.includes(chosen)) select.value = chosen;
}

function request(prompt) {
  const model = chosenModel();
  const system = byId("system").value;
  const chat = [...messages(), { role: "user", content: prompt }];
  if (system.trim()) chat.unshift({ role: "system", content: system });
  const body = {
    model: model.name,
    ...(model.chat ? { messages: chat } : { prompt }),
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("max-tokens").valueAsNumber,
    stream: true,
    sdcp: {
      tokens: true,
      drafters: byId("drafter").value || null,
      rule: Number(byId("rule").value) || null,
    },
  };
  return [model.chat ? "v1/chat/completions" : "v1/completions", body];
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection closed before the end");
    const blocks = (pending + value).split("\n\n");
    pending = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

/** Streams a reply into its turn, and returns the finish reason. */
async function generate(turn, path, body) {
  const response = await call(path, { body, signal: running.stopper.signal });
  running.id = response.headers.get("x-request-id");
  let first = null;
  let count = 0;
  let finish = null;
  for await (const { choices: [{ delta, text, sdcp, finish_reason }] } of events(response)) {
    const tokens = sdcp?.tokens ?? [];
    turn.extend(tokens, delta?.reasoning ?? "", delta?.content ?? text ?? "");
    finish ??= finish_reason;
    if (!sdcp) continue;
    count += tokens.length;
    first ??= { at: performance.now(), count };
    const seconds = (performance.now() - first.at) / 1000;
    const facts = [`${count} tokens`];
    if (count > first.count && seconds > 0) {
      facts.push(`${((count - first.count) / seconds).toFixed(1)} a second`);
    }
    if (sdcp.rounds) facts.push(`${(count / sdcp.rounds).toFixed(1)} a round`);
    byId("run-summary").textContent = facts.join(" · ");
  }
  return finish;
}

function setRunning(run) {
  running = run;
  const [shown, gone] = (run ? ["stop", "send"] : ["send", "stop"]).map(byId);
  const focused = document.activeElement === gone;
  shown.hidden = false;
  gone.hidden = true;
  if (focused) (run ? shown : byId("prompt")).focus();
}

function complain(error) {
  if (error.name !== "AbortError") byId("run-error").textContent = error.message;
}

function clearReport() {
  for (const id of ["run-error", "run-summary"]) byId(id).replaceChildren();
}

async function send(text) {
  const [path, body] = request(text);
  const prompt = byId("prompt");
  prompt.value = "";
  clearReport();
  setRunning({ stopper: new AbortController(), id: null });
  const turn = new Turn(text);
  try {
    const finish = await generate(turn, path, body);
    turn.end(finish === "length" ? "Cut off at Max tokens or the end of the context." : "");
  } catch (error) {
    complain(error);
    if (!turn.isEmpty) turn.end(error.name === "AbortError" ? "Stopped." : "Interrupted.");
    else if (turn.remove()) prompt.value = prompt.value ? `${text}\n${prompt.value}` : text;
  } finally {
    setRunning(null);
  }
}

byId("playground").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) send(byId("prompt").value);
});

byId("stop").addEventListener("click", () => running?.stopper.abort());

byId("new-chat").addEventListener("click", () => {
  running?.stopper.abort();
  clear();
  clearReport();
  byId("prompt").focus();
});

byId("prompt").addEventListener("keydown", (event) => {
  // Safari ends a composition before the keydown of its Enter, which then has the code 229.
  const composing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || composing) return;
  event.preventDefault();
  byId("playground").requestSubmit();
});

byId("model").addEventListener("change", showModel);

byId("temperature").addEventListener("input", ({ target }) => {
  byId("temperature-value").textContent = target.valueAsNumber.toFixed(1);
});

byId("temperature").addEventListener("change", ({ target }) => {
  if (!running?.id) return;
  byId("run-error").replaceChildren();
  const body = { temperature: target.valueAsNumber };
  call(`sdcp/requests/${running.id}/sampling`, { body }).catch(complain);
});
