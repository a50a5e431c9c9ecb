// Streams one completion, and colours each token by where it came from.

import { byId, call, element } from "./common.js";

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
}

function fill(select, choices) {
  const values = choices.map(([, value]) => value);
  if (values.join("\n") === [...select.options].map(({ value }) => value).join("\n")) return;
  const chosen = select.value;
  select.replaceChildren(...choices.map(([text, value]) => new Option(text, value)));
  if (values.includes(chosen)) select.value = chosen;
}

function request() {
  const model = models.find(({ name }) => name === byId("model").value);
  const prompt = byId("prompt").value;
  const body = {
    model: model.name,
    ...(model.chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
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

function show(tokens) {
  const output = byId("output");
  const following = output.scrollHeight - output.scrollTop - output.clientHeight < 30;
  for (const { id, text, origin } of tokens) {
    const span = element("span", origin ?? "", text);
    span.title = `token ${id}, ${origin?.replace("_", "-") ?? "origin unknown"}`;
    output.append(span);
  }
  if (following) output.scrollTop = output.scrollHeight;
}

async function generate() {
  const [path, body] = request();
  const response = await call(path, { body, signal: running.stopper.signal });
  running.id = response.headers.get("x-request-id");
  let first = null;
  let count = 0;
  for await (const { choices: [{ sdcp }] } of events(response)) {
    if (!sdcp) continue;
    show(sdcp.tokens);
    count += sdcp.tokens.length;
    first ??= { at: performance.now(), count };
    const seconds = (performance.now() - first.at) / 1000;
    const facts = [`${count} tokens`];
    if (count > first.count && seconds > 0) {
      facts.push(`${((count - first.count) / seconds).toFixed(1)} a second`);
    }
    if (sdcp.rounds) facts.push(`${(count / sdcp.rounds).toFixed(1)} a round`);
    byId("run-summary").textContent = facts.join(" · ");
  }
}

function setRunning(run) {
  running = run;
  byId("send").hidden = run !== null;
  byId("stop").hidden = run === null;
}

function complain(error) {
  if (error.name !== "AbortError") byId("run-error").textContent = error.message;
}

byId("playground").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) return;
  for (const id of ["output", "run-error", "run-summary"]) byId(id).replaceChildren();
  setRunning({ stopper: new AbortController(), id: null });
  generate().catch(complain).finally(() => setRunning(null));
});

byId("stop").addEventListener("click", () => running?.stopper.abort());

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("playground").requestSubmit();
});

byId("temperature").addEventListener("input", ({ target }) => {
  byId("temperature-value").textContent = target.valueAsNumber.toFixed(1);
});

byId("temperature").addEventListener("change", ({ target }) => {
  if (!running?.id) return;
  byId("run-error").replaceChildren();
  const body = { temperature: target.valueAsNumber };
  call(`sdcp/requests/${running.id}/sampling`, { body }).catch(complain);
});
