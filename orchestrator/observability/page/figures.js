// The row of headline figures.

import { $, count, duration, html, median, percent, sum } from "./dom.js";

function figure(title, text, note) {
  const [value, unit = ""] = text.split(" ");
  return html(
    "div",
    "figure",
    html("h2", "", title),
    html("strong", "", value, html("small", "", unit)),
    html("span", "note", note),
  );
}

export function showFigures({ now, open, waiting, history, requests }) {
  const total = (key, seconds) =>
    sum(
      history.filter((s) => s.end > now - seconds),
      (s) => s[key],
    );
  const typical = (key) => duration(median(requests.map((request) => request[key])));
  const rate = total("output_tokens", 10) / (total("seconds", 10) || 1);
  const share = (part, whole) => percent(total(part, 300), total(whole, 300));
  $("#figures").replaceChildren(
    figure("Open requests", count(open), `${count(waiting)} waiting in the router`),
    figure("Output", `${count(rate)} tokens/s`, "last 10 seconds"),
    figure("First token", typical("ttft"), "median of recent requests"),
    figure("Token gap", typical("mean_gap"), "median of recent requests"),
    figure("Within targets", share("in_target", "judged"), "of requests, last 5 min"),
    figure("Cache hits", share("cached_tokens", "prompt_tokens"), "of prompt tokens, last 5 min"),
  );
}
