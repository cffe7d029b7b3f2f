"use strict";
// The exit rules, and how a signal compares with a threshold.

const HUNDREDTHS = Array.from({ length: 101 }, (_, step) => step / 100);
// 0.00001, 0.00002, 0.00005, 0.0001 and so on, up to 5
const DECADES = [-5, -4, -3, -2, -1, 0].flatMap(power => [1, 2, 5].map(digit => Number(`${digit}e${power}`)));
const NEAR_ONE = DECADES.filter(gap => gap <= 0.5).map(gap => Number((1 - gap).toFixed(5))).reverse();
const OVERCONFIDENT = "A model can be sure and wrong after an early loop, so this rule needs a strict threshold.";

// A token leaves when a `rising` signal is at least the threshold, or when any other is below it.
// `stops` are the slider's thresholds. At the threshold `off`, no token leaves. `scale` is the chart's.
// `start` applies where the model has no default. At each of these the demo gets its sums right: see docs/demo.md.
const RULES = {
  gate: {
    name: "Gate", signal: "the trained gate's chance of having left by now", rising: true,
    stops: HUNDREDTHS, start: 0.5, off: 1, scale: "linear",
  },
  state_change: {
    name: "State change", signal: "how far a loop moved the hidden state, as a share of its length",
    stops: HUNDREDTHS, start: 0.35, off: 0, scale: "log",
  },
  entropy: {
    name: "Entropy", signal: "the entropy of the prediction, in nats", caution: OVERCONFIDENT,
    stops: [0, ...DECADES], start: 0.001, off: 0, scale: "log",
  },
  confidence: {
    name: "Confidence", signal: "the probability of the likeliest token", rising: true, caution: OVERCONFIDENT,
    stops: [0, 0.1, 0.2, ...NEAR_ONE, 1], start: 0.9999, scale: "logGapToOne",
  },
  kl: {
    name: "KL divergence", signal: "how far a loop moved the prediction, in nats",
    stops: [0, ...DECADES], start: 0.01, off: 0, scale: "log",
  },
  none: { name: "None", stops: HUNDREDTHS, start: 1 },
};

const isOff = (rule, threshold) => !rule.signal || threshold === rule.off;

// -1, 0 or 1. The engine compares in float32, so this does too.
const compare = (signal, threshold) => Math.sign(Math.fround(signal) - Math.fround(threshold));

function meets(rule, threshold, signal) {
  if (signal === null || isOff(rule, threshold)) return false;
  return rule.rising ? compare(signal, threshold) >= 0 : compare(signal, threshold) < 0;
}

const numberText = number => number && Math.abs(number) < 0.00001 ? number.toExponential() : String(number);

// Three digits, or as many more as keep the signal on its side of the threshold and of 1.
function signalText(signal, threshold) {
  for (let digits = 3; ; digits++) {
    const shown = Number(signal.toPrecision(digits));
    if (digits < 17 && [threshold, 1].some(mark => Math.sign(shown - mark) !== compare(signal, mark))) continue;
    return numberText(shown);
  }
}
