// The top of the page: how far the stage is, what it has cost, and why jobs wait or have failed.

import { byId, dot, el, fill } from "./dom.js";
import { count, hours, moment, percent, size, span } from "./format.js";
import { STATUSES } from "./jobs.js";

const REASONS_SHOWN = 6;

export function drawOverview(stage, jobs, filter, setFilter) {
  const groups = groupBy(jobs, (job) => job.status);
  const statuses = STATUSES.filter((status) => groups.has(status) || status === filter.status);
  const amount = (status) => groups.get(status)?.length ?? 0;
  const ended = amount("completed") + amount("failed") + amount("cancelled");

  fill(byId("headline"), headline(stage, jobs, ended));
  fill(byId("place"), stage.place.title, stage.max_concurrent && ` · at most ${count(stage.max_concurrent)} at once`);
  const bar = Object.assign(byId("progress"), { ariaValueMax: jobs.length, ariaValueNow: ended });
  if (!bar.children.length) bar.append(...STATUSES.map((status) => el(`span.${status}`)));
  STATUSES.forEach((status, at) => {
    bar.children[at].hidden = !amount(status);
    bar.children[at].style.flexGrow = amount(status);
  });

  const toggle = (key, value, ...content) => {
    const pressed = filter[key] === value;
    const onclick = () => setFilter({ status: null, reason: null, [key]: pressed ? null : value });
    return el("button.chip", { type: "button", ariaPressed: pressed, title: value, onclick }, ...content);
  };
  fill(
    byId("states"),
    statuses.map((status) => toggle("status", status, dot(status), el("b", {}, count(amount(status))), ` ${status}`)),
  );
  const reasons = [...groupBy(jobs.filter((job) => job.reason), (job) => job.reason)];
  reasons.sort(([, a], [, b]) => (a[0].status === "queued") - (b[0].status === "queued") || b.length - a.length);
  fill(
    byId("reasons"),
    reasons.slice(0, REASONS_SHOWN).map(([reason, some]) => {
      const next = some.reduce((first, job) => Math.min(first, job.expected ?? Infinity), Infinity);
      const estimate = next < Infinity && el("span.quiet", {}, ` · next expected ${moment(next)}`);
      const lead = some[0].status === "queued" ? " queued: " : " ";
      return toggle("reason", reason, dot(some[0].status), el("b", {}, count(some.length)), lead + reason, estimate);
    }),
  );
  fill(
    byId("figures"),
    figures(jobs).filter(([, value]) => value).map(([label, value]) => el("div", {}, el("dt", {}, label), el("dd", {}, value))),
  );
}

function headline(stage, jobs, ended) {
  if (stage.opening) return "Preparing the stage";
  if (jobs.length === 1) return `${jobs[0].name}: ${jobs[0].status}`;
  return jobs.length ? `${count(ended)} of ${count(jobs.length)} jobs have ended` : "The stage has no jobs";
}

function figures(jobs) {
  const sum = (some, key) => some.reduce((total, job) => total + job[key], 0);
  const started = jobs.filter((job) => job.status !== "queued" && job.status !== "cancelled");
  const ran = jobs.length === 1 ? jobs : started.filter((job) => job.status !== "running");
  const costed = jobs.filter((job) => job.core_hours != null);
  const timed = costed.filter((job) => job.cpu_seconds != null && job.core_hours);
  const fullness = (job) => job.memory_efficiency ?? job.peak_memory_bytes / 2 ** 70;
  const fullest = jobs.reduce((top, job) => (job.peak_memory_bytes && (!top || fullness(job) > fullness(top)) ? job : top), null);
  const retried = jobs.filter((job) => job.attempts.length > 1).length;
  const typical = jobs.length > 1 ? "Median " : "";
  return [
    [typical ? "Median wait" : "Queued", span(median((started.length ? started : jobs).map((job) => job.queued)))],
    [typical ? "Median run" : "Running", span(median(ran.map((job) => job.ran)))],
    ["Retried", retried && count(retried)],
    ["Core-hours", costed.length && hours(sum(costed, "core_hours"))],
    ["CPU efficiency", timed.length && percent(sum(timed, "cpu_seconds") / sum(timed, "core_hours") / 3600)],
    ["Peak memory", fullest && memoryOf(fullest)],
  ];
}

export function memoryOf(job) {
  const [peak, asked] = [size(job.peak_memory_bytes), size(job.requested_memory_bytes)];
  return peak && asked ? `${peak} of ${asked}` : peak;
}

function median(values) {
  const known = Float64Array.from(values.filter((value) => value != null)).sort();
  return known.length ? (known[(known.length - 1) >> 1] + known[known.length >> 1]) / 2 : null;
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) groups.get(keyOf(item))?.push(item) ?? groups.set(keyOf(item), [item]);
  return groups;
}
