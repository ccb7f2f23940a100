// Polls the router, and shows the cluster and its workers.

import { Refusal, call, keepKey, storedKey } from "./api.js";
import { chart } from "./charts.js";
import { $, bytes, count, html, percent, track } from "./dom.js";
import { Reading } from "./metrics.js";
import "./prompt.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 15000;
const TONES = { serving: "good", ready: "good", unreachable: "bad", locked: "bad" };

const toneOf = (state) => TONES[state] ?? "queue";

function workerCard(worker) {
  const { id, role, state, blocks, blocks_in_use: used, restarts } = worker;
  const own = role === "context"
    ? { "Tokens read": count(worker.prompt_tokens_computed), "From cache": count(worker.prompt_tokens_cached) }
    : { Tokens: count(worker.tokens_generated), "KV received": bytes(worker.kv_bytes_received) };
  const figures = { Running: count(worker.running), Waiting: count(worker.waiting), ...own };
  const place = [role, worker.address, worker.pid && `pid ${worker.pid}`, restarts && `restarts: ${restarts}`];
  const pool = blocks ? `${percent(used / blocks)} of ${blocks.toLocaleString("en")}` : count(used);
  return html("article", { class: "card worker", "data-tone": role },
    html("div", { class: "title" }, html("h3", {}, id), html("span", { class: "state", "data-tone": toneOf(state) }, state)),
    html("p", { class: "quiet" }, place.filter(Boolean).join(" · ")),
    html("dl", {}, ...Object.entries(figures).map(([name, text]) => html("div", {}, html("dt", {}, name), html("dd", {}, text)))),
    track(0, blocks ? used / blocks : 0),
    html("p", { class: "quiet" }, `${pool} KV blocks in use`));
}

function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text; // or a screen reader would repeat it
}

function showState(state, trouble = "") {
  setText("state", state);
  setText("trouble", trouble);
  $("state").dataset.tone = toneOf(state);
  $("trouble").hidden = !trouble;
  $("unlock").hidden = state !== "locked";
  document.querySelector("main").hidden = state === "locked";
  document.querySelector("main").classList.toggle("stale", state === "unreachable");
}

async function refresh() {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const [info, text] = await Promise.all([
    call("cluster_info", { signal }).then((response) => response.json()),
    call("metrics", { signal }).then((response) => response.text()),
  ]);
  const reading = new Reading(text, performance.now() / 1000);
  showState(info.state);
  setText("model", reading.samples("weights_info")[0].labels.model_name);
  setText("weights", `weights ${info.weights_version}`);
  $("workers").replaceChildren(...info.workers.map(workerCard));
  chart(reading);
}

function keyEntered() {
  showState("locked", storedKey() ? "The router refused that key." : "");
  $("key").focus();
  return new Promise((resolve) => {
    $("unlock").onsubmit = (event) => {
      event.preventDefault();
      keepKey($("key").value.trim());
      $("key").value = "";
      resolve();
    };
  });
}

for (;;) {
  try {
    await refresh();
  } catch (error) {
    if (error.status === 401) {
      await keyEntered();
      continue;
    }
    showState("unreachable", error instanceof Refusal ? error.message : "The router does not answer. Trying again.");
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
