// Which jobs come after which, from left to right. Of many, those that are alike share a box.

import { dot, el, fill, svg } from "./dom.js";
import { count } from "./format.js";
import { STATUSES } from "./jobs.js";
import { pause } from "./sheet.js";

const [ONE_BY_ONE, MOST_BOXES] = [60, 400];
const [WIDTH, HEIGHT, ACROSS, DOWN, LETTERS] = [150, 30, 48, 10, 20];

/** `chosen()` gives `{jobs, around}`. Around a job, only what it comes after, and what comes after it, is drawn. */
export async function showGraph(chosen, onSelect, body, signal) {
  const [legend, room] = [el("div.bar.quiet.legend"), el("div.scrolls")];
  body.replaceChildren(legend, room);
  let drawn = null;
  do {
    const { jobs, around } = chosen();
    if (jobs === drawn) continue;
    drawn = jobs;
    const linked = ordered(jobs, around);
    const boxes = boxesOf(linked, around);
    const notes = [
      boxes.length < linked.size && "Jobs that differ only in their numbers share a box.",
      boxes.length > MOST_BOXES && `These are the first ${MOST_BOXES} boxes of ${count(boxes.length)}.`,
      !around && linked.size < jobs.length && `${count(jobs.length - linked.size)} more without a dependency.`,
    ];
    const states = STATUSES.filter((status) => boxes.some((box) => box.jobs.some((job) => job.status === status)));
    fill(legend, states.map((status) => el("span", {}, dot(status), status)), notes.filter(Boolean).join(" "));
    fill(room, picture(boxes.slice(0, MOST_BOXES), around, onSelect));
  } while (await pause(1000, signal));
}

/** The jobs that have a dependency, parents first, each with its column. */
function ordered(jobs, around) {
  const children = new Map();
  for (const job of jobs) for (const parent of job.parents) children.get(parent)?.push(job) ?? children.set(parent, [job]);
  const reach = (next) => {
    const found = new Set([around]);
    for (const job of found) for (const other of next(job)) found.add(other);
    return [...found];
  };
  const wanted = new Set(
    around ? [...reach((job) => job.parents), ...reach((job) => children.get(job) ?? [])] : jobs.filter((job) => job.parents.length || children.has(job)),
  );
  const parentsOf = (job) => job.parents.filter((parent) => wanted.has(parent));
  const awaited = new Map([...wanted].map((job) => [job, parentsOf(job).length]));
  const columns = new Map(jobs.filter((job) => awaited.get(job) === 0).map((job) => [job, 0]));
  // A job is reached last from its parent in the furthest column.
  for (const [job, column] of columns) {
    for (const child of children.get(job) ?? []) {
      if (wanted.has(child) && awaited.set(child, awaited.get(child) - 1).get(child) === 0) columns.set(child, column + 1);
    }
  }
  return columns;
}

function boxesOf(columns, around) {
  const [boxes, boxOf] = [new Map(), new Map()];
  for (const [job, column] of columns) {
    const stem = columns.size > ONE_BY_ONE && job !== around ? job.name.replace(/\d+/g, "*") : job.name;
    const key = `${column} ${stem}`;
    if (!boxes.has(key)) boxes.set(key, { stem, column, jobs: [], parents: new Set() });
    const box = boxOf.set(job, boxes.get(key)).get(job);
    box.jobs.push(job);
    for (const parent of job.parents) if (boxOf.has(parent)) box.parents.add(boxOf.get(parent));
  }
  return [...boxes.values()];
}

/** Each box is as near to the middle of its parents as those above it allow. */
function place(boxes) {
  const columns = [];
  for (const box of boxes) (columns[box.column] ??= []).push(box);
  for (const column of columns) {
    for (const box of column) box.y = [...box.parents].reduce((total, parent) => total + parent.y, 0) / (box.parents.size || 1);
    let free = 2;
    for (const box of column.sort((a, b) => a.y - b.y)) {
      Object.assign(box, { x: 2 + box.column * (WIDTH + ACROSS), y: Math.max(box.y, free) });
      free = box.y + HEIGHT + DOWN;
    }
  }
}

function picture(boxes, around, onSelect) {
  place(boxes);
  const edge = (from, to) => {
    const [x, y, endX, endY] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x, to.y + HEIGHT / 2];
    // One that skips columns passes between their rows, or it would seem to end in a box on its way.
    const lane = y + (HEIGHT + DOWN) / 2;
    const bend = (x1, y1, x2, y2) => `C${(x1 + x2) / 2} ${y1} ${(x1 + x2) / 2} ${y2} ${x2} ${y2}`;
    const way = to.column - from.column > 1 ? `${bend(x, y, x + ACROSS, lane)}H${endX - ACROSS}${bend(endX - ACROSS, lane, endX, endY)}` : bend(x, y, endX, endY);
    return svg("path.edge", { d: `M${x} ${y}${way}m-6 -4l6 4l-6 4` });
  };
  const [width, height] = [Math.max(0, ...boxes.map((box) => box.x)) + WIDTH + 2, Math.max(0, ...boxes.map((box) => box.y)) + HEIGHT + DOWN];
  return svg(
    "svg",
    { width, height, role: "group", "aria-label": "The dependencies" },
    boxes.flatMap((box) => [...box.parents].map((parent) => edge(parent, box))),
    boxes.map((box) => node(box, around, onSelect)),
  );
}

function node({ stem, jobs, x, y }, around, onSelect) {
  const tally = STATUSES.map((status) => [status, jobs.filter((job) => job.status === status).length]).filter(([, some]) => some);
  const [name, many] = jobs.length > 1 ? [stem, ` ×${count(jobs.length)}`] : [jobs[0].name, ""];
  const words = `${name}: ${tally.map(([status, some]) => (many ? `${count(some)} ${status}` : status)).join(", ")}`;
  const room = LETTERS - many.length;
  let left = 0;
  const group = svg(
    `g.node${jobs.includes(around) ? ".chosen" : ""}`,
    { transform: `translate(${x} ${y})`, role: "button", tabindex: 0, "aria-label": words },
    svg("title", {}, words),
    svg("rect.box", { width: WIDTH, height: HEIGHT, rx: 3 }),
    tally.map(([status, some]) => {
      const width = 4 + ((WIDTH - 4 * tally.length) * some) / jobs.length;
      return svg(`rect.${status}`, { x: (left += width) - width, y: HEIGHT - 5, width, height: 5 });
    }),
    svg("text", { x: 8, y: 17 }, (name.length > room ? `${name.slice(0, room - 1)}…` : name) + many),
  );
  // Of several, the one that most needs looking at.
  const choose = () => onSelect(jobs.find((job) => job.status === "failed") ?? jobs.find((job) => job.status === "running") ?? jobs[0]);
  return Object.assign(group, { onclick: choose, onkeydown: ({ key }) => key === "Enter" && choose() });
}
