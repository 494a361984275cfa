// Latency and throughput over the last minutes.

import { $, count, duration, html, roundStep, svg } from "./dom.js";

const LEFT = 48,
  TOP = 6,
  BOTTOM = 20; // pixels around the plotted area
const ROWS = 3,
  COLUMNS = 4;
const LONGEST_BRIDGE = 20; // seconds without a value that a line is drawn across

class Plot {
  /** `series` maps each name to what reads it from a slot. The first is the main one. */
  constructor(selector, series, format, leastTop) {
    this.figure = $(selector);
    this.canvas = $("svg", this.figure);
    this.series = Object.entries(series);
    this.format = format;
    this.leastTop = leastTop;
    this.pointer = null;
    const point = (x) => {
      this.pointer = x;
      this.draw();
    };
    const { canvas } = this;
    canvas.onpointermove = (event) => point(event.clientX - canvas.getBoundingClientRect().left);
    canvas.onpointerleave = () => point(null);
    new ResizeObserver(() => this.slots && this.draw()).observe(this.figure);
  }

  show({ now, history }, target) {
    const [, readMain] = this.series[0];
    const busy = history.find((slot) => slot.output_tokens);
    this.now = history.at(-1)?.end ?? now;
    const age = this.now - (busy?.end ?? this.now);
    this.span = [60, 120, 180].find((seconds) => age <= seconds) ?? 300;
    this.slots = history.filter((s) => readMain(s) != null && s.end >= this.now - this.span);
    this.target = target;
    this.draw();
  }

  draw() {
    const { width, height } = this.canvas.getBoundingClientRect();
    const values = this.slots.flatMap((slot) => this.series.map(([, read]) => read(slot)));
    const highest = Math.max(this.leastTop, ...values);
    // A target far above the values would flatten them.
    const target = this.target && this.target < 3 * highest ? this.target : 0;
    const step = roundStep(Math.max(highest, target), ROWS);
    this.x = (time) => width - ((width - LEFT) * (this.now - time)) / this.span;
    this.y = (value) => height - BOTTOM - ((height - BOTTOM - TOP) * value) / (step * ROWS);

    const chosen = this.chosenSlot();
    this.canvas.replaceChildren(
      ...this.axes(step, height),
      ...this.runs().flatMap((run) => this.curves(run)),
      ...(target ? this.targetLine(target) : []),
      ...(chosen ? this.cursor(chosen) : []),
    );
    const keys = this.series.map(([name, read], index) =>
      html(
        "span",
        index ? "key faint" : "key",
        name,
        html("b", "", this.format(chosen && read(chosen))),
      ),
    );
    $(".legend", this.figure).replaceChildren(...keys);
  }

  chosenSlot() {
    if (this.pointer === null) return this.slots.at(-1);
    const distance = (slot) => Math.abs(this.x(slot.end) - this.pointer);
    return this.slots.toSorted((a, b) => distance(a) - distance(b))[0];
  }

  across(className, value) {
    const y = this.y(value);
    return svg("line", { class: className, x1: LEFT, x2: this.x(this.now), y1: y, y2: y });
  }

  *axes(step, height) {
    for (let row = 0; row <= ROWS; row++) {
      const place = { x: LEFT - 8, y: this.y(row * step) + 4, "text-anchor": "end" };
      yield this.across("grid", row * step);
      yield svg("text", place, row ? this.format(row * step) : "0");
    }
    for (let column = 0; column < COLUMNS; column++) {
      const ago = (this.span * column) / COLUMNS;
      const place = {
        x: this.x(this.now - ago),
        y: height - 2,
        "text-anchor": ago ? "middle" : "end",
      };
      yield svg("text", place, ago ? `−${ago} s` : "now");
    }
  }

  /** The slots, split wherever there was a long silence. */
  runs() {
    const runs = [];
    this.slots.forEach((slot, index) => {
      if (!index || slot.end - this.slots[index - 1].end > LONGEST_BRIDGE) runs.push([]);
      runs.at(-1).push(slot);
    });
    return runs;
  }

  curves(run) {
    const path = (read) =>
      `M${run.map((slot) => `${this.x(slot.end)},${this.y(read(slot))}`).join("L")}`;
    const floor = `V${this.y(0)}H${this.x(run[0].end)}Z`;
    return [
      svg("path", { class: "area", d: path(this.series[0][1]) + floor }),
      ...this.series.map(([, read], i) =>
        svg("path", { class: i ? "line faint" : "line", d: path(read) }),
      ),
      ...(run.length === 1 ? [this.dot(run[0])] : []),
    ];
  }

  targetLine(target) {
    return [
      this.across("target", target),
      svg("text", { x: LEFT + 2, y: this.y(target) - 4 }, "target"),
    ];
  }

  dot(slot) {
    return svg("circle", { cx: this.x(slot.end), cy: this.y(this.series[0][1](slot)), r: 4 });
  }

  cursor(slot) {
    const x = this.x(slot.end);
    const line = svg("line", { class: "cursor", x1: x, x2: x, y1: TOP, y2: this.y(0) });
    return this.pointer === null ? [this.dot(slot)] : [line, this.dot(slot)];
  }
}

const spread = (key) => ({ p50: (slot) => slot[key]?.p50, p99: (slot) => slot[key]?.p99 });
const ttft = new Plot("#ttft-plot", spread("ttft"), duration, 0.03);
const gap = new Plot("#gap-plot", spread("gap"), duration, 0.003);
const rate = new Plot(
  "#rate-plot",
  { output: (slot) => slot.output_tokens / slot.seconds },
  count,
  12,
);

export function showPlots(overview) {
  const latest = overview.requests[0];
  ttft.show(overview); // its target differs with each prompt's length
  gap.show(overview, latest?.gap_target);
  rate.show(overview);
}
