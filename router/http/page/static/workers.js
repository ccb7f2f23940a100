// A card for each worker. A card lasts as long as its worker, so its text can be selected.

import { $, bytes, count, html, percent, setText, track } from "./dom.js";

const TONES = { serving: "good", ready: "good" };
for (const state of ["unreachable", "locked", "failed", "restarting", "not serving"]) TONES[state] = "bad";

export function showBadge(badge, state) {
  setText(badge, state);
  badge.dataset.tone = TONES[state] ?? "queue";
}

function statsOf(worker) {
  const own = worker.role === "context"
    ? { "Tokens read": count(worker.prompt_tokens_computed), "From cache": count(worker.prompt_tokens_cached) }
    : { Tokens: count(worker.tokens_generated), "KV received": bytes(worker.kv_bytes_received) };
  return Object.entries({ Running: count(worker.running), Waiting: count(worker.waiting), ...own });
}

class Card {
  constructor(worker) {
    this.badge = html("span", { class: "state" });
    this.place = html("p", { class: "quiet" });
    this.values = statsOf(worker).map(() => html("dd", {}));
    this.bar = track(0, 0);
    this.pool = html("p", { class: "quiet" });
    this.node = html("article", { class: "card worker", "data-tone": worker.role },
      html("div", { class: "title" }, html("h3", {}, worker.id), this.badge),
      this.place,
      html("dl", {}, ...statsOf(worker).map(([name], i) => html("div", {}, html("dt", {}, name), this.values[i]))),
      this.bar,
      this.pool);
  }

  show(worker) {
    const { role, state, address, pid, blocks, blocks_in_use: used, restarts } = worker;
    showBadge(this.badge, state === "starting" && restarts ? "restarting" : state);
    setText(this.place, [role, address, pid && `pid ${pid}`, restarts && `restarts: ${restarts}`].filter(Boolean).join(" · "));
    statsOf(worker).forEach(([, text], i) => setText(this.values[i], text));
    this.bar.firstChild.style.width = `${blocks ? (100 * used) / blocks : 0}%`;
    setText(this.pool, `${blocks ? `${percent(used / blocks)} of ${blocks.toLocaleString("en")}` : count(used)} KV blocks in use`);
  }
}

let cards = new Map(); // by id

export function showWorkers(workers) {
  const before = cards;
  cards = new Map(workers.map((worker) => [worker.id, before.get(worker.id) ?? new Card(worker)]));
  for (const [id, card] of before) if (!cards.has(id)) card.node.remove();
  workers.forEach((worker, i) => {
    const card = cards.get(worker.id);
    card.show(worker);
    if ($("workers").children[i] !== card.node) $("workers").insertBefore(card.node, $("workers").children[i] ?? null);
  });
}

/** Marks every worker's state as unknown, for as long as the router does not answer. */
export function doubtWorkers() {
  for (const card of cards.values()) showBadge(card.badge, "unknown");
}
