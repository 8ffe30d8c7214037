// The table of adapters, and what an operator does to them.

import { adapterPath, call } from "./api.js";
import { byId, html, onSubmit, setText } from "./dom.js";
import { showPlot } from "./plot.js";

const count = (value) => value?.toLocaleString("en") ?? "–";
const COLUMNS = {
  Kind: (entry) => (entry.kind ? `${{ dora: "DoRA", lora: "LoRA" }[entry.kind]} r${entry.rank}` : "–"),
  Size: (entry) => (entry.bytes === null ? "–" : size(entry.bytes)),
  Residency: (entry) => entry.residency + (entry.pinned ? ", pinned" : ""),
  Mode: (entry) => entry.mode,
  Running: (entry) => count(entry.in_flight),
  Requests: (_, traffic) => count(traffic?.requests),
  Tokens: (_, traffic) => count(traffic?.generated_tokens),
};
const UNUSED = { requests: 0, generated_tokens: 0 };

// Rows are changed in place, so that a refresh does not take the keyboard's focus away.
const rows = new Map();

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

export function showAdapters(entries, traffic) {
  const names = new Set(entries.map((entry) => entry.name));
  for (const [name, row] of rows) {
    if (names.has(name)) continue;
    if (row.node.contains(document.activeElement)) byId("adapters-title").focus();
    row.node.remove();
    rows.delete(name);
  }
  const counts = new Map(Object.entries(traffic));
  let next = byId("adapters").firstChild;
  for (const entry of entries) {
    if (!rows.has(entry.name)) rows.set(entry.name, makeRow(entry.name));
    const row = rows.get(entry.name);
    if (row.node === next) next = next.nextSibling;
    else byId("adapters").insertBefore(row.node, next);
    // Once the server counts some adapters together, no count does not mean no traffic.
    row.show(entry, counts.get(entry.name) ?? (counts.has("(other)") ? null : UNUSED));
  }
  byId("no-adapters").hidden = entries.length > 0;
}

function makeRow(name) {
  let isMerged = false;
  const button = (text, press) => {
    const node = html("button", { "aria-label": `${text} ${name}` }, text);
    node.addEventListener("click", press);
    return node;
  };
  const merge = button("Merge", () => {
    const [method, verb] = isMerged ? ["DELETE", "Unmerg"] : ["POST", "Merg"];
    act(verb, name, method, "/merge");
  });
  const unload = button("Unload", () => {
    if (confirm(`Unload ${name}? The server deletes its copy.`)) act("Unload", name, "DELETE", "");
  });
  const notes = html("small");
  const cells = Object.keys(COLUMNS).map((label) => html("td", { "data-label": label }));
  const actions = html("td", { class: "actions" }, button("Plot", () => showPlot(name)), merge, unload);
  const node = html("tr", {}, html("th", { scope: "row" }, name, notes), ...cells, actions);

  function show(entry, traffic) {
    isMerged = entry.mode === "merged";
    Object.values(COLUMNS).forEach((text, index) => setText(cells[index], text(entry, traffic)));
    setText(notes, [entry.error, ...entry.warnings].filter(Boolean).join("; "));
    notes.className = entry.error ? "error" : "muted";
    setText(merge, isMerged ? "Unmerge" : "Merge");
    merge.setAttribute("aria-label", `${merge.textContent} ${name}`);
    unload.disabled = entry.origin === "folder";
    unload.title = unload.disabled ? "It comes from --adapter-dir; remove its folder there" : "";
  }
  return { node, show };
}

/** `stem` is a verb without its ending. Returns whether the call succeeded. */
async function act(stem, name, method, route, body) {
  const outcome = byId("outcome");
  outcome.className = "muted";
  outcome.textContent = `${stem}ing ${name}…`;
  try {
    await call(method, adapterPath(name) + route, body);
    outcome.textContent = `${stem}ed ${name}.`;
    return true;
  } catch (error) {
    outcome.className = "error";
    outcome.textContent = error.message;
    return false;
  } finally {
    document.dispatchEvent(new Event("adapterschange"));
  }
}

async function add(form, stem, name, route, body) {
  if (rows.has(name) && !confirm(`Replace ${name}?`)) return;
  if (await act(stem, name, "PUT", route, body)) form.reset();
}

byId("columns").append(
  ...["Name", ...Object.keys(COLUMNS)].map((label) => html("th", { scope: "col" }, label)),
  html("th", { scope: "col" }, html("span", { class: "unseen" }, "Actions")),
);
onSubmit("load", (form) => {
  const source = byId("load-source").value.trim();
  add(form, "Load", byId("load-name").value.trim(), "", { source });
});
onSubmit("upload", (form) => {
  const body = new FormData();
  for (const file of byId("upload-files").files) body.append("files", file);
  add(form, "Upload", byId("upload-name").value.trim(), "/files", body);
});
