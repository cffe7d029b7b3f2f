"use strict";
// Finds and makes the page's elements.

const $ = id => document.getElementById(id);
const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

// Strings among the children become text, never markup.
function element(tag, attributes, ...children) {
  const isDrawn = ["circle", "line", "path", "polyline", "rect", "text"].includes(tag);
  const made = isDrawn ? document.createElementNS($("chart").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Adds a notice to those of this run.
function notify(text) {
  $("notice").append(element("p", {}, text));
}
