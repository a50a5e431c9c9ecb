// Finds the tokens behind the text that is shown.
//
// A stream's tokens spell all that the model wrote. Its thinking and its answer leave out markers
// and the white space around them, and can come a few tokens later.

export class Origins {
  #tokens = []; // those whose text has been neither shown nor skipped
  #part = null; // the one that was shown last

  /** Cuts an event's thinking and answer into tokens. Text that matches none has no `id`. */
  split(tokens, thinking, answer) {
    this.#tokens.push(...tokens);
    return [this.#match("thinking", thinking, answer), this.#match("answer", answer, "")];
  }

  #match(part, text, next) {
    if (!text) return [];
    const written = this.#tokens.map((token) => token.text).join("");
    const span = written.slice(0, Math.max(0, written.lastIndexOf(next)));
    // A part begins after a marker, which may hold the same letters: "<think>think".
    const start = part === this.#part ? span.indexOf(text) : span.lastIndexOf(text);
    this.#part = part;
    if (start < 0) {
      this.#take(span.length);
      return [{ text }];
    }
    this.#take(start);
    return this.#take(text.length);
  }

  #take(length) {
    const taken = [];
    while (length > 0) {
      const token = this.#tokens.shift();
      const [text, rest] = [token.text.slice(0, length), token.text.slice(length)];
      if (text) taken.push({ ...token, text });
      if (rest) this.#tokens.unshift({ ...token, text: rest });
      length -= text.length;
    }
    return taken;
  }
}
