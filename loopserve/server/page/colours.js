"use strict";
// The colour of each number of loops, and the legend.

const LEGEND_STEPS = 8;

// Loop numbers from the first to the last, few enough for a legend or an axis.
function spreadLoops(loops) {
  const steps = Math.min(loops, LEGEND_STEPS), gap = (loops - 1) / Math.max(steps - 1, 1);
  return Array.from({ length: steps }, (_, step) => 1 + Math.round(step * gap));
}

// From pale yellow to blue. Lightness falls with depth too, so the order does not rest on hue alone.
function colour(depth) {
  const share = Math.min((depth - 1) / Math.max(model.num_loops - 1, 1), 1);
  return `oklch(${0.96 - 0.24 * share} 0.12 ${100 + 180 * share})`;
}

function swatch(text, depth) {
  const span = element("span", { "data-loops": depth, title: count(depth, "loop") }, text);
  span.style.backgroundColor = colour(depth);
  return span;
}

// Tokens that an earlier model wrote get the new legend's colours.
function showLegend() {
  const loops = model.num_loops, depths = spreadLoops(loops);
  $("legend").replaceChildren("Loops behind each token:", ...depths.map(depth => swatch(depth, depth)));
  $("legend-help").textContent = loops === 1
    ? "This model does not loop, so all tokens have one colour."
    : "A loop is one pass through the model's layers. The first token comes from the prompt, which runs them all.";
  for (const span of $("output").querySelectorAll("span")) span.style.backgroundColor = colour(span.dataset.loops);
}
