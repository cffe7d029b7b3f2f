"use strict";
// The form: starts a run, stops it, and reports how it ended.

const DOUBLE_TAP_MS = 300;

let running = null;  // the run's AbortController
let startedAt = 0;

// Returns the answer and its stream. Until the server accepts the call, the conversation and the prompt stay as they are.
async function start(signal) {
  const typed = $("prompt").value, { turns } = conversation;
  await loadModel(signal);
  edited.clear();
  const answer = new Answer(typed || turns.at(-1).prompt, $("chat").checked, $("length").valueAsNumber);
  const earlier = !answer.isChat ? [] : typed ? turns : turns.slice(0, -1);
  const choices = await openStream(...answer.request(earlier), signal);
  conversation.begin(answer, earlier);
  if (model.is_demo && !suitsDemo(answer.prompt)) notify(NOT_A_SUM);
  if ($("prompt").value === typed) $("prompt").value = answer.isChat ? "" : answer.prompt;
  showForm();
  return [answer, choices];
}

async function receive(answer, choices) {
  for await (const choice of choices) {
    conversation.follow(() => answer.add(choice));
    if (!answer.tokens.length) continue;
    $("summary").textContent = answer.summary();
    if ($("choose-help").textContent !== answer.help()) $("choose-help").textContent = answer.help();
  }
  if (!answer.finishReason) throw new Problem(BROKEN_OFF);
}

async function run() {
  running = new AbortController();
  startedAt = performance.now();
  if (!conversation.turns.length) conversation.clear();
  for (const id of ["error", "notice"]) $(id).replaceChildren();
  $("summary").textContent = "Waiting for the first token…";
  showForm();
  $("result").scrollIntoView({ block: "nearest" });
  let answer, choices, ending;
  try {
    [answer, choices] = await start(running.signal);
    await receive(answer, choices);
    ending = answer.ending();
  } catch (error) {
    ending = running.signal.aborted ? "stopped before the end" : answer && "broken off by an error";
    if (!running.signal.aborted) showError(error);
  }
  running.abort();  // an error in the page must not leave the server generating
  running = null;
  showForm();
  showEnding(answer, ending);
}

function showEnding(answer, ending) {
  $("summary").textContent = [answer?.summary(), ending].filter(Boolean).join(", ");
  if (!answer) return;
  conversation.follow(() => {
    if (ending) $("ending").textContent = `[${ending}]`;
    if (model.is_demo) answer.markMistake();
  });
}

function showError(error) {
  if (!(error instanceof Problem)) console.error(error);
  const { message, detail } = error instanceof Problem ? error : { message: STRANGE_REPLY };
  $("error").replaceChildren(message);
  if (detail) $("error").append(element("details", {}, element("summary", {}, "Details"), element("p", {}, detail)));
  $("error").scrollIntoView({ block: "nearest" });
}

function showForm() {
  const hasTurns = conversation.turns.length > 0;
  $("run").textContent = running ? "Stop" : "Run";
  Object.assign($("new-chat"), { hidden: !hasTurns, disabled: running !== null });
  $("prompt").required = !hasTurns;
  $("prompt").placeholder = hasTurns ? "Next message. Leave it empty to run the last one again." : "Prompt";
}

function showKeyHint() {
  if (!running && !$("output").textContent.trim()) $("summary").textContent = `${runsOnEnter() ? "" : "Ctrl+"}Enter also runs it.`;
}

async function connect() {
  await loadModel();
  if (model.is_demo && !$("prompt").value && !conversation.turns.length) $("prompt").value = DEMO_PROMPT;
  showKeyHint();
}

$("form").addEventListener("submit", event => {
  event.preventDefault();
  if (!running) run();
});
$("key-row").addEventListener("submit", event => {
  event.preventDefault();
  $("error").replaceChildren();
  if ($("prompt").value) $("form").requestSubmit();
  else connect().then(() => $("prompt").focus(), showError);
});
$("run").addEventListener("click", event => {
  // The second half of a double click must not undo the first. `detail` counts clicks, but not every phone's taps.
  const isRepeat = event.detail > 1 || (running && performance.now() - startedAt < DOUBLE_TAP_MS);
  if (isRepeat || running) event.preventDefault();
  if (!isRepeat) running?.abort();
});
$("new-chat").addEventListener("click", () => {
  conversation.clear();
  for (const id of ["error", "notice"]) $(id).replaceChildren();
  showForm();
  showKeyHint();
  $("prompt").focus();
});
$("prompt").addEventListener("keydown", event => {
  if (event.key !== "Enter" || event.isComposing || event.shiftKey) return;
  if (!(event.ctrlKey || event.metaKey || runsOnEnter())) return;
  event.preventDefault();
  $("form").requestSubmit();
});
$("chat").addEventListener("change", showKeyHint);
connect().catch(showError);
