// One prompt, streamed side by side through the base model and the chosen adapters.

import { generate } from "./api.js";
import { byId, html, onSubmit } from "./dom.js";

// A browser opens six connections to a server: these, the base model's, and one for the rest.
const MOST_CHOSEN = 4;
const CHOSEN_AT_FIRST = 3;
const MOST_SHOWN = 12;

let names = null;
let chosen = new Set();
let running = null;

export function offerAdapters(offered) {
  if (names?.join() === offered.join()) return;
  const wanted = names?.length ? [...chosen] : offered.slice(0, CHOSEN_AT_FIRST);
  chosen = new Set(wanted.filter((name) => offered.includes(name)));
  names = offered;
  byId("filter").hidden = names.length <= MOST_SHOWN;
  showChoices();
}

function showChoices() {
  const query = byId("filter").hidden ? "" : byId("filter").value.toLowerCase();
  const found = names.filter((name) => name.toLowerCase().includes(query)).slice(0, MOST_SHOWN);
  const shown = names.filter((name) => chosen.has(name) || found.includes(name));
  byId("choices").replaceChildren(...shown.map(choice));
  limitChoices();
}

function choice(name) {
  const box = html("input", { type: "checkbox" });
  box.checked = chosen.has(name);
  box.addEventListener("change", () => {
    if (box.checked) chosen.add(name);
    else chosen.delete(name);
    limitChoices();
  });
  return html("label", { class: "choice" }, box, name);
}

function limitChoices() {
  for (const box of byId("choices").querySelectorAll("input")) {
    box.disabled = !box.checked && chosen.size >= MOST_CHOSEN;
    box.parentNode.title = box.disabled ? `At most ${MOST_CHOSEN} adapters at a time` : "";
  }
}

async function answer(adapter, request, signal) {
  const mode = html("span", { class: "muted" });
  const text = html("p", { class: "text" });
  const figures = html("p", { class: "figures muted" }, "waiting");
  const title = html("h3", {}, html("span", {}, adapter ?? "Base model"), mode);
  const card = html("article", { "aria-busy": "true" }, title, text, figures);
  byId("answers").append(card);
  let tokens = 0;
  let first = null;
  try {
    for await (const piece of generate({ ...request, adapter }, signal)) {
      text.append(piece.text);
      tokens += piece.token_ids.length;
      if (!tokens) continue;
      // The rate leaves out the wait for the first token, which includes loading the adapter.
      first ??= { time: performance.now(), tokens };
      const rate = (1000 * (tokens - first.tokens)) / (performance.now() - first.time);
      const parts = [tokens === 1 ? "1 token" : `${tokens} tokens`];
      if (rate > 0 && rate < Infinity) parts.push(`${rate.toFixed(1)} tokens/s`);
      if (piece.finish_reason === "length") parts.push("cut off");
      figures.textContent = parts.join(" · ");
      mode.textContent = adapter ? piece.mode : "";
    }
  } catch (error) {
    if (signal.aborted) figures.append(" · stopped");
    else figures.replaceChildren(html("span", { class: "error", role: "alert" }, error.message));
  }
  card.setAttribute("aria-busy", "false");
}

async function compare() {
  running?.abort();
  const run = (running = new AbortController());
  const prompt = byId("prompt").value;
  const request = {
    ...(byId("chat").checked ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
  };
  byId("answers").replaceChildren();
  byId("send").textContent = "Stop";
  const adapters = [null, ...(names ?? []).filter((name) => chosen.has(name))];
  await Promise.all(adapters.map((adapter) => answer(adapter, request, run.signal)));
  if (running !== run) return;
  running = null;
  byId("send").textContent = "Generate";
}

onSubmit("ask", compare);
byId("send").addEventListener("click", (event) => {
  if (!running) return;
  event.preventDefault();
  running.abort();
});
byId("filter").addEventListener("input", showChoices);
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("ask").requestSubmit();
});
