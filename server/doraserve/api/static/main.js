// Signing in, and keeping the page in step with the server.

import { showAdapters } from "./adapters.js";
import { call, useToken } from "./api.js";
import { offerAdapters } from "./compare.js";
import { byId, onSubmit, setText } from "./dom.js";
import { clearPlot } from "./plot.js";

const REFRESH_MS = 3000;

let role = null; // "admin", "client", or null when not signed in.
let refreshes = 0;
let timer = null;
let refusal = "";

function become(next, token = "") {
  role = next;
  useToken(token);
  byId("sign-in").hidden = role !== null;
  byId("sign-out").hidden = role === null;
  byId("admin").hidden = role !== "admin";
  byId("locked").hidden = role === "admin";
  showAdapters([], {});
  clearPlot();
  return refresh();
}

async function refresh() {
  const mine = ++refreshes;
  clearTimeout(timer);
  let problem = "";
  try {
    const [base, ...adapters] = (await call("GET", "v1/models")).data;
    const listing = role === "admin" && (await call("GET", "admin/adapters"));
    const traffic = listing && (await call("GET", "admin/traffic"));
    if (mine !== refreshes) return;
    setText(byId("model"), base.id);
    offerAdapters(adapters.map((adapter) => adapter.id));
    if (listing) showAdapters(listing.adapters, traffic.adapters);
  } catch (error) {
    if (mine !== refreshes) return;
    if (error.status === 401 && role) {
      refusal = "The server no longer accepts the token. Sign in again.";
      return become(null);
    }
    problem = error.status === 401 ? "Sign in with the API key or the admin token." : error.message;
  }
  setText(byId("notice"), refusal || problem);
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

async function accepts(path, token) {
  useToken(token);
  try {
    return Boolean(await call("GET", path));
  } catch (error) {
    if (error.status === 401) return false;
    throw error;
  }
}

async function roleOf(token) {
  if (/[^ -~]/.test(token)) return null; // No header can carry it.
  if (await accepts("admin/traffic", token)) return "admin";
  // A server without an API key accepts anything here.
  const needsKey = !(await accepts("v1/models", ""));
  return needsKey && (await accepts("v1/models", token)) ? "client" : null;
}

onSubmit("sign-in", async (form) => {
  const token = byId("token").value.trim();
  let found = null;
  try {
    found = await roleOf(token);
    refusal = found ? "" : "The server does not accept this token.";
  } catch (error) {
    refusal = error.message;
  }
  become(found, found ? token : "");
  if (!found) return;
  form.reset();
  byId("prompt").focus();
});
byId("token").addEventListener("input", () => (refusal = ""));
byId("sign-out").addEventListener("click", () => {
  become(null);
  byId("token").focus();
});
document.addEventListener("adapterschange", refresh);
document.addEventListener("visibilitychange", refresh);
refresh();
