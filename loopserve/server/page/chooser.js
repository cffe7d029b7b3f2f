"use strict";
// Chooses the token whose loops are shown, by mouse or keyboard, in any turn.

const chooser = {
  tokens: [],  // for each, its element, its per-loop outputs, its index in its answer and that answer's exit settings
  chosen: null,

  add(token) {
    token.span.dataset.position = this.tokens.push(token) - 1;
    if (this.chosen !== null) this.showButtons();
  },

  // Closes the view, and forgets the tokens that have left the page. Those are always the last ones.
  reset() {
    this.choose(null);
    this.tokens = this.tokens.filter(token => token.span.isConnected);
  },

  // Null closes the view.
  choose(position) {
    if (position !== null && !this.tokens[position]) return;
    const opens = this.chosen === null;
    this.tokens[this.chosen]?.span.classList.remove("chosen");
    this.chosen = position;
    if (position === null) return $("loop-place").replaceChildren();
    const { span, loops, index, exit } = this.tokens[position], box = $("output");
    span.classList.add("chosen");
    showLoops(index, loops, exit);
    this.showButtons();
    // Only the answer's box scrolls, so that the buttons stay under the finger.
    const inner = span.getBoundingClientRect(), outer = box.getBoundingClientRect();
    box.scrollTop += Math.min(inner.top - outer.top - 8, 0) || Math.max(inner.bottom - outer.bottom + 8, 0);
    if (opens && $("loops").getBoundingClientRect().bottom > innerHeight) $("result").scrollIntoView();
  },

  close() {
    this.choose(null);
    $("output").focus();
  },

  showButtons() {
    $("previous").ariaDisabled = this.chosen === 0;
    $("next").ariaDisabled = this.chosen === this.tokens.length - 1;
  },
};

function chooseByKey(event) {
  if (!chooser.tokens.length || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (event.key === "Escape") return chooser.close();
  const { chosen, tokens } = chooser, last = tokens.length - 1, firstOfLatest = last - tokens[last].index;
  const moves = { ArrowRight: chosen === null ? firstOfLatest : chosen + 1, ArrowLeft: (chosen ?? last + 1) - 1 };
  if (event.target === $("output")) Object.assign(moves, { Home: 0, End: last, Enter: chosen ?? firstOfLatest });
  if (!(event.key in moves)) return;
  event.preventDefault();
  chooser.choose(moves[event.key]);
}

$("output").addEventListener("click", event => {
  const { position } = event.target.dataset;
  if (position && getSelection().isCollapsed) chooser.choose(Number(position));  // a drag selects text to copy
});
$("loop-place").addEventListener("click", event => {
  const step = { previous: -1, next: 1 }[event.target.id];
  if (step) chooser.choose(chooser.chosen + step);
  if (event.target.id === "close") chooser.close();
});
$("output").addEventListener("keydown", chooseByKey);
$("loop-place").addEventListener("keydown", chooseByKey);
