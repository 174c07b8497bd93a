// Calls the server, and turns each way that a call can fail into a sentence for the user.
"use strict";

// The API key is missing, malformed or wrong.
class KeyError extends Error {}
// The server is down, or can't take requests at the moment.
class UnavailableError extends Error {}

const apiKey = () => $("key").value.trim();

// `body` is JSON text. Without one, the request is a GET.
async function call(path, signal, body) {
  const key = apiKey();
  if (!/^[!-~]*$/.test(key)) throw new KeyError("An API key can only have ASCII letters, digits and punctuation, with no spaces.");
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) throw new KeyError(key ? "The API key is wrong." : "This server needs an API key.");
  // A proxy's error page is not JSON.
  const message = (await response.json().catch(() => null))?.error?.message;
  throw new (response.status > 500 ? UnavailableError : Error)(message ?? `The request failed with HTTP status ${response.status}.`);
}

async function getJson(path, signal) {
  return parse(await (await call(path, signal)).text().catch(unreachable));
}

// Yields a stream's events, and throws if it ends in any way but [DONE].
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new UnavailableError("The connection to the server was lost.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter(each => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = parse(line.slice(6));
      if (event.error) throw new Error(`The server reported an error: ${event.error.message}`);
      yield event;
    }
  }
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    throw new Error("The server sent something that this page can't read.");
  }
}

function unreachable() {
  throw new UnavailableError("The server can't be reached. Check that it is running.");
}
