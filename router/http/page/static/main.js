// Polls the router, and shows the cluster.

import { Refusal, call, keepKey, storedKey } from "./api.js";
import { chart } from "./charts.js";
import { $, setText } from "./dom.js";
import { offerImages } from "./images.js";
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

/** Says what is wrong, if anything. `refusal` is the router's reason for not serving, or is empty. */
function describeTrouble(refusal, workers) {
  const silent = workers.filter(({ state }) => state === "unreachable").map(({ id }) => id);
  const sentences = [];
  if (silent.length === 1) sentences.push(`The worker ${silent[0]} does not answer.`);
  if (silent.length > 1) sentences.push(`The workers ${silent.join(", ")} do not answer.`);
  if (refusal) sentences.push(`Requests cannot be served: ${refusal}.`);
  return sentences.join(" ");
}

async function refresh() {
  const polledAt = performance.now();
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const [models, info, text, refusal] = await Promise.all([
    call("v1/models", { signal }).then((response) => response.json()),
    call("cluster_info", { signal }).then((response) => response.json()),
    call("metrics", { signal }).then((response) => response.text()),
    call("health", { signal }).then(() => "", (error) => (error instanceof Refusal ? error.message : Promise.reject(error))),
  ]);
  const reading = new Reading(text, performance.now() / 1000);
  showState(refusal && info.state === "serving" ? "not serving" : info.state, describeTrouble(refusal, info.workers));
  clearPassedError(polledAt, !refusal && info.state === "serving");
  setText($("model"), reading.samples("weights_info")[0].labels.model_name);
  setText($("weights"), `weights ${info.weights_version}`);
  offerImages(models.data[0].takes_images && models.data[0].has_chat_template);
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
