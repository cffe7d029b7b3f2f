"use strict";
// Calls the server, and turns each failure into a plain sentence.

const WRONG_KEY = "The API key is wrong.";
const STRANGE_REPLY = "The reply is not loopserve's. A proxy or a login page may be in the way.";
const BROKEN_OFF = "The connection ended before the answer did.";
// The routes lie below the page, also where a proxy shows it at /llm and not at /llm/.
const BASE = location.origin + location.pathname.replace(/\/?$/, "/");

// An error whose message is written for the user. `detail` is the server's text, for someone who looks for the cause.
class Problem extends Error {
  constructor(message, detail) {
    super(message);
    this.detail = detail;
  }
}

// `error` is in OpenAI's format. One that arrives within a stream has no status.
function explainError({ code }, status, body) {
  if (code === "context_length_exceeded" || status === 413) {
    const limit = `too long for this model, which holds ${count(model.max_model_len, "token")}`;
    return body.messages?.length > 1
      ? `The conversation is ${limit}. Shorten the message, or start a new chat.`
      : `The prompt is ${limit}. Shorten it.`;
  }
  if (code === "reply_too_large") return "Max tokens is more than this server allows. Lower it.";
  if (code === "model_not_found") return "The server has just changed its model. Run it again.";
  if (status === 403) return "The server does not take calls from a page at this address.";
  if (status === 429) return "The server is busy. Try again in a moment.";
  if (status === 503) return "The server cannot run its model at present. Try again later.";
  if (status < 500) return "The server cannot take this prompt with these settings.";
  return "The server could not finish the answer. Try again.";
}

async function ask(path, body, signal) {
  const headers = { "content-type": "application/json" }, key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Problem(`${WRONG_KEY} A key has only ASCII letters, digits and punctuation.`);
  if (key) headers.authorization = `Bearer ${key}`;
  const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal, cache: "no-store" };
  const response = await fetch(BASE + path, request).catch(() => {
    throw new Problem("The server cannot be reached. Check that it is running, and try again.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-row").hidden = false;
    $("key").focus();
    throw new Problem(key ? WRONG_KEY : "This server needs its API key. Enter it above.");
  }
  const error = (await response.json().catch(() => null))?.error;
  if (typeof error?.message === "string") throw new Problem(explainError(error, response.status, body), error.message);
  const status = `${response.status} ${response.statusText}`.trim();
  throw new Problem(`A proxy or the server answered ${status}. The server may be down or still starting.`);
}

// Returns once the server has accepted the call. The result yields the stream's choices.
async function openStream(path, body, signal) {
  const response = await ask(path, { ...body, stream: true }, signal);
  if (!response.headers.get("content-type")?.startsWith("text/event-stream")) throw new Problem(STRANGE_REPLY);
  return readChoices(response.body.pipeThrough(new TextDecoderStream()).getReader(), body);
}

async function* readChoices(reader, body) {
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Problem(BROKEN_OFF);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter(each => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const { error, choices } = JSON.parse(data);
      if (error) throw new Problem(explainError(error, undefined, body), error.message);
      yield* choices;
    }
  }
}
