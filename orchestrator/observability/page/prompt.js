// The box to try a prompt.

import { call, events } from "./api.js";
import { $, duration, plural } from "./dom.js";
import { markOwn } from "./timeline.js";

const MAX_TOKENS = 256;

let running = null; // the `AbortController` of the answer under way

function request(model, prompt) {
  const body = {
    model,
    max_tokens: MAX_TOKENS,
    stream: true,
    stream_options: { include_usage: true },
  };
  return $("#try").elements.kind.value === "chat"
    ? ["v1/chat/completions", { ...body, messages: [{ role: "user", content: prompt }] }]
    : ["v1/completions", { ...body, prompt }];
}

function append(selector, text) {
  if (!text) return;
  const pane = $(".exchange");
  const follows = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 40;
  $(selector).append(text);
  if (follows) pane.scrollTop = pane.scrollHeight;
}

async function stream(model, prompt, signal) {
  const [path, body] = request(model, prompt);
  const sent = performance.now();
  const elapsed = () => duration((performance.now() - sent) / 1000);
  const response = await call(path, { body, signal });
  markOwn(response.headers.get("X-Request-Id"));
  let firstToken, route, usage;
  for await (const event of events(response)) {
    const choice = event.choices?.[0];
    firstToken ??= elapsed();
    route = choice?.route ?? route;
    usage = event.usage ?? usage;
    append("#thought", choice?.delta?.reasoning_content ?? choice?.delta?.reasoning);
    append("#answer", choice?.delta?.content ?? choice?.text);
  }
  $("#receipt").textContent = [
    usage && `${plural(usage.completion_tokens, "token")} in ${elapsed()}`,
    `first after ${firstToken}`,
    route?.prefill_worker && `${route.prefill_worker} → ${route.decode_worker}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

async function ask(model) {
  const prompt = $("#prompt").value;
  if (!prompt.trim()) return;
  for (const part of ["#thought", "#answer", "#try-problem", "#receipt"]) $(part).textContent = "";
  $("#asked").textContent = prompt;
  $("#prompt").value = "";
  $("#send").textContent = "Stop";
  running = new AbortController();
  try {
    await stream(model, prompt, running.signal);
  } catch (error) {
    if (running.signal.aborted) {
      $("#receipt").textContent = "Stopped";
    } else {
      $("#try-problem").textContent = error.message;
      $("#prompt").value ||= prompt;
    }
  } finally {
    running = null;
    $("#send").textContent = "Send";
  }
}

export function enablePrompt(currentModel) {
  $("#try").addEventListener("submit", (event) => {
    event.preventDefault();
    if (running) running.abort();
    else ask(currentModel());
  });
  $("#prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) ask(currentModel());
  });
}
