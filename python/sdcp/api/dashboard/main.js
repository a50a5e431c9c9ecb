// Polls the status route and shows it.

import { byId, call, element, hasKey, keepKey, percent } from "./common.js";
import { offer } from "./playground.js";
import { WINDOW_S, draw, roundUp } from "./plot.js";

const POLL_MS = 1000;
const SMOOTHING = 3; // polls that each point of a plot spans

let samples = [];
let timer = null;
let shownIncident = null;

function setState(text, tone) {
  byId("state").textContent = text;
  byId("state").className = `pill ${tone}`;
}

function showTotals({ sessions, counters, models, instances, trouble: own }) {
  const lacking = models.filter((model) => !model.ready).map((model) => model.name);
  const trouble = models.length > 1 ? `no verifier for ${lacking.join(", ")}` : "no verifier";
  setState(own ?? (lacking.length ? trouble : "ready"), lacking.length ? "bad" : "good");
  byId("served").textContent = models.map((model) => model.name).join(", ");
  byId("sessions").textContent = sessions.toLocaleString();
  byId("requests").textContent = counters.requests.toLocaleString();
  byId("tokens").textContent = counters.output_tokens.toLocaleString();
  byId("from-drafts").textContent = percent(counters.accepted / counters.output_tokens);
  byId("failovers").textContent = counters.failovers.toLocaleString();
  const verifiers = instances.filter(({ role, alive }) => alive && role === "verifier");
  byId("kv").textContent = percent(Math.max(...verifiers.map((each) => each.kv_used ?? -Infinity)));
  byId("refused").textContent = counters.refused.toLocaleString();
  byId("errors").textContent = counters.errors.toLocaleString();
  byId("failed").textContent = counters.failed ? `${counters.failed} choices failed` : "";
}

function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(1)} s`;
  return `${(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}

function showLatency({ latency_s: latencies }) {
  for (const [name, quantiles] of Object.entries(latencies)) {
    const id = name.replace("_", "-");
    byId(id).textContent = quantiles ? duration(quantiles.p50) : "–";
    byId(`${id}-slow`).textContent = quantiles ? `p95 ${duration(quantiles.p95)}` : "";
  }
}

function showPlots({ uptime_s: now, unix_s: clock, counters, incidents }) {
  // A time from the future means that the server has restarted.
  samples = samples.filter(({ at }) => at < now && now - at < WINDOW_S + 2 * SMOOTHING);
  samples.push({ at: now, ...counters });
  const rates = [];
  const shares = [];
  for (let index = 1; index < samples.length; index++) {
    const [before, after] = [samples[Math.max(0, index - SMOOTHING)], samples[index]];
    const gain = (name) => after[name] - before[name];
    rates.push([now - after.at, gain("output_tokens") / gain("at")]);
    shares.push([now - after.at, gain("accepted") / (gain("accepted") + gain("rejected"))]);
  }
  const marks = incidents.filter(isGrave).map((incident) => clock - incident.unix_s);
  const top = roundUp(Math.max(10, ...rates.map(([, rate]) => rate)));
  draw(byId("rate"), rates, top, String, marks);
  draw(byId("acceptance"), shares, 1, percent, marks);
  byId("rate-now").textContent = rates.at(-1)?.[1].toFixed(1) ?? "–";
  byId("acceptance-now").textContent = percent(shares.at(-1)?.[1]);
}

function isGrave({ kind }) {
  return !["reduce", "switch", "self_decode", "adopted", "moved", "recovered"].includes(kind);
}

function details({ engine, device, precision, head, adapters }) {
  const lines = [
    [engine, device, precision].filter(Boolean).join(" · "),
    head && `head: ${head.name}`,
    adapters.length && `adapters: ${adapters.join(", ")}`,
  ];
  return lines.filter(Boolean).map((line) => element("div", "muted detail", line));
}

function instanceRow(instance) {
  const load = element("meter", "");
  Object.assign(load, { max: 100, value: instance.alive ? instance.load : 0 });
  const cell = (...children) => element("td", "", ...children);
  return element(
    "tr",
    instance.alive ? "" : "lost",
    cell(element("i", "dot"), instance.role),
    cell(instance.name ?? instance.model?.slice(0, 12) ?? "unknown", ...details(instance)),
    element("td", "muted", instance.uri),
    instance.alive && instance.trouble
      ? element("td", "error", instance.trouble)
      : cell(load, instance.alive ? `${instance.load}%` : "lost"),
    cell(instance.sessions),
    cell(instance.queue),
    cell(percent(instance.kv_used)),
    cell(percent(instance.head?.acceptance ?? instance.acceptance)),
  );
}

function showIncidents({ incidents }) {
  const latest = incidents.at(-1)?.unix_s;
  if (latest === shownIncident) return; // redrawing would drop the reader's selection
  shownIncident = latest;
  const items = incidents.toReversed().map((incident) => {
    const item = element(
      "li",
      "",
      element("time", "muted", new Date(1000 * incident.unix_s).toLocaleTimeString("en-GB")),
      element("span", `pill ${isGrave(incident) ? "bad" : ""}`, incident.kind.replace("_", " ")),
      element("span", "", incident.detail),
    );
    if (incident.session) item.title = `session ${incident.session}`;
    return item;
  });
  byId("incidents").replaceChildren(...items);
}

async function poll() {
  try {
    const response = await call("sdcp/status", { signal: AbortSignal.timeout(5 * POLL_MS) });
    const status = await response.json();
    byId("login").hidden = true;
    byId("main").hidden = false;
    for (const show of [showTotals, showLatency, showPlots, showIncidents, offer]) show(status);
    byId("instances").replaceChildren(...status.instances.map(instanceRow));
  } catch (error) {
    if (error.status === 401) return askForKey(hasKey() ? error.message : "");
    if (error.status === 403 && hasKey()) return askForKey(error.message);
    setState(error.status ? error.message : "unreachable", "bad");
  }
  clearTimeout(timer);
  timer = setTimeout(poll, POLL_MS);
}

function askForKey(complaint) {
  setState("locked", "");
  byId("main").hidden = true;
  byId("login").hidden = false;
  byId("login-error").textContent = complaint;
  byId("key").focus();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (!/^[!-~]+$/.test(key)) return askForKey("a key is ASCII without spaces");
  keepKey(key);
  byId("key").value = "";
  poll();
});

poll();
