"use strict";
// The view of one token: what each loop predicted, and its exit signal against the threshold.

function percent(logprob) {
  const share = 100 * Math.exp(logprob);
  return share < 0.05 ? "<0.1%" : `${share.toFixed(1)}%`;
}

// White space and control characters are spelt out, since they would not show.
function tokenName(entry) {
  const marks = { " ": "\u2423", "\n": "\\n", "\t": "\\t", "\r": "\\r" };
  const spell = char => marks[char] ?? `\\u{${char.codePointAt(0).toString(16)}}`;
  return element("code", {}, entry.token.replace(/[\s\p{Cc}\p{Cf}]/gu, spell) || `token_id:${entry.token_id}`);
}

// `exit` is the run's rule, its threshold and the most loops that a token could take.
function showLoops(index, loops, exit) {
  if (!$("loops")) $("loop-place").append($("loop-template").content.cloneNode(true));
  $("loops-title").replaceChildren(`Token ${index}: `, tokenName(loops[0].logprobs[0]));
  $("loops-why").textContent = explainExit(index, loops, exit);
  $("loop-rows").replaceChildren(...loops.map((loop, at) => loopRow(loop, at + 1, at + 1 === loops.length && exit.maxLoops > 1, exit)));
  const hasChart = exit.maxLoops > 1 && loops.some(loop => loop.exit_signal !== null);
  $("chart").toggleAttribute("hidden", !hasChart);
  $("chart").replaceChildren();
  if (hasChart) drawChart(loops, exit);
}

function explainExit(index, loops, { rule, threshold, maxLoops }) {
  if (maxLoops === 1) return "This model does not loop, so it makes one prediction.";
  if (index === 0) return "The first token comes from the prompt, which runs every loop whatever its signal.";
  if (!rule.signal) return "With no exit rule, every token runs every loop.";
  if (isOff(rule, threshold)) return `At a threshold of ${threshold}, every token runs every loop.`;
  const condition = `${rule.rising ? "at least" : "below"} ${threshold}`;
  return loops.length < maxLoops || meets(rule, threshold, loops.at(-1).exit_signal)
    ? `It left after loop ${loops.length}, when its signal was ${condition}.`
    : `Its signal was never ${condition}, so it ran every loop.`;
}

function loopRow({ exit_signal: signal, logprobs }, number, isLast, { rule, threshold, top }) {
  const [drawn] = logprobs, byRank = logprobs.filter(entry => entry.rank !== null).sort((a, b) => a.rank - b.rank);
  const likeliest = byRank.slice(0, top).map(entry =>
    element("span", entry === drawn ? { class: "drawn" } : {}, tokenName(entry), ` ${percent(entry.logprob)}`));
  return element("tr", isLast ? { class: "exit" } : {},
    element("td", {}, isLast ? `${number} exit` : `${number}`),
    element("td", meets(rule, threshold, signal) ? { class: "met" } : {}, signal === null ? "\u2013" : signalText(signal, threshold)),
    element("td", {}, percent(drawn.logprob)),
    element("td", {}, ...likeliest));
}
