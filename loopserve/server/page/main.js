"use strict";
const $ = id => document.getElementById(id);
const LEGEND_STEPS = 8;
const LIKELIEST = 3;  // tokens to show for each loop
const MOST_LOGPROBS = 2 ** 20;  // that the page holds, however many the server allows
const WRONG_KEY = "The API key is wrong.";
const STRANGE_REPLY = "The reply is not loopserve's. A proxy or a login page may be in the way.";
const NOT_A_SUM = "The demo cannot do this one, so its answer means nothing. Try a sum such as 96 + 149 - 30.";
const TYPED_SUM = /^\s*(?:what\s*(?:is|['\u2019]s)\s*)?(\d+(?:\s*[-+]\s*\d+){1,5})[\s=?]*$/i;
const BROKEN_OFF = "The connection ended before the answer did.";

let model = null, running = null, answer = null;
const edited = new Set();  // the controls that the user has changed since the last run

// An error whose message is written for the user.
class Problem extends Error {}

const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const isDemo = () => model?.id === "demo";

// Whether the demo was trained on sums like this one. It gives digits for any prompt, which look like an answer.
function suitsDemo(prompt) {
  const sum = prompt.length <= 200 && TYPED_SUM.exec(prompt.replace(/[\u2212\u2013]/g, "-"))?.[1];
  let total = 0;
  const isKnown = term => /^[-+]?(0|[1-9]\d{0,2})$/.test(term) && (total += Number(term)) >= 0;
  return Boolean(sum) && sum.replace(/\s/g, "").split(/(?=[-+])/).every(isKnown);
}

// Talking to the server

async function ask(path, body, signal) {
  const headers = { "content-type": "application/json" }, key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Problem(`${WRONG_KEY} A key has only ASCII letters, digits and punctuation.`);
  if (key) headers.authorization = `Bearer ${key}`;
  const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal, cache: "no-store" };
  const response = await fetch(path, request).catch(() => {
    throw new Problem("The server cannot be reached. Check that it is running, and try again.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-row").hidden = false;
    $("key").focus();
    throw new Problem(key ? WRONG_KEY : "This server needs its API key. Enter it above.");
  }
  const message = (await response.json().catch(() => null))?.error?.message;
  if (typeof message === "string") throw new Problem(`The server says: ${message}`);
  const status = `${response.status} ${response.statusText}`.trim();
  throw new Problem(`A proxy or the server answered ${status}. The server may be down or still starting.`);
}

async function* choices(response) {
  if (!response.headers.get("content-type")?.startsWith("text/event-stream")) throw new Problem(STRANGE_REPLY);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Problem(BROKEN_OFF);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter(each => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Problem(chunk.error.message ?? STRANGE_REPLY);
      yield* chunk.choices;
    }
  }
}

// The model and its controls

// Every run asks again, since the server may have restarted with another model.
async function loadModel(signal) {
  const { created, ...card } = (await (await ask("v1/models", undefined, signal)).json()).data[0];
  if (JSON.stringify(card) === JSON.stringify(model)) return;
  if (model) $("notice").textContent = `The server has changed its model, and now runs ${card.id}.`;
  model = card;
  const note = ": it only adds and subtracts 2 to 6 whole numbers below 1000, and cannot go below 0";
  $("model").textContent = model.id + (isDemo() ? note : "");
  if (!running) $("summary").textContent = `${isDemo() ? "" : "Ctrl+"}Enter also runs it.`;
  if (isDemo() && !$("prompt").value) $("prompt").value = "731 + 208 - 654 + 99 - 17 =";
  showControls();
  showLegend();
}

function showControls() {
  const names = model.num_loops > 1 ? [...new Set([model.exit_rule, ...model.exit_rules ?? []])] : ["none"];
  const before = $("rule").value, keepsRule = edited.has("rule") && names.includes(before);
  $("rule").replaceChildren(...names.map(name => new Option(RULES[name].name, name)));
  if (keepsRule) $("rule").value = before;
  $("rule").disabled = names.length === 1;
  showRule(edited.has("threshold") && (!before || before === $("rule").value));
  if (!edited.has("chat") || !model.has_chat_template) $("chat").checked = model.has_chat_template && !isDemo();
  $("chat").disabled = !model.has_chat_template;
  $("chat-help").textContent = model.has_chat_template
    ? "On, the model replies to the prompt as a message. Off, it continues the text."
    : "This model has no chat template, so it continues the text.";
}

function showRule(keepsThreshold) {
  const rule = RULES[$("rule").value], slider = $("threshold"), isOwn = $("rule").value === model.exit_rule;
  Object.assign(slider, { max: rule.max, step: rule.step, disabled: !rule.signal });
  if (!keepsThreshold) slider.value = isOwn ? model.exit_threshold : rule.start;
  $("rule-help").textContent = rule.signal ? `Its signal is ${rule.signal}.` : "";
  const never = "off" in rule ? ` At ${rule.off} they run every loop.` : "";
  $("threshold-help").textContent = rule.signal
    ? `${rule.rising ? "Lower" : "Higher"} lets tokens leave the loop sooner, which is faster.${never}`
    : `This model has no early exit${$("rule").disabled ? ", so there is nothing to set" : " of its own. Choose a rule"}.`;
  showThreshold();
}

function showThreshold() {
  const isSet = !$("threshold").disabled, digits = $("threshold").step.length - "0.".length;
  $("shown").textContent = isSet ? $("threshold").valueAsNumber.toFixed(digits) : "off";
}

// The run's rule and threshold, and how many likeliest tokens fit the budget. Below 0, not even the drawn one does.
function exitSettings(maxTokens) {
  const name = $("rule").value, rule = RULES[name], slid = $("threshold").valueAsNumber, maxLoops = model.num_loops;
  // The slider rounds the model's default, so at that position the exact one is used.
  const isDefault = name === model.exit_rule && Math.abs(slid - model.exit_threshold) < rule.step / 2;
  const budget = Math.min(model.max_logprobs_per_call ?? 0, MOST_LOGPROBS);
  const forEachToken = budget / Math.min(maxTokens, model.max_model_len ?? Infinity) - 1;  // one is the answer's own
  const top = Math.min(LIKELIEST, Math.floor(forEachToken / maxLoops) - 1);
  return { name, rule, threshold: isDefault ? model.exit_threshold : slid, maxLoops, top };
}

// Loop numbers from the first to the last, few enough for a legend or an axis.
function spreadLoops(loops) {
  const steps = Math.min(loops, LEGEND_STEPS), gap = (loops - 1) / Math.max(steps - 1, 1);
  return Array.from({ length: steps }, (_, step) => 1 + Math.round(step * gap));
}

function showLegend() {
  const loops = model.num_loops, depths = spreadLoops(loops);
  $("legend").replaceChildren("Loops behind each token:", ...depths.map(depth => swatch(depth, depth)));
  $("legend-help").textContent = loops === 1
    ? "This model does not loop, so all tokens have one colour."
    : "A loop is one pass through the model's layers. The first token comes from the prompt, which runs them all.";
}

// From pale yellow to blue. Lightness falls with depth too, so the order does not rest on hue alone.
function colour(depth) {
  const share = Math.min((depth - 1) / Math.max(model.num_loops - 1, 1), 1);
  return `oklch(${0.96 - 0.24 * share} 0.12 ${100 + 180 * share})`;
}

function swatch(text, depth) {
  const span = document.createElement("span");
  span.textContent = text;
  span.dataset.loops = depth;
  span.title = count(depth, "loop");
  span.style.backgroundColor = colour(depth);
  return span;
}

// The answer

// Shows every token but the one that ends the text. The summary counts exactly those that are shown.
class Answer {
  tokens = 0;
  loops = 0;
  text = "";
  finishReason = null;
  decoder = new TextDecoder();
  choosable = [];  // for each token, its element and its per-loop outputs
  chosen = null;

  constructor(isChat, maxTokens) {
    this.isChat = isChat;
    this.maxTokens = maxTokens;
    this.exit = exitSettings(maxTokens);
    this.part = isChat ? "undecided" : "answer";
  }

  add(choice) {
    const box = $("output"), follows = this.chosen === null && box.scrollHeight - box.scrollTop - box.clientHeight < 24;
    const texts = this.isChat ? this.chatTexts(choice) : this.completionTexts(choice);
    if (choice.finish_reason === "stop" && (this.isChat || !texts.at(-1))) texts.pop();
    if (choice.delta?.reasoning_content) this.openReasoning();
    texts.forEach((text, index) => this.addToken(text, choice.exit_depths[index], choice.loop_outputs?.[index]));
    this.finishReason = choice.finish_reason;
    $("summary").textContent = this.summary();
    if (this.tokens && !$("choose-help").textContent) $("choose-help").textContent = this.help();
    if (this.chosen !== null) this.showButtons();
    if (follows) box.scrollTop = box.scrollHeight;
  }

  // A chunk may hold several tokens, and a token part of a character. These two give each token's text.
  chatTexts(choice) {
    const tokens = choice.logprobs?.content ?? [];
    return tokens.map(token => this.decoder.decode(new Uint8Array(token.bytes), { stream: true }));
  }

  completionTexts(choice) {
    const characters = Array.from(choice.text), offsets = choice.logprobs?.text_offset ?? [];
    const starts = offsets.map(offset => offset - offsets[0]);
    return starts.map((start, index) => characters.slice(start, starts[index + 1]).join(""));
  }

  addToken(text, depth, loops) {
    const span = swatch(text, depth);
    if (loops) span.dataset.index = this.choosable.push({ span, loops }) - 1;
    this.tokens += 1;
    this.loops += depth;
    this.text += text;
    if (this.part === "undecided" && /^\s*<\/?think>/.test(this.text)) this.openReasoning();
    $(this.part === "reasoning" ? "reasoning" : "answer").append(span);
    if (this.part === "reasoning" && this.text.includes("</think>")) this.part = "answer";
  }

  // The opening tag may have taken several tokens, which are then already in the answer.
  openReasoning() {
    if (this.part !== "undecided") return;
    this.part = "reasoning";
    $("reasoning").append(...$("answer").children);
  }

  help() {
    return this.exit.top < 0
      ? "To see what each loop predicted, lower Max tokens. At this length it is more than one answer may hold."
      : "Choose a token, by clicking or with the arrow keys, to see what each loop predicted.";
  }

  // Null closes the view.
  choose(index) {
    if (index !== null && !this.choosable[index]) return;
    const opens = this.chosen === null;
    this.choosable[this.chosen]?.span.classList.remove("chosen");
    this.chosen = index;
    if (index === null) return $("loop-place").replaceChildren();
    const { span, loops } = this.choosable[index], box = $("output");
    span.classList.add("chosen");
    showLoops(index, loops, this.exit);
    this.showButtons();
    // Only the answer's box scrolls, so that the buttons stay under the finger.
    const inner = span.getBoundingClientRect(), outer = box.getBoundingClientRect();
    box.scrollTop += Math.min(inner.top - outer.top - 8, 0) || Math.max(inner.bottom - outer.bottom + 8, 0);
    if (opens && $("loops").getBoundingClientRect().bottom > innerHeight) $("result").scrollIntoView();
  }

  showButtons() {
    $("previous").ariaDisabled = this.chosen === 0;
    $("next").ariaDisabled = this.chosen === this.choosable.length - 1;
  }

  summary() {
    const hasMean = this.tokens && model.num_loops > 1;
    const mean = hasMean ? `, mean loops ${(this.loops / this.tokens).toFixed(2)} of ${model.num_loops}` : "";
    return count(this.tokens, "token") + mean;
  }

  // What the user should know about how the answer ended, if anything.
  ending() {
    if (this.finishReason === "abort") return "ended by the server";
    if (this.finishReason === "length") {
      const limit = this.tokens < this.maxTokens ? "the model's length limit" : "the length limit, which Max tokens sets";
      return `cut off ${this.part === "reasoning" ? "while reasoning, " : ""}at ${limit}`;
    }
    if (this.text.trim()) return "";
    const chatMayHelp = !this.isChat && model.has_chat_template && !isDemo();
    return `the model wrote nothing${chatMayHelp ? ", so try turning Chat on" : ""}`;
  }
}

async function generate(signal) {
  await loadModel(signal);
  edited.clear();
  const chat = $("chat").checked, prompt = $("prompt").value;
  answer = new Answer(chat, $("length").valueAsNumber);
  if (isDemo() && !suitsDemo(prompt)) $("notice").textContent = NOT_A_SUM;
  const { name, rule, threshold, top } = answer.exit;
  const response = await ask(chat ? "v1/chat/completions" : "v1/completions", {
    ...(chat ? { messages: [{ role: "user", content: prompt }], logprobs: true } : { prompt, logprobs: 0 }),
    model: model.id,
    stream: true,
    temperature: 0,
    max_tokens: answer.maxTokens,
    ...(rule.signal && { exit_rule: name, exit_threshold: threshold }),
    loop_logprobs: top < 0 ? null : top,
  }, signal);
  for await (const choice of choices(response)) answer.add(choice);
  if (!answer.finishReason) throw new Problem(BROKEN_OFF);
  return answer.ending();
}

function showEnding(ending) {
  const hasCount = $("summary").textContent.match(/^\d/);
  $("summary").textContent = [hasCount && $("summary").textContent, ending].filter(Boolean).join(", ");
  if (!ending) return;
  $("ending").textContent = `[${ending}]`;
  if (!$("loops")) $("output").scrollTop = $("output").scrollHeight;
}

function showError(error) {
  if (!(error instanceof Problem)) console.error(error);
  $("error").textContent = error instanceof Problem ? error.message : STRANGE_REPLY;
  $("error").scrollIntoView({ block: "nearest" });
}

async function run() {
  running = new AbortController();
  answer = null;
  for (const id of ["reasoning", "answer", "ending", "error", "notice", "choose-help", "loop-place"]) $(id).replaceChildren();
  $("summary").textContent = "Waiting for the first token…";
  $("run").textContent = "Stop";
  $("result").scrollIntoView({ block: "nearest" });
  try {
    showEnding(await generate(running.signal));
  } catch (error) {
    if (running.signal.aborted) {
      showEnding("stopped before the end");
    } else {
      showEnding($("output").textContent ? "broken off by an error" : "");
      showError(error);
    }
  } finally {
    running.abort();  // an error in the page must not leave the server generating
    running = null;
    $("run").textContent = "Run";
  }
}

function closeLoops() {
  answer.choose(null);
  $("output").focus();
}

function chooseByKey(event) {
  if (!answer?.choosable.length || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (event.key === "Escape") return closeLoops();
  const { chosen, choosable } = answer, last = choosable.length - 1;
  const moves = { ArrowRight: (chosen ?? -1) + 1, ArrowLeft: (chosen ?? last + 1) - 1 };
  if (event.target === $("output")) Object.assign(moves, { Home: 0, End: last, Enter: chosen ?? 0 });
  if (!(event.key in moves)) return;
  event.preventDefault();
  answer.choose(moves[event.key]);
}

$("form").addEventListener("submit", event => {
  event.preventDefault();
  if (!running) run();
});
$("key-row").addEventListener("submit", event => {
  event.preventDefault();
  $("error").replaceChildren();
  if ($("prompt").value) $("form").requestSubmit();
  else loadModel().then(() => $("prompt").focus(), showError);
});
$("run").addEventListener("click", event => {
  if (!running) return;
  event.preventDefault();
  running.abort();
});
$("prompt").addEventListener("keydown", event => {
  // A sum has one line, so for the demo Enter alone runs it.
  if (event.key !== "Enter" || event.isComposing || !(event.ctrlKey || event.metaKey || isDemo())) return;
  event.preventDefault();
  $("form").requestSubmit();
});
$("settings").addEventListener("input", event => edited.add(event.target.id));
$("rule").addEventListener("change", () => {
  edited.add("rule").add("threshold");
  showRule(false);
});
$("output").addEventListener("click", event => {
  const { index } = event.target.dataset;
  if (index && getSelection().isCollapsed) answer.choose(Number(index));  // a drag selects text to copy
});
$("loop-place").addEventListener("click", event => {
  const step = { previous: -1, next: 1 }[event.target.id];
  if (step) answer.choose(answer.chosen + step);
  if (event.target.id === "close") closeLoops();
});
$("output").addEventListener("keydown", chooseByKey);
$("loop-place").addEventListener("keydown", chooseByKey);
$("threshold").addEventListener("input", showThreshold);
$("numbered").addEventListener("input", () => $("output").classList.toggle("numbered", $("numbered").checked));
loadModel().catch(showError);
