"use strict";
// What the demo model can do, and the check of its answers. It gives digits for any prompt, which look like an answer.

const HIGHEST_TOTAL = 3999;  // see docs/demo.md
const DEMO_RANGE = `it adds and subtracts 2 to 6 whole numbers below 1000, with running totals from 0 to ${HIGHEST_TOTAL}.`
  + " It gets about 1 in 100 wrong, and this page marks those.";
const DEMO_PROMPT = "731 + 208 - 654 + 99 - 17 =";
const NOT_A_SUM = "The demo cannot do this one, so its answer means nothing. Try a sum such as 96 + 149 - 30.";
const TYPED_SUM = /^\s*(?:what\s*(?:is|['\u2019]s)\s*)?(\d+(?:\s*[-+]\s*\d+)+)[\s=?]*$/i;

// The terms of a typed sum with their signs, and its running totals. Null if the demo's tokenizer reads no sum in it.
function readSum(prompt) {
  const sum = prompt.length <= 200 && TYPED_SUM.exec(prompt.replace(/[\u2212\u2013]/g, "-"))?.[1];
  if (!sum) return null;
  const terms = sum.replace(/\s/g, "").split(/(?=[-+])/);
  let total = 0n;
  return { terms, totals: terms.map(term => total += BigInt(term)) };
}

// Whether the demo was trained on sums of this form.
function suitsDemo(prompt) {
  const sum = readSum(prompt);
  return sum !== null && sum.terms.length <= 6 && sum.totals.every(total => total >= 0)
    && sum.terms.every(term => /^[-+]?(0|[1-9]\d{0,2})$/.test(term));
}

// For a wrong answer to a sum: the position of its first wrong character, and what to tell the user. Otherwise null.
// An unfinished answer is wrong only if what it has so far is.
function findMistake({ prompt, text, finishReason, firstEarlyExit, exit }) {
  const sum = readSum(prompt);
  if (!sum) return null;
  const { terms, totals } = sum, total = String(totals.at(-1)), isWhole = finishReason === "stop";
  const working = totals.map((each, at) => each + terms.slice(at + 1).join("")).slice(1).join("=");
  if (isWhole ? text === working : working.startsWith(text)) return null;
  let position = 0;
  while (position < text.length && text[position] === working[position]) position++;

  const hasRightTotal = isWhole && text.split("=").at(-1) === total;
  const verdict = hasRightTotal ? "The total is right, but the working is wrong." : `Wrong: the sum is ${total}.`;
  let cause = "The demo gets a few sums wrong even with every loop.";
  if (!suitsDemo(prompt) || totals.some(each => each > HIGHEST_TOTAL)) {
    cause = "It is outside the demo's range.";
  } else if (firstEarlyExit <= position) {
    cause = `Tokens may have left too early: try a ${exit.rule.rising ? "higher" : "lower"} threshold.`;
  }
  return { position, message: `${verdict} ${cause}` };
}
