// The table of jobs. Only the rows in sight exist.

import { byId, dot, el, fill } from "./dom.js";
import { amount, moment, percent, size, span } from "./format.js";
import { URGENCY, numberOf } from "./jobs.js";

const ROW_HEIGHT = 28;
const SPARE_ROWS = 6;
const NATURAL = new Intl.Collator("en", { numeric: true });

const figure = (title, key, show, width = 84) => ({ title, width: `${width}px`, numeric: true, value: (job) => job[key], show });

// A column without a value in any job is left out, and a `wide` one gives way to the selected job's panel.
const COLUMNS = [
  { title: "Job", most: 220, share: 1.2, value: (job) => job.name },
  { title: "State", width: "108px", value: (job) => URGENCY.indexOf(job.status), cell: (job) => [dot(job.status), job.status] },
  { title: "Id", width: "minmax(92px, 0.7fr)", value: (job) => job.id || null, wide: true },
  { title: "Reason", most: 380, share: 2.2, value: (job) => job.why || null, cell: reason },
  { title: "Attempts", width: "82px", numeric: true, value: (job) => (job.failures ? job.failures + 1 : null), wide: true },
  { title: "Slice", width: "60px", numeric: true, value: (job) => (job.slice > 1 ? job.slice : null) },
  { ...figure("Queued", "queued", span, 96), wide: true },
  figure("Ran", "ran", span, 96),
  { ...figure("CPU", "cpu_efficiency", percent, 60), wide: true },
  { ...figure("Memory", "peak_memory_bytes", size), wide: true },
];
const AFTER_REASON = 4;

/** One column for each number, or else one for the whole text. */
function objectiveColumns(keys) {
  if (!keys.length) return [{ title: "Objectives", width: "minmax(96px, 1fr)", value: (job) => job.objectives, wide: true }];
  return keys.map((key) => ({
    id: `objective ${key}`,
    title: key || "Objectives",
    width: `${Math.min(Math.max(7 * key.length + 36, 100), 200)}px`,
    numeric: true,
    value: (job) => numberOf(job, key),
    show: amount,
    wide: true,
  }));
}

const idOf = (column) => column.id ?? column.title;

function reason(job) {
  return job.expected ? `${job.why} · expected ${moment(job.expected)}` : job.why;
}

/** Wide enough for names and reasons, up to `most`, even if the columns after them must then be scrolled to. */
function widthOf({ width, most, share, value }, jobs, hasPanel) {
  if (width) return width;
  const longest = jobs.reduce((top, job) => Math.max(top, value(job)?.length ?? 0), 0);
  return `minmax(${Math.min(Math.max(7.2 * longest + 20, 110), hasPanel ? 110 : most)}px, ${share}fr)`;
}

export class Table {
  #element = byId("table");
  #order = { column: COLUMNS[1], sign: 1 };
  #columns = [];
  #rows = [];
  #selected = null;

  constructor(onSelect, onSort) {
    this.#element.onscroll = () => this.#paint();
    byId("columns").onclick = ({ target }) => {
      const column = this.#columns.find((each) => idOf(each) === target.closest("button")?.value);
      if (!column) return;
      this.#order = { column, sign: idOf(column) === idOf(this.#order.column) ? -this.#order.sign : 1 };
      this.rewind();
      onSort();
    };
    // Not on click: a row that is redrawn while the button is down would swallow that.
    byId("rows").onpointerup = ({ target, button }) => {
      const row = target.closest("[data-index]");
      if (row && button === 0) onSelect(Number(row.dataset.index));
    };
    this.#element.onkeydown = (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1, Home: -Infinity, End: Infinity }[event.key];
      if (!step || !this.#rows.length) return;
      event.preventDefault();
      const at = Math.max(Math.min(this.#rows.indexOf(this.#selected) + step, this.#rows.length - 1), 0);
      onSelect(this.#rows[at].index);
    };
  }

  /** A page of a longer list keeps its order, since sorting it would pass for sorting them all. */
  draw({ jobs, shown, selected, keys, isPaged }) {
    const roomy = !selected || this.#element.clientWidth > 960;
    const all = COLUMNS.toSpliced(AFTER_REASON, 0, ...objectiveColumns(keys));
    const fits = (column) => roomy || !column.wide || idOf(column) === idOf(this.#order.column);
    this.#columns = all.filter((each) => fits(each) && jobs.some((job) => each.value(job) != null));
    this.#selected = shown.find((job) => job.name === selected?.name);
    this.#rows = isPaged ? shown : sorted(shown, this.#order);
    this.#element.ariaRowCount = shown.length + 1;
    const widths = this.#columns.map((column) => widthOf(column, shown, Boolean(selected)));
    this.#element.style.setProperty("--columns", widths.join(" "));
    byId("rows").style.height = `${shown.length * ROW_HEIGHT}px`;
    fill(byId("columns"), this.#columns.map((column) => this.#heading(column, isPaged)));
    this.#paint();
  }

  rewind() {
    this.#element.scrollTop = 0;
  }

  reveal(job) {
    const top = this.#rows.indexOf(job) * ROW_HEIGHT;
    const { scrollTop, clientHeight } = this.#element;
    if (top >= 0) this.#element.scrollTop = Math.min(Math.max(scrollTop, top + 2 * ROW_HEIGHT - clientHeight), top);
  }

  #heading(column, disabled) {
    const ariaSort = idOf(column) !== idOf(this.#order.column) ? "none" : this.#order.sign > 0 ? "ascending" : "descending";
    const button = el("button", { type: "button", value: idOf(column), title: column.title, disabled }, column.title);
    return el(column.numeric ? "span.numeric" : "span", { role: "columnheader", ariaSort }, button);
  }

  #paint() {
    const first = Math.max(Math.floor(this.#element.scrollTop / ROW_HEIGHT) - SPARE_ROWS, 0);
    const jobs = this.#rows.slice(first, first + Math.ceil(this.#element.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS);
    byId("rows").style.paddingTop = `${first * ROW_HEIGHT}px`;
    fill(byId("rows"), jobs.map((job, at) => this.#row(job, first + at)));
  }

  #row(job, position) {
    const cells = this.#columns.map(({ cell, show, value, numeric }) => {
      const content = cell ? cell(job) : show ? show(value(job)) : value(job);
      const long = typeof content === "string" && content.length > 16;
      return el(numeric ? "span.numeric" : "span", { role: "gridcell", ...(long && { title: content }) }, content);
    });
    const row = el("div", { role: "row", ariaRowIndex: position + 2, ariaSelected: job === this.#selected }, cells);
    row.dataset.index = job.index;
    return row;
  }
}

/** Jobs without a value come last in either direction. */
function sorted(jobs, { column, sign }) {
  const values = new Map(jobs.map((job) => [job, column.value(job)]));
  return jobs.toSorted((one, other) => {
    const [a, b] = [values.get(one), values.get(other)];
    if (a == null || b == null) return (a == null) - (b == null);
    return sign * (typeof a === "number" && typeof b === "number" ? a - b : NATURAL.compare(a, b));
  });
}
