// Calls the server, with the key if one has been given.

const KEY = "twinpool-key";

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function call(path, { body, signal = AbortSignal.timeout(10_000) } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (hasKey()) {
    // A header holds bytes, so each byte of UTF-8 goes as one character.
    const bytes = new TextEncoder().encode(sessionStorage.getItem(KEY));
    headers.Authorization = `Bearer ${String.fromCharCode(...bytes)}`;
  }
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new Refusal(response.status, refusal?.error?.message ?? `HTTP ${response.status}`);
}

/** Yields the parsed events of a streamed answer. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The answer was cut off.");
}
