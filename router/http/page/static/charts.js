// Figures over time. The history is this tab's own: the router keeps none.

import { $, bytes, count, html, percent, seconds, svg } from "./dom.js";

const WINDOW_S = 10; // rates and percentiles cover this long
const SPANS_S = [30, 60, 120, 300];
const MARGIN = { left: 50, right: 4, top: 6, bottom: 16 };

const rate = (name) => (now, then) => now.rate(name, then);
const pool = (role) => (now) => now.sum("kv_blocks_in_use", role) / now.sum("kv_blocks", role);
const percentiles = (name) => [
  ["median", "good", (now, then) => now.quantile(name, 0.5, then)],
  ["95th percentile", "transfer", (now, then) => now.quantile(name, 0.95, then)],
];
const hits = (now, then) => now.growth("prefix_cache_hits_total", then) / now.growth("prefix_cache_queries_total", then);

const CHARTS = [
  ["Requests", count, [
    ["context", "context", (now) => now.sum("num_requests_running", "context")],
    ["generation", "generation", (now) => now.sum("num_requests_running", "generation")],
    ["waiting", "queue", (now) => now.sum("num_requests_waiting") + now.sum("num_requests_queued")],
  ]],
  ["Tokens a second", count, [
    ["prompt", "context", rate("prompt_tokens_total")],
    ["generated", "generation", rate("generation_tokens_total")],
  ]],
  ["KV cache", percent, [
    ["context", "context", pool("context")],
    ["generation", "generation", pool("generation")],
  ]],
  ["Prefix cache", percent, [["of prompt tokens found", "good", hits]]],
  ["Time to first token", seconds, percentiles("time_to_first_token_seconds")],
  ["Time between tokens", seconds, percentiles("inter_token_latency_seconds")],
  ["KV handed off", bytes, [["a second", "transfer", rate("kv_transfer_bytes_total")]]],
  ["Errors a second", count, [
    ["refused", "queue", rate("request_refusals_total")],
    ["not finished", "bad", rate("request_failure_total")],
  ]],
];

class Chart {
  #points = []; // each a time, and a value for every line

  constructor(title, format, lines) {
    Object.assign(this, { format, lines });
    this.legend = html("div", { class: "legend" });
    this.plot = svg("svg", { role: "img", "aria-label": `${title}, over time` });
    $("charts").append(html("div", { class: "card chart" }, html("h3", {}, title), this.legend, this.plot));
    new ResizeObserver(() => this.draw()).observe(this.plot);
  }

  add(now, then) {
    const values = this.lines.map(([, , read]) => read(now, then));
    this.#points = [...this.#points, { time: now.time, values }].filter(({ time }) => now.time - time <= SPANS_S.at(-1));
    this.legend.replaceChildren(
      ...this.lines.map(([name, tone], i) =>
        html("span", { "data-tone": tone }, html("b", {}, this.format(values[i])), ` ${name}`)),
    );
    this.draw();
  }

  draw() {
    const points = this.#points;
    if (!points.length) return;
    const [right, bottom] = [this.plot.clientWidth - MARGIN.right, this.plot.clientHeight - MARGIN.bottom];
    const end = points.at(-1).time;
    const span = SPANS_S.find((each) => each >= end - points[0].time);
    const top = roundUp(Math.max(0, ...points.flatMap(({ values }) => values.filter(Number.isFinite))));
    const x = (time) => right - ((right - MARGIN.left) * (end - time)) / span;
    const y = (value) => bottom - ((bottom - MARGIN.top) * value) / top;
    const label = (at, height, anchor, text) => svg("text", { x: at, y: height, "text-anchor": anchor }, text);
    const path = (i) => points.map(({ time, values }, at) => {
      if (!Number.isFinite(values[i])) return "";
      const joined = Number.isFinite(points[at - 1]?.values[i]) && time - points[at - 1].time < WINDOW_S;
      return `${joined ? "L" : "M"}${x(time).toFixed(1)} ${y(values[i]).toFixed(1)}h0`; // h0 makes a lone point a dot
    }).join("");
    this.plot.replaceChildren(
      ...[0, top / 2, top].flatMap((value) => [
        svg("path", { class: "grid", d: `M${MARGIN.left} ${y(value)}H${right}` }),
        label(MARGIN.left - 6, y(value) + 3, "end", value ? this.format(value) : "0"),
      ]),
      label(MARGIN.left, bottom + 14, "start", span < 60 ? `${span} s ago` : `${span / 60} min ago`),
      label(right, bottom + 14, "end", "now"),
      ...this.lines.map(([, tone], i) => svg("path", { class: "line", "data-tone": tone, d: path(i) })),
    );
  }
}

function roundUp(value) {
  if (!value) return 1;
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= value) ?? 10);
}

const charts = CHARTS.map((each) => new Chart(...each));
const recent = [];

export function chart(reading) {
  recent.push(reading.follow(recent.at(-1)));
  while (recent.length > 2 && reading.time - recent[0].time > WINDOW_S) recent.shift();
  for (const each of charts) each.add(reading, recent[0]);
}
