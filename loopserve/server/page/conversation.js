"use strict";
// The turns in the output box. The latest is in #latest, and those before it in #earlier.

const conversation = {
  turns: [],  // the answers of a chat, which are sent again with each message

  // Makes room for an answer that the server has accepted. It follows `earlier`, and replaces any other turn.
  begin(answer, earlier) {
    if (!earlier.length) this.clear();
    else if (earlier.length < this.turns.length) this.clearLatest();
    else this.keepLatest();
    chooser.reset();
    if (!answer.isChat) return;
    this.turns = [...earlier, answer];
    $("question").textContent = answer.prompt;
    $("output").scrollTop = $("output").scrollHeight;
  },

  keepLatest() {
    for (const part of $("latest").children) $("earlier").append(element("div", { class: part.className }, ...part.childNodes));
  },

  clearLatest() {
    for (const part of $("latest").children) part.replaceChildren();
  },

  clear() {
    this.turns = [];
    for (const id of ["earlier", "choose-help"]) $(id).replaceChildren();
    this.clearLatest();
    chooser.reset();
  },

  // Runs `change`, and keeps the end in view unless the user is reading something else.
  follow(change) {
    const box = $("output"), isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 24;
    change();
    if (isAtEnd && chooser.chosen === null) box.scrollTop = box.scrollHeight;
  },
};
