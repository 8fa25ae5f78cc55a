// The grid and the timeline. They are canvases because ten thousand elements would not be smooth.

import { byId, dot, el, fill } from "./dom.js";
import { amount, span } from "./format.js";
import { STATUSES } from "./jobs.js";

const FADED = 0.16;
const LARGEST_CELL = 26;
const TALLEST_BAR = 18;
const AXIS = 18;
const MARGIN = 5;
const STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];

/** `paint(pen, width, height, colours, scene)` draws, and returns a function that finds the job at a point. */
export function chart(canvas, paint, onSelect) {
  let jobAt = () => null;
  canvas.onpointermove = (event) => {
    const job = jobAt(event.offsetX, event.offsetY);
    canvas.style.cursor = job ? "pointer" : "";
    showTip(job, event);
  };
  canvas.onpointerleave = () => showTip(null);
  canvas.onclick = (event) => {
    const job = jobAt(event.offsetX, event.offsetY);
    if (job) onSelect(job.index);
  };
  return (scene) => {
    const { clientWidth: width, clientHeight: height } = canvas.parentElement;
    if (!width || !height || canvas.hidden) return;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const style = getComputedStyle(canvas);
    pen.font = `11px ${style.fontFamily}`;
    const colours = [...STATUSES, "text", "quiet", "line", "accent"].map((name) => [name, style.getPropertyValue(`--${name}`)]);
    jobAt = paint(pen, width, height, Object.fromEntries(colours), scene);
  };
}

export function paintGrid(pen, width, height, colours, { jobs, shown, selected }) {
  // In whole pixels of the device, or the cells would blur.
  const pixel = 1 / devicePixelRatio;
  let cell = Math.round(LARGEST_CELL / pixel) * pixel;
  while (cell > 1.5 * pixel && Math.floor(width / cell) * Math.floor(height / cell) < jobs.length) cell -= pixel;
  if (Math.floor(width / cell) * Math.floor(height / cell) < jobs.length) cell = 0.98 * Math.sqrt((width * height) / jobs.length);
  const across = Math.floor(width / cell);
  const side = cell - (cell >= 12 ? 2 : cell >= 4 ? 1 : 0);
  const corner = (job) => [(job.index % across) * cell, Math.floor(job.index / across) * cell];
  const lit = new Set(shown);
  for (const job of jobs) {
    pen.fillStyle = colours[job.status];
    pen.globalAlpha = lit.has(job) ? 1 : FADED;
    if (side < 8) pen.fillRect(...corner(job), side, side);
    else {
      pen.beginPath();
      pen.roundRect(...corner(job), side, side, side / 6);
      pen.fill();
      if (job.status === "failed") cross(pen, ...corner(job), side);
    }
  }
  Object.assign(pen, { globalAlpha: 1, strokeStyle: colours.text, lineWidth: 2 });
  if (selected) pen.strokeRect(...corner(selected), side, side);
  return (x, y) => (x < across * cell ? jobs[Math.floor(y / cell) * across + Math.floor(x / cell)] : null);
}

export function paintTimeline(pen, width, height, colours, { shown, selected }) {
  const began = (job) => job.attempts[0].start ?? job.attempts[0].end ?? Number.MAX_VALUE;
  const jobs = shown.filter((job) => job.attempts.length).sort((a, b) => began(a) - began(b) || a.index - b.index);
  let [first, last] = [Infinity, -Infinity];
  for (const attempt of jobs.flatMap((job) => job.attempts)) {
    first = Math.min(first, attempt.submitted);
    last = Math.max(last, attempt.submitted + attempt.queued + attempt.ran);
  }
  if (!jobs.length) return () => null;
  const scale = paintAxis(pen, width, height, colours, last - first);
  const pitch = Math.min((height - AXIS) / jobs.length, TALLEST_BAR);
  const thickness = pitch >= 4 ? pitch * 0.8 : Math.max(pitch, 1);
  // Where rows share a pixel, failures are drawn last so that they stay in sight.
  for (const layer of ["queued", "completed", "cancelled", "running", "failed"]) {
    pen.fillStyle = colours[layer];
    jobs.forEach((job, row) => {
      for (const { status, submitted, queued, ran } of job.attempts) {
        const [from, lasts] = layer === "queued" ? [submitted, queued] : [submitted + queued, status === layer ? ran : null];
        if (lasts != null) pen.fillRect((from - first) * scale, row * pitch, Math.max(lasts * scale, 1.5), thickness);
      }
    });
  }
  if (jobs.length > 1 && jobs.includes(selected)) {
    const [middle, half] = [jobs.indexOf(selected) * pitch + thickness / 2, Math.max(thickness / 2, 2)];
    pen.fillStyle = colours.text;
    pen.fill(new Path2D(`M0 ${middle - 4}l6 4l-6 4z`));
    pen.globalAlpha = FADED;
    pen.fillRect(0, middle - half, width, 2 * half);
  }
  return (x, y) => jobs[Math.floor(y / pitch)];
}

/** Each job's number where it ended, and a line along the best so far. */
export function paintBest(pen, width, height, colours, { points, steps, began, now, selected }) {
  if (!points.length) return () => null;
  const last = Math.max(points.at(-1).at, now);
  const [low, high] = points.reduce(([min, max], { value }) => [Math.min(min, value), Math.max(max, value)], [Infinity, -Infinity]);
  const gutter = Math.max(...[low, high].map((value) => pen.measureText(amount(value)).width)) + MARGIN;
  pen.translate(gutter, 0);
  const scale = paintAxis(pen, width - gutter - MARGIN, height, colours, last - began);
  const depth = height - AXIS - 2 * MARGIN;
  const place = ({ at, value }) => [(at - began) * scale, MARGIN + (high > low ? (high - value) / (high - low) : 0.5) * depth];
  const mark = (point, radius) => {
    pen.beginPath();
    pen.arc(...place(point), radius, 0, 7);
    pen.fill();
  };
  Object.assign(pen, { fillStyle: colours.completed, globalAlpha: 0.55 });
  for (const point of points) mark(point, points.length > 500 ? 1.2 : 2.5);
  Object.assign(pen, { globalAlpha: 1, strokeStyle: colours.accent, lineWidth: 2, fillStyle: colours.text });
  pen.beginPath();
  steps.forEach((step, at) => {
    pen.lineTo(...place(step));
    pen.lineTo(...place({ ...step, at: steps[at + 1]?.at ?? last }));
  });
  pen.stroke();
  points.filter((point) => point.job === selected).forEach((point) => mark(point, 4));
  Object.assign(pen, { fillStyle: colours.quiet, textAlign: "right", textBaseline: "middle" });
  for (const value of new Set([low, high])) pen.fillText(amount(value), -MARGIN, place({ at: began, value })[1]);
  return (x, y) => {
    const distance = (point) => Math.hypot(place(point)[0] + gutter - x, place(point)[1] - y);
    const nearest = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    return distance(nearest) < 10 ? nearest.job : null;
  };
}

/** Returns the pixels for a second. */
function paintAxis(pen, width, height, colours, seconds) {
  const length = Math.max(seconds, 1);
  const scale = width / length;
  const step = STEPS.find((each) => each * scale >= 80) ?? Math.ceil(80 / scale / 86400) * 86400;
  for (let at = 0; at <= length; at += step) {
    pen.fillStyle = colours.line;
    pen.fillRect(Math.round(at * scale), 0, 1, height - 2);
    pen.fillStyle = colours.quiet;
    const label = at === 0 ? "0" : at < 10 ? `${at} s` : span(at);
    if (at * scale + 4 + pen.measureText(label).width < width) pen.fillText(label, at * scale + 4, height - 3);
  }
  return scale;
}

/** Failure is not told by colour alone. */
function cross(pen, x, y, side) {
  const [near, far] = [side * 0.3, side * 0.7];
  Object.assign(pen, { strokeStyle: "#fff", lineWidth: Math.max(side / 12, 1), lineCap: "round" });
  pen.stroke(new Path2D(`M${x + near} ${y + near}L${x + far} ${y + far}M${x + far} ${y + near}L${x + near} ${y + far}`));
}

function showTip(job, event) {
  const tip = byId("tip");
  tip.hidden = !job;
  if (!job) return;
  const times = [job.queued != null && `queued ${span(job.queued)}`, job.ran != null && `ran ${span(job.ran)}`];
  fill(
    tip,
    el("div", {}, dot(job.status), el("b", {}, job.name), ` ${job.status}`),
    job.why && el("div", {}, job.why.slice(0, 200)),
    job.objectives && el("div", {}, job.objectives.slice(0, 200)),
    el("div.quiet", {}, times.filter(Boolean).join(", ")),
  );
  const left = Math.min(event.clientX + 14, document.documentElement.clientWidth - tip.offsetWidth - 6);
  tip.style.translate = `${left}px ${event.clientY + 16}px`;
}
