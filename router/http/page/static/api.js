// Calls to the router. The key lasts as long as the tab, and travels only in a header.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const keepKey = (key) => sessionStorage.setItem("baton-key", key);
export const storedKey = () => sessionStorage.getItem("baton-key");

export async function call(path, options = {}) {
  const headers = { "content-type": "application/json", "x-baton-page": "1" }; // behind a proxy, its origin looks foreign
  if (storedKey()) headers.authorization = `Bearer ${storedKey()}`;
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `The router answered ${response.status}.`);
}

/** The chunks of a streamed reply. */
export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new TypeError("The stream has no end."); // as `read` does when the connection breaks
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error.type === "invalid_request_error" ? 400 : 500, chunk.error.message);
      yield chunk;
    }
  }
}
