// Recent requests, each as a bar of its phases that starts at its arrival.

import { $, count, duration, html, roundStep, segment, sum } from "./dom.js";

const TICKS = 4;
const ROWS_IN_VIEW = 13;
const ROW_PIXELS = 25;
const TONES = { cancelled: "warn", invalid: "warn", refused: "bad", failed: "bad" };

const panel = $("#timeline");
const own = new Set();

/** Highlights the request that was answered with this `X-Request-Id`. */
export const markOwn = (id) => id && own.add(id);

const length = (phase) => phase.end - phase.start;
const total = (request) => sum(request.phases, length);

function details(request) {
  const { handoff, prefill_worker, decode_worker, recoveries } = request;
  return [
    request.id,
    ...request.phases.map((phase) => `${phase.name}: ${duration(length(phase))}`),
    `cached prompt tokens: ${count(request.cached_tokens)}`,
    `mean gap: ${duration(request.mean_gap)}`,
    prefill_worker && `${prefill_worker} → ${decode_worker}`,
    handoff?.transport && `${count(handoff.tokens)} tokens of KV by ${handoff.transport}`,
    recoveries && `recoveries: ${recoveries}`,
  ]
    .filter(Boolean)
    .join("\n");
}

function row(request, span) {
  const { id, outcome, ttft, ttft_target } = request;
  const bar = html("div", "bar", ...request.phases.map((p) => segment(p.name, length(p) / span)));
  const element = html(
    "tr",
    outcome ? "" : "running",
    html("td", "id mono", id.replace(/^(chat)?cmpl-/, "")),
    html("td", "number", count(request.prompt_tokens)),
    html("td", "number", count(request.output_tokens)),
    html("td", ttft_target && ttft > ttft_target ? "number warn" : "number", duration(ttft)),
    html("td", "life", bar),
    html(
      "td",
      `ending ${TONES[outcome] ?? ""}`,
      TONES[outcome] ? outcome : duration(total(request)),
    ),
  );
  element.classList.toggle(
    "mine",
    [...own].some((ownId) => id.includes(ownId)),
  );
  element.title = details(request);
  return element;
}

export function showTimeline({ requests }) {
  if (panel.classList.contains("is-paused")) return;
  // The scale fits the rows in view, so that one slow request does not shrink all that follow it.
  const first = Math.floor($(".scroll", panel).scrollTop / ROW_PIXELS);
  const inView = requests.slice(first, first + ROWS_IN_VIEW);
  const step = roundStep(Math.max(0.1, ...inView.map(total)), TICKS);
  const ticks = Array.from({ length: TICKS }, (_, n) =>
    html("span", "", n ? duration(n * step) : "0"),
  );
  $(".axis", panel).replaceChildren(...ticks);
  $("tbody", panel).replaceChildren(...requests.map((request) => row(request, step * TICKS)));
}

// Rows hold still under the mouse, so that their tips can be read and their ids copied.
$("tbody", panel).onpointerenter = () => panel.classList.add("is-paused");
$("tbody", panel).onpointerleave = () => panel.classList.remove("is-paused");
