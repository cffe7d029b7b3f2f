"use strict";
// One prompt and its answer: the request, and the tokens as they arrive.

// Shows every token but the one that ends the text. The summary counts exactly those that are shown.
class Answer {
  tokens = [];  // for each, its element and where it ends in `text`
  loops = 0;
  firstEarlyExit = Infinity;  // where in `text` the first token that left early starts
  text = "";
  content = "";  // of a chat's reply, without its reasoning
  finishReason = null;
  decoder = new TextDecoder();

  constructor(prompt, isChat, maxTokens) {
    this.prompt = prompt;
    this.isChat = isChat;
    this.maxTokens = Math.min(maxTokens, model.max_model_len ?? Infinity);
    this.exit = exitSettings(this.maxTokens);
    this.part = isChat ? "undecided" : "answer";
  }

  // The path and the body. `earlier` are the turns that a chat's message follows.
  request(earlier) {
    const { name, rule, threshold, top } = this.exit;
    const settings = {
      model: model.id,
      temperature: 0,
      max_tokens: this.maxTokens,
      ...(rule.signal && { exit_rule: name, exit_threshold: threshold }),
      loop_logprobs: top < 0 ? null : top,
    };
    if (!this.isChat) return ["v1/completions", { prompt: this.prompt, logprobs: 0, ...settings }];
    const history = earlier.flatMap(({ prompt, content }) => [{ role: "user", content: prompt }, { role: "assistant", content }]);
    return ["v1/chat/completions", { messages: [...history, { role: "user", content: this.prompt }], logprobs: true, ...settings }];
  }

  add(choice) {
    const texts = this.isChat ? this.chatTexts(choice) : this.completionTexts(choice);
    if (choice.finish_reason === "stop" && (this.isChat || !texts.at(-1))) texts.pop();
    if (choice.delta?.reasoning_content) this.openReasoning();
    texts.forEach((text, index) => this.addToken(
      text, choice.exit_depths[index], choice.loop_outputs?.[index], choice.logprobs.content?.[index].is_reasoning));
    this.content += choice.delta?.content ?? "";
    this.finishReason = choice.finish_reason;
  }

  // A chunk may hold several tokens, and a token part of a character. These two give each token's text.
  chatTexts(choice) {
    const tokens = choice.logprobs?.content ?? [];
    return tokens.map(token => token.shown_as ?? this.decoder.decode(new Uint8Array(token.bytes), { stream: true }));
  }

  completionTexts(choice) {
    const characters = Array.from(choice.text), offsets = choice.logprobs?.text_offset ?? [];
    const starts = offsets.map(offset => offset - offsets[0]);
    return starts.map((start, index) => characters.slice(start, starts[index + 1]).join(""));
  }

  // The server gives `isReasoning` for a reply in blocks. In any other, the tags in the text decide.
  addToken(text, depth, loops, isReasoning) {
    const span = swatch(text, depth);
    this.loops += depth;
    if (depth < this.exit.maxLoops) this.firstEarlyExit = Math.min(this.firstEarlyExit, this.text.length);
    this.text += text;
    if (loops) chooser.add({ span, loops, index: this.tokens.length, exit: this.exit });
    this.tokens.push({ span, end: this.text.length });
    if (isReasoning !== undefined) this.part = isReasoning ? "reasoning" : "answer";
    if (this.part === "undecided" && /^\s*<\/?think>/.test(this.text)) this.openReasoning();
    $(this.part === "reasoning" ? "reasoning" : "answer").append(span);
    if (isReasoning === undefined && this.part === "reasoning" && this.text.includes("</think>")) this.part = "answer";
  }

  // The opening tag may have taken several tokens, which are then already in the answer.
  openReasoning() {
    if (this.part !== "undecided") return;
    this.part = "reasoning";
    $("reasoning").append(...$("answer").children);
  }

  markMistake() {
    const mistake = findMistake(this);
    if (!mistake) return;
    this.tokens.find(token => token.end > mistake.position)?.span.classList.add("wrong");
    $("verdict").textContent = mistake.message;
  }

  help() {
    return this.exit.top < 0
      ? "To see what each loop predicted, lower Max tokens. At this length it is more than one answer may hold."
      : "Choose a token, by clicking or with the arrow keys, to see what each loop predicted.";
  }

  summary() {
    const { length } = this.tokens, { maxLoops } = this.exit;
    const mean = length && maxLoops > 1 ? `, mean loops ${(this.loops / length).toFixed(2)} of ${maxLoops}` : "";
    return count(length, "token") + mean;
  }

  // What the user should know about how the answer ended, if anything.
  ending() {
    if (this.finishReason === "abort") return "ended by the server";
    if (this.finishReason === "length") {
      const limit = this.tokens.length < this.maxTokens ? "the model's length limit" : "the length limit, which Max tokens sets";
      return `cut off ${this.part === "reasoning" ? "while reasoning, " : ""}at ${limit}`;
    }
    if (this.text.trim()) return "";
    const chatMayHelp = !this.isChat && model.has_chat_template && !model.is_demo;
    return `the model wrote nothing${chatMayHelp ? ", so try turning Chat on" : ""}`;
  }
}
