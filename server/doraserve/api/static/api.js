// Calls to the server. Paths are relative, so that the console works under a proxy's prefix.

// Held only here: a reload forgets it.
let token = "";

export function useToken(value) {
  token = value;
}

export const adapterPath = (name) => `admin/adapters/${encodeURIComponent(name)}`;

async function send(method, path, body, signal) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(path, { method, headers, body, signal }).catch(() => {
    throw new Error("the server cannot be reached");
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `the server answered ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function call(method, path, body) {
  const response = await send(method, path, body);
  return response.status === 204 ? null : response.json();
}

/** The pieces of one generation, as they arrive. */
export async function* generate(body, signal) {
  const response = await send("POST", "generate", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection closed before the answer ended");
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      const piece = JSON.parse(event.slice("data: ".length));
      if (piece.error) throw new Error(piece.error.message);
      yield piece;
      if (piece.finish_reason) return;
    }
  }
}
