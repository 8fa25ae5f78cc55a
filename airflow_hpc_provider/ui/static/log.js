// A job's whole log: a page at a time, searched on the server, and followed while it grows.

import { el, fill } from "./dom.js";
import { count, size, terminalText } from "./format.js";
import { pause, problem } from "./sheet.js";

const FOLLOW_EVERY = 3000;
// A search stops when it has found or read so much, and can be taken up again.
const [ENOUGH_LINES, ENOUGH_BYTES] = [200, 256 * 1024 ** 2];
const MOST_MARKS = 500;

export class LogView {
  #source;
  #job;
  #signal;
  #attempt = null;
  #page = {};
  #query = "";
  #turn = 0;
  #searchTurn = 0;
  #stream = el("select", { ariaLabel: "Stream" }, el("option", {}, "stdout"), el("option", {}, "stderr"));
  #attempts = el("select", { ariaLabel: "Attempt", hidden: true });
  #follow = el("input", { type: "checkbox" });
  #moves = el("span.moves");
  #position = el("span.quiet");
  #trouble = el("div");
  #text = el("pre.log", { tabIndex: 0, ariaLabel: "The log" }, "Reading…");
  #matches = el("div.matches", { hidden: true });
  #path = el("p.quiet.path");

  /** `isLive()` says whether the job may yet print more. */
  constructor(source, job, isLive, body, signal) {
    [this.#source, this.#job, this.#signal] = [source, job, signal];
    const search = el("input", { type: "search", placeholder: "Search the whole log", ariaLabel: "Search the log", maxLength: 200 });
    search.onkeydown = ({ key }) => key === "Enter" && this.#search(search.value);
    search.oninput = () => search.value || this.#search("");
    this.#stream.value = job.status === "failed" && job.stderr?.trim() ? "stderr" : "stdout";
    this.#stream.onchange = () => this.#switch();
    this.#attempts.onchange = () => {
      this.#attempt = this.#attempts.value;
      this.#follow.checked = false;
      this.#switch();
    };
    this.#follow.checked = isLive();
    this.#follow.onchange = () => {
      if (!this.#follow.checked) return;
      this.#attempt = null;
      this.#load();
    };
    body.replaceChildren(
      el("div.bar", {}, this.#stream, this.#attempts, this.#moves, el("label", {}, this.#follow, " Follow"), this.#position, search),
      this.#trouble,
      el("div.beside", {}, this.#text, this.#matches),
      this.#path,
    );
    this.#keepUp(isLive);
  }

  async #keepUp(isLive) {
    let [wasLive, began] = [isLive(), performance.now()];
    await this.#load();
    // A cluster that is slow to answer is asked less often.
    while (await pause(Math.min(Math.max(FOLLOW_EVERY, 3 * (performance.now() - began)), 30000), this.#signal)) {
      const hasEnded = wasLive && !isLive();
      [wasLive, began] = [isLive(), performance.now()];
      if (this.#follow.checked) await this.#load({}, true);
      if (hasEnded) this.#follow.checked = false;
    }
  }

  #switch() {
    this.#load();
    this.#search(this.#query);
  }

  #ask(path, query, attempt = this.#attempt) {
    const { slot, name } = this.#job;
    return this.#source.call(path, { query: { slot, name, stream: this.#stream.value, ...(attempt && { attempt }), ...query } });
  }

  /** With neither `start` nor `end`, the last page. */
  async #load(place = {}, isFollowing = false) {
    const turn = ++this.#turn;
    try {
      const page = await this.#ask("log", place);
      if (turn !== this.#turn) return;
      const { scrollTop, scrollHeight, clientHeight } = this.#text;
      const hasScrolledUp = isFollowing && scrollTop + clientHeight < scrollHeight - 40;
      this.#page = page;
      this.#draw();
      if (!hasScrolledUp) this.#text.scrollTop = "start" in place ? 0 : this.#text.scrollHeight;
    } catch (error) {
      if (turn !== this.#turn) return;
      // Or a refused login would be tried again and again.
      this.#follow.checked = false;
      this.#text.hidden = true;
      fill(this.#trouble, problem(error, () => this.#load(place)));
    }
  }

  #go(place) {
    this.#follow.checked = false;
    // A retry that begins meanwhile must not take this log's place.
    this.#attempt = this.#page.attempt;
    this.#load(place);
  }

  #draw() {
    const page = this.#page;
    const nothing = page.size === 0 ? `It has printed nothing on ${this.#stream.value}.` : "There is no log: the job has not started, has printed nothing so far, or its files have been removed.";
    fill(this.#trouble);
    this.#text.hidden = false;
    fill(this.#text, page.size ? marked(terminalText(page.text), this.#query) : el("span.quiet", {}, nothing));
    this.#attempts.hidden = page.attempts.length < 2;
    fill(this.#attempts, page.attempts.map((number) => el("option", { value: number }, `attempt ${number}`)));
    this.#attempts.value = page.attempt;
    const move = (name, can, place) => el("button.chip", { type: "button", disabled: !can, onclick: () => this.#go(place()) }, name);
    fill(
      this.#moves,
      move("Start", page.start > 0, () => ({ start: 0 })),
      move("Earlier", page.start > 0, () => ({ end: this.#page.start })),
      move("Later", page.end < page.size, () => ({ start: this.#page.end })),
      move("End", page.end < page.size, () => ({})),
    );
    const isWhole = page.start === 0 && page.end === page.size;
    fill(this.#position, page.size > 0 && (isWhole ? size(page.size) : `${size(page.start)} to ${size(page.end)} of ${size(page.size)}`));
    fill(this.#path, page.path && `${page.path}${page.offset ? `, from byte ${count(page.offset)},` : ""} on ${page.host}`);
  }

  async #search(query, start = 0, lines = []) {
    const [turn, enough, until, { attempt }] = [++this.#searchTurn, lines.length + ENOUGH_LINES, start + ENOUGH_BYTES, this.#page];
    this.#query = query;
    this.#matches.hidden = !query;
    if (this.#page.attempts && !this.#text.hidden) this.#draw();
    if (!query) return;
    const show = (...status) => {
      const line = ([at, text]) => el("button", { type: "button", onclick: () => this.#go({ start: at }) }, marked(terminalText(text), query));
      this.#matches.replaceChildren(el("div.quiet", { role: "status" }, status), ...lines.map(line));
    };
    show("Searching…");
    try {
      for (let isDone = false; !isDone; ) {
        const found = await this.#ask("log/matches", { query, start }, this.#attempt ?? attempt);
        if (turn !== this.#searchTurn || this.#signal.aborted) return;
        [start, lines] = [found.end, [...lines, ...found.lines]];
        const hasMore = start < found.size;
        isDone = !hasMore || lines.length >= enough || start >= until;
        const more = isDone && el("button.link", { type: "button", onclick: () => this.#search(query, start, lines) }, "Search on");
        show(`${count(lines.length)} ${lines.length === 1 ? "line" : "lines"}`, hasMore && ` in the first ${size(start)}. `, hasMore && more);
      }
    } catch (error) {
      if (turn === this.#searchTurn) show(problem(error, () => this.#search(query, start, lines)));
    }
  }
}

function marked(text, query) {
  if (!query) return text;
  const pieces = text.split(new RegExp(`(${query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i"));
  const rest = pieces.splice(2 * MOST_MARKS).join("");
  return [...pieces.map((piece, at) => (at % 2 ? el("mark", {}, piece) : piece)), rest];
}
