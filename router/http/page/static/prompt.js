// The box that tries a prompt, and shows where its time went.

import { call, chunks } from "./api.js";
import { $, html, seconds, track } from "./dom.js";

let running = null; // the open request's AbortController

function tell(text, failed = false) {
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

async function ask(signal) {
  const body = JSON.stringify({
    prompt: $("prompt").value,
    max_tokens: $("max-tokens").valueAsNumber,
    temperature: $("temperature").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
    return_timeline: true,
  });
  const sent = performance.now();
  let firstToken;
  for await (const { choices, usage, timeline } of chunks(await call("v1/completions", { method: "POST", body, signal }))) {
    firstToken ??= seconds((performance.now() - sent) / 1000);
    $("reply").append(...choices.map((choice) => choice.text));
    $("answer").scrollTop = $("answer").scrollHeight;
    if (timeline) showTimeline(timeline);
    if (usage) {
      const prompt = `${usage.prompt_tokens} prompt tokens (${usage.prompt_tokens_details.cached_tokens} cached)`;
      tell(`${prompt} · ${usage.completion_tokens} generated · first token after ${firstToken}`);
    } else tell(`First token after ${firstToken}`);
  }
}

$("send").addEventListener("click", (event) => {
  if (!running) return;
  event.preventDefault();
  running.abort();
});

$("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  running = new AbortController();
  $("send").textContent = "Stop";
  $("asked").textContent = $("prompt").value;
  $("reply").textContent = "";
  showTimeline([]);
  tell("Waiting for the first token");
  try {
    await ask(running.signal);
  } catch (error) {
    if (running.signal.aborted) tell("Stopped.");
    else tell(error instanceof TypeError ? "The router does not answer." : error.message, true);
  }
  running = null;
  $("send").textContent = "Send";
});

$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("ask").requestSubmit();
});
