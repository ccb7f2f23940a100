// Polls the router, and shows the cluster.

import { Refusal, call, keepKey, storedKey } from "./api.js";
import { chart } from "./charts.js";
import { $, setText } from "./dom.js";
import { Reading } from "./metrics.js";
import { clearPassedError } from "./prompt.js";
import { doubtWorkers, showBadge, showWorkers } from "./workers.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 15000;

function showState(state, trouble = "") {
  showBadge($("state"), state);
  setText($("trouble"), trouble);
  $("trouble").hidden = !trouble;
  const hasUnlocked = state !== "locked" && $("unlock").contains(document.activeElement);
  $("unlock").hidden = state !== "locked";
  document.querySelector("main").hidden = state === "locked";
  if (hasUnlocked) $("prompt").focus();
  document.querySelector("main").classList.toggle("stale", state === "unreachable");
}

async function refresh() {
  const polledAt = performance.now();
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const [info, text, trouble] = await Promise.all([
    call("cluster_info", { signal }).then((response) => response.json()),
    call("metrics", { signal }).then((response) => response.text()),
    call("health", { signal }).then(() => "", (error) => (error instanceof Refusal ? error.message : Promise.reject(error))),
  ]);
  const reading = new Reading(text, performance.now() / 1000);
  showState(trouble && info.state === "serving" ? "not serving" : info.state, trouble && `Requests cannot be served: ${trouble}.`);
  clearPassedError(polledAt, !trouble && info.state === "serving");
  setText($("model"), reading.samples("weights_info")[0].labels.model_name);
  setText($("weights"), `weights ${info.weights_version}`);
  showWorkers(info.workers);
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
    doubtWorkers();
    showState("unreachable", error instanceof Refusal ? error.message : "The router does not answer. Trying again.");
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
