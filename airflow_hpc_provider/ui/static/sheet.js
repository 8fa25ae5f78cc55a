// What needs more room than the tab leaves: a log, files, curves or the dependencies. It covers the page.

import { byId, el, fill } from "./dom.js";

export class Sheet {
  #element = byId("sheet");
  #shown = new AbortController();

  constructor() {
    this.#element.onclose = () => this.isOpen || this.#shown.abort();
  }

  get isOpen() {
    return this.#element.open;
  }

  /** Each of `parts` is a function `(body, signal)` that fills the sheet, and stops when it gets the signal. */
  open(title, parts, chosen) {
    this.#shown.abort();
    this.#shown = new AbortController();
    const tab = (name) => el("button", { type: "button", ariaPressed: name === chosen, onclick: () => this.open(title, parts, name) }, name);
    const close = el("button.close", { type: "button", ariaLabel: "Close", onclick: () => this.close() }, "×");
    const body = el("div.body");
    this.#element.ariaLabel = title;
    this.#element.replaceChildren(el("header", {}, el("h2", { title }, title), el("span.tabs", {}, Object.keys(parts).map(tab)), close), body);
    if (!this.isOpen) this.#element.showModal();
    this.#element.querySelector("[aria-pressed=true]").focus();
    fill(body, el("p.quiet", {}, "Reading…"));
    parts[chosen](body, this.#shown.signal);
  }

  close() {
    this.#element.close();
  }
}

/** The server may add a command, after an empty line. */
export function problem(error, again) {
  const [words, ...command] = error.message.split("\n\n");
  const retry = again && el("button.link", { type: "button", onclick: again }, "Try again");
  return el("div.problem", { role: "alert" }, el("p", {}, words, " ", retry), command.length > 0 && el("pre", {}, command.join("\n\n")));
}

/** Waits, also for as long as nobody looks. False if it has been told to stop. */
export async function pause(milliseconds, signal) {
  do await new Promise((resolve) => setTimeout(resolve, milliseconds));
  while (document.hidden && !signal.aborted);
  return !signal.aborted;
}
