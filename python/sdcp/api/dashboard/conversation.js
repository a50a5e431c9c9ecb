// The playground's turns: shows them, and gives them back as messages.

import { byId, element } from "./common.js";
import { Origins } from "./origins.js";

const view = byId("output");
const turns = new Set();
let following = true;
let lastTop = 0;

/** Makes a change, and keeps the end in view unless the reader has scrolled up from it. */
function follow(change) {
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 2;
  following = atEnd || (following && view.scrollTop >= lastTop);
  change();
  if (following) view.scrollTop = view.scrollHeight;
  lastTop = view.scrollTop;
}

function coloured({ id, text, origin }) {
  if (id === undefined) return text;
  const span = element("span", origin ?? "", text);
  span.title = `token ${id}, ${origin?.replace("_", "-") ?? "origin unknown"}`;
  return span;
}

function article(className, label, ...children) {
  return Object.assign(element("article", className, ...children), { ariaLabel: label });
}

/** A user's message and the model's reply to it. */
export class Turn {
  #origins = new Origins();
  #thinking = element("div", "thinking");
  #answer = element("div", "answer");
  #fold = element("details", "", element("summary", "", "Thinking"), this.#thinking);
  #reply = article("reply", "Model", this.#fold, this.#answer);
  #question;

  constructor(text) {
    this.#question = article("question", "You", text);
    Object.assign(this.#fold, { open: true, hidden: true });
    this.#reply.ariaBusy = "true"; // so that a screen reader waits for the whole reply
    turns.add(this);
    view.scrollTop = view.scrollHeight;
    follow(() => view.append(this.#question, this.#reply));
  }

  get isEmpty() {
    return !this.#thinking.hasChildNodes() && !this.#answer.hasChildNodes();
  }

  get messages() {
    const reply = { role: "assistant", content: this.#answer.textContent };
    if (this.#thinking.hasChildNodes()) reply.reasoning_content = this.#thinking.textContent;
    return [{ role: "user", content: this.#question.textContent }, reply];
  }

  /** Shows what an event adds. */
  extend(tokens, thinking, answer) {
    const [thought, said] = this.#origins.split(tokens, thinking, answer);
    follow(() => {
      if (thinking) this.#fold.hidden = false;
      this.#thinking.append(...thought.map(coloured));
      this.#answer.append(...said.map(coloured));
    });
  }

  /** Ends the reply, with a note if it is incomplete. */
  end(note) {
    this.#reply.ariaBusy = "false";
    if (note) follow(() => this.#reply.append(element("p", "note", note)));
  }

  /** Takes the turn out of the conversation. Returns whether it was still in it. */
  remove() {
    this.#question.remove();
    this.#reply.remove();
    return turns.delete(this);
  }
}

export const messages = () => [...turns].flatMap((turn) => turn.messages);

export const clear = () => turns.forEach((turn) => turn.remove());
