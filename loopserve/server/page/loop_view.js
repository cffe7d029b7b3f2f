"use strict";
// The view of one token: what each loop predicted, and its exit signal against the threshold.

const PLOT = { left: 48, right: 248, top: 12, bottom: 124 };
const LEAST_ON_LOG_SCALE = 1e-9;

// Strings among the children become text, never markup.
function element(tag, attributes, ...children) {
  const isDrawn = ["circle", "line", "path", "polyline", "rect", "text"].includes(tag);
  const made = isDrawn ? document.createElementNS($("chart").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function figure(number) {
  return number && Math.abs(number) < 0.001 ? number.toExponential(1) : String(Number(number.toPrecision(3)));
}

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
  if (isOff(rule, threshold)) return `At a threshold of ${figure(threshold)}, every token runs every loop.`;
  const condition = `${rule.rising ? "at least" : "below"} ${figure(threshold)}`;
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
    element("td", meets(rule, threshold, signal) ? { class: "met" } : {}, signal === null ? "\u2013" : figure(signal)),
    element("td", {}, percent(drawn.logprob)),
    element("td", {}, ...likeliest));
}

// The chart's lowest and highest value, and the function that gives a value's height.
function verticalScale(values, rule) {
  const warp = rule.log ? value => Math.log10(Math.max(value, LEAST_ON_LOG_SCALE)) : value => value;
  const low = rule.log ? Math.floor(Math.min(...values.map(warp))) : 0;
  const high = Math.max(low + 1, rule.rising ? 1 : Math.ceil(Math.max(...values.map(warp))));
  const y = value => PLOT.bottom - (PLOT.bottom - PLOT.top) * (warp(value) - low) / (high - low);
  return [rule.log ? [10 ** low, 10 ** high] : [low, high], y];
}

function drawChart(loops, { rule, threshold, maxLoops }) {
  const { left, right, top, bottom } = PLOT, chart = $("chart"), hasLine = !isOff(rule, threshold);
  const points = loops.map((loop, at) => [at + 1, loop.exit_signal]).filter(([, signal]) => signal !== null);
  const [ends, y] = verticalScale([...points.map(([, signal]) => signal), ...(hasLine ? [threshold] : [])], rule);
  const x = loop => left + 8 + (right - left - 16) * (loop - 1) / (maxLoops - 1);
  const label = (text, x, y, anchor) => element("text", { x, y, "text-anchor": anchor }, text);
  chart.append(element("path", { class: "axis", d: `M${left} ${top}V${bottom}H${right}` }));
  if (hasLine) {
    const level = y(threshold), [from, to] = rule.rising ? [top, level] : [level, bottom];
    chart.append(
      element("rect", { class: "leaves", x: left, y: from, width: right - left, height: to - from }),
      element("line", { class: "threshold", x1: left, x2: right, y1: level, y2: level }));
  }
  const clear = ends.filter(end => !hasLine || Math.abs(y(end) - y(threshold)) > 12);
  for (const value of hasLine ? [...clear, threshold] : clear) chart.append(label(figure(value), left - 5, y(value) + 4, "end"));
  for (const loop of spreadLoops(maxLoops)) chart.append(label(`${loop}`, x(loop), bottom + 15, "middle"));
  const title = `${rule.name} by loop${rule.log ? ", log scale" : ""}`;
  chart.append(
    label(title, (left + right) / 2, bottom + 32, "middle"),
    element("polyline", { points: points.map(([loop, signal]) => `${x(loop)},${y(signal)}`).join(" ") }),
    ...points.map(([loop, signal]) => element("circle", { cx: x(loop), cy: y(signal), r: maxLoops > 12 ? 1.8 : 3 })));
  const [loop, signal] = points.at(-1);
  if (loop === loops.length) chart.append(element("circle", { class: "exit", cx: x(loop), cy: y(signal), r: 6 }));
  chart.setAttribute("aria-label", title + (hasLine ? `, against the threshold of ${figure(threshold)}` : ""));
}
