// The box that tries a prompt, and shows where its time went.

import { Refusal, call, chunks } from "./api.js";
import { $, html, seconds, track } from "./dom.js";
import { imageParts } from "./images.js";

const NO_ROUTER = "The router does not answer.";
const ENDINGS = { stop: "the model ended its reply", length: "cut off at the token limit", abort: "aborted by the cluster" };

let running = null; // the open request's AbortController
let passingError = null; // the error on show, if the cluster or the key caused it, so that it may go away

function tell(text, failed = false) {
  passingError = null;
  $("outcome").textContent = text;
  $("outcome").className = failed ? "trouble" : "quiet";
}

function showTimeline(spans) {
  const whole = spans.at(-1)?.end_s;
  $("timeline").hidden = !spans.length;
  $("timeline").replaceChildren(
    ...spans.map(({ stage, worker, start_s, end_s }) =>
      html("li", { "data-tone": stage },
        html("b", {}, stage),
        html("span", { class: "quiet" }, worker || "router"),
        track(start_s / whole, (end_s - start_s) / whole),
        html("span", {}, seconds(end_s - start_s)))),
  );
}

function showError(error) {
  tell(error instanceof TypeError ? NO_ROUTER : error.message, true);
  const isOfThePrompt = error instanceof Refusal && error.status === 400;
  if (!isOfThePrompt) passingError = { error, shownAt: performance.now() };
}

/** Clears an error that has passed. The router has answered a poll that began at `polledAt`. */
export function clearPassedError(polledAt, isServing) {
  if (!passingError || polledAt < passingError.shownAt) return;
  const { error } = passingError;
  if (error instanceof TypeError) tell("The router is back.");
  else if (isServing) tell(`The cluster is serving now. Earlier: ${error.message}`);
}

/** Returns the path and the options of the call. A chat model gets a chat, because it often ends raw text at once. */
async function request(signal) {
  const [model] = (await (await call("v1/models", { signal })).json()).data;
  const text = $("prompt").value;
  const images = await imageParts();
  const content = images.length ? [...images, { type: "text", text }] : text;
  const body = JSON.stringify({
    ...(model.has_chat_template ? { messages: [{ role: "user", content }] } : { prompt: text }),
    max_tokens: $("max-tokens").valueAsNumber,
    temperature: $("temperature").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
    return_timeline: true,
  });
  $("asked").textContent = model.has_chat_template ? "" : text;
  return [model.has_chat_template ? "v1/chat/completions" : "v1/completions", { method: "POST", body, signal }];
}

function append({ text, delta }) {
  const box = $("answer");
  const following = box.scrollHeight - box.scrollTop - box.clientHeight < 4;
  $("thoughts").append(delta?.reasoning_content ?? "");
  $("reply").append(text ?? delta.content ?? "");
  if (following) box.scrollTop = box.scrollHeight;
}

async function ask(signal) {
  let figures = [];
  let ending;
  try {
    const sending = await request(signal);
    const sent = performance.now();
    const elapsed = () => seconds((performance.now() - sent) / 1000);
    let firstToken;
    for await (const { choices, usage, timeline } of chunks(await call(...sending))) {
      firstToken ??= elapsed();
      choices.forEach(append);
      ending ??= ENDINGS[choices[0]?.finish_reason];
      if (timeline) showTimeline(timeline);
      const cached = timeline ? ` (${usage.prompt_tokens_details.cached_tokens} cached)` : "";
      figures = [
        `${usage.prompt_tokens} prompt tokens${cached}`,
        `${usage.completion_tokens} generated in ${elapsed()}`,
        `first token after ${firstToken}`,
      ];
      tell([...figures, ending ?? []].flat().join(" · "));
    }
  } catch (error) {
    if (signal.aborted) return tell([...figures, "stopped by you"].join(" · "));
    showError(error);
    // The mark outlasts the error, since the reply stays incomplete.
    $("cut-off").hidden = !figures.length || Boolean(ending);
  }
}

function setRunning(controller) {
  running = controller;
  const [usable, other] = running ? [$("stop"), $("send")] : [$("send"), $("stop")];
  usable.disabled = false;
  if (document.activeElement === other) usable.focus({ preventScroll: true }); // a disabled button would lose it
  other.disabled = true;
}

// The focus moves between the two, so a key that is held down would press them in turn.
for (const id of ["send", "stop"]) {
  $(id).addEventListener("keydown", (event) => {
    if (event.repeat && event.key === "Enter") event.preventDefault();
  });
}

$("stop").addEventListener("click", () => running?.abort());

$("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  setRunning(new AbortController());
  for (const id of ["asked", "thoughts", "reply"]) $(id).textContent = "";
  $("cut-off").hidden = true;
  showTimeline([]);
  tell("Waiting for the first token");
  const scrolledTo = window.scrollY;
  await ask(running.signal);
  setRunning(null);
  if (window.scrollY === scrolledTo) $("try").scrollIntoView({ block: "nearest" });
});

$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("ask").requestSubmit();
});
