"use strict";
// The exit rules. A token leaves when a `rising` signal is at least the threshold, or when any other is below it.
// `start` is the slider's first position where the model has no default. At the threshold `off`, no token leaves.
// `log` asks for a logarithmic chart.
const RULES = {
  gate: {
    name: "Gate", signal: "the trained gate's chance of having left by now", rising: true,
    max: 1, step: 0.01, start: 0.5, off: 1,
  },
  state_change: {
    name: "State change", signal: "how far a loop moved the hidden state, as a share of its length", log: true,
    max: 1, step: 0.01, start: 0.1, off: 0,
  },
  entropy: {
    name: "Entropy", signal: "the entropy of the prediction, in nats",
    max: 5, step: 0.01, start: 0.2, off: 0,
  },
  confidence: {
    name: "Confidence", signal: "the probability of the likeliest token", rising: true,
    max: 1, step: 0.01, start: 0.9,
  },
  kl: {
    name: "KL divergence", signal: "how far a loop moved the prediction, in nats", log: true,
    max: 0.2, step: 0.001, start: 0.01, off: 0,
  },
  none: { name: "None", max: 1, step: 0.01, start: 1 },
};

const isOff = (rule, threshold) => !rule.signal || threshold === rule.off;
const meets = (rule, threshold, signal) =>
  signal !== null && !isOff(rule, threshold) && (rule.rising ? signal >= threshold : signal < threshold);
