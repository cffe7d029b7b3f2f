"use strict";
// The chart of one token's exit signal by loop, against the threshold.

const PLOT = { left: 60, right: 252, top: 12, bottom: 124 };

// `warp` takes a value to its place on the axis, and `unwarp` takes it back. The last tells 0.99 from 0.9999.
const SCALES = {
  linear: { warp: value => value, unwarp: place => place },
  log: { warp: value => Math.log10(Math.max(value, 1e-9)), unwarp: place => Number(`1e${place}`) },
  logGapToOne: { warp: value => -Math.log10(Math.max(1 - value, 1e-6)), unwarp: place => Number(`0.${"9".repeat(place)}`) },
};

// The chart's lowest and highest value, and the function that gives a value's height.
function verticalScale(values, { warp, unwarp }) {
  const places = values.map(warp), low = Math.floor(Math.min(...places));
  const high = Math.max(low + 1, Math.ceil(Math.max(...places)));
  const y = value => PLOT.bottom - (PLOT.bottom - PLOT.top) * (warp(value) - low) / (high - low);
  return [[unwarp(low), unwarp(high)], y];
}

function drawChart(loops, { rule, threshold, maxLoops }) {
  const { left, right, top, bottom } = PLOT, chart = $("chart"), hasLine = !isOff(rule, threshold);
  const points = loops.map((loop, at) => [at + 1, loop.exit_signal]).filter(([, signal]) => signal !== null);
  const [ends, y] = verticalScale([...points.map(([, signal]) => signal), ...(hasLine ? [threshold] : [])], SCALES[rule.scale]);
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
  for (const value of hasLine ? [...clear, threshold] : clear) chart.append(label(numberText(value), left - 5, y(value) + 4, "end"));
  for (const loop of spreadLoops(maxLoops)) chart.append(label(`${loop}`, x(loop), bottom + 15, "middle"));
  const title = `${rule.name} by loop${rule.scale === "linear" ? "" : ", log scale"}`;
  chart.append(
    label(title, (left + right) / 2, bottom + 32, "middle"),
    element("polyline", { points: points.map(([loop, signal]) => `${x(loop)},${y(signal)}`).join(" ") }),
    ...points.map(([loop, signal]) => element("circle", { cx: x(loop), cy: y(signal), r: maxLoops > 12 ? 1.8 : 3 })));
  const [loop, signal] = points.at(-1);
  if (loop === loops.length) chart.append(element("circle", { class: "exit", cx: x(loop), cy: y(signal), r: 6 }));
  chart.setAttribute("aria-label", title + (hasLine ? `, against the threshold of ${threshold}` : ""));
}
