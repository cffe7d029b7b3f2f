"use strict";
// The served model, and the settings that it offers.

const LIKELIEST = 3;  // tokens to show for each loop
const MOST_LOGPROBS = 2 ** 20;  // that one answer holds, however many the server allows

let model = null;
let stops = HUNDREDTHS;  // the threshold at each position of the slider
const edited = new Set();  // the controls that the user has changed since the last run

const chosenThreshold = () => stops[$("threshold").valueAsNumber];
// A sum or a message is sent with Enter. A text to continue often has several lines.
const runsOnEnter = () => model?.is_demo || $("chat").checked;

// Every run asks again, since the server may have restarted with another model.
async function loadModel(signal) {
  const { created, ...card } = (await (await ask("v1/models", undefined, signal)).json()).data[0];
  if (JSON.stringify(card) === JSON.stringify(model)) return;
  if (model) notify(`The server has changed its model, and now runs ${card.id}.`);
  model = card;
  $("model").textContent = model.is_demo ? `${model.id}: ${DEMO_RANGE}` : model.id;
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
  if (!edited.has("chat") || !model.has_chat_template) $("chat").checked = model.has_chat_template && !model.is_demo;
  $("chat").disabled = !model.has_chat_template;
  $("chat-help").textContent = model.has_chat_template
    ? "On, the prompt is the next message of a conversation. Off, the model continues the prompt alone."
    : "This model has no chat template, so it continues the text.";
}

function showRule(keepsThreshold) {
  const rule = RULES[$("rule").value], isModelsRule = $("rule").value === model.exit_rule;
  const start = isModelsRule ? model.exit_threshold : rule.start, threshold = keepsThreshold ? chosenThreshold() : start;
  stops = [...new Set([...rule.stops, start, threshold])].sort((a, b) => a - b);
  Object.assign($("threshold"), { max: stops.length - 1, value: stops.indexOf(threshold), disabled: !rule.signal });
  $("rule-help").textContent = rule.signal ? `Its signal is ${rule.signal}.` : "";
  $("threshold-help").textContent = thresholdHelp(rule, isModelsRule);
  showThreshold();
}

function thresholdHelp(rule, isModelsRule) {
  if (!rule.signal) {
    return `This model has no early exit${$("rule").disabled ? ", so there is nothing to set" : " of its own. Choose a rule"}.`;
  }
  return [
    `${rule.rising ? "Lower" : "Higher"} lets tokens leave the loop sooner. That saves work, but risks wrong answers.`,
    rule.caution,
    "off" in rule && `At ${rule.off} every token runs every loop.`,
    !isModelsRule && !model.is_demo && "The starting value is not tuned for this model.",
  ].filter(Boolean).join(" ");
}

function showThreshold() {
  const digits = { minimumFractionDigits: 2, maximumFractionDigits: 20 };
  const text = $("threshold").disabled ? "off" : chosenThreshold().toLocaleString("en", digits);
  $("shown").textContent = $("threshold").ariaValueText = text;
}

// The run's rule and threshold, and how many likeliest tokens fit the budget. Below 0, not even the drawn one does.
function exitSettings(maxTokens) {
  const name = $("rule").value, maxLoops = model.num_loops;
  const budget = Math.min(model.max_logprobs_per_call ?? 0, MOST_LOGPROBS);
  const forEachToken = budget / maxTokens - 1;  // one is the answer's own
  const allowed = model.max_logprobs >= 0 ? model.max_logprobs : Infinity;
  const top = Math.min(LIKELIEST, allowed, Math.floor(forEachToken / maxLoops) - 1);
  return { name, rule: RULES[name], threshold: chosenThreshold(), maxLoops, top };
}

$("settings").addEventListener("input", event => edited.add(event.target.id));
$("rule").addEventListener("change", () => {
  edited.add("rule").add("threshold");
  showRule(false);
});
$("threshold").addEventListener("input", showThreshold);
$("numbered").addEventListener("input", () => $("output").classList.toggle("numbered", $("numbered").checked));
