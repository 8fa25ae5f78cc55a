// The top of the page: how far the stage is, what it has cost, and why jobs wait or have failed.

import { byId, dot, el, fill } from "./dom.js";
import { count, hours, moment, percent, size, span } from "./format.js";
import { STATUSES, inWords, statusOf } from "./jobs.js";

const REASONS_SHOWN = 6;

export function drawOverview(stage, jobs, now, filter, setFilter) {
  const groups = groupBy(jobs, (job) => job.status);
  // Of a large stage there are only counts, and a page of its jobs.
  const amount = (status) => (stage.outcomes ? stage.status.counts[status] : groups.get(status)?.length) ?? 0;
  const total = stage.outcomes ? stage.status.total_jobs : jobs.length;
  const statuses = STATUSES.filter((status) => amount(status) || status === filter.status);
  const ended = amount("completed") + amount("failed") + amount("cancelled");

  fill(byId("headline"), headline(stage, jobs, ended, total));
  const cap = stage.max_concurrent && `at most ${count(stage.max_concurrent)} at once`;
  fill(byId("place"), [stage.place.title, stage.try > 1 && `try ${stage.try}`, cap].filter(Boolean).join(" · "));
  const bar = Object.assign(byId("progress"), { ariaValueMax: total, ariaValueNow: ended });
  if (!bar.children.length) bar.append(...STATUSES.map((status) => el(`span.${status}`)));
  STATUSES.forEach((status, at) => {
    bar.children[at].hidden = !amount(status);
    bar.children[at].style.flexGrow = amount(status);
  });

  const toggle = (key, value, ...content) => {
    const pressed = filter[key] === value;
    const onclick = () => setFilter({ status: null, reason: null, retried: null, [key]: pressed ? null : value });
    return el("button.chip", { type: "button", ariaPressed: pressed, disabled: !jobs.length && !stage.sets, title: value, onclick }, ...content);
  };
  fill(
    byId("states"),
    statuses.map((status) => toggle("status", status, dot(status), el("b", {}, count(amount(status))), ` ${status}`)),
  );
  const reasons = [...groupBy(jobs.filter((job) => job.reason), (job) => job.reason)];
  reasons.sort(([, a], [, b]) => (a[0].status === "queued") - (b[0].status === "queued") || b.length - a.length);
  const counted = Object.entries(stage.outcomes ?? {}).filter(([outcome]) => outcome !== statusOf(outcome));
  fill(
    byId("reasons"),
    counted.map(([outcome, jobs]) => toggle("reason", inWords(outcome), dot(statusOf(outcome)), el("b", {}, count(jobs)), ` ${inWords(outcome)}`)),
    reasons.slice(0, stage.outcomes ? 0 : REASONS_SHOWN).map(([reason, some]) => {
      const next = some.reduce((first, job) => Math.min(first, job.expected ?? Infinity), Infinity);
      const estimate = next < Infinity && el("span.quiet", {}, ` · next expected ${moment(next)}`);
      const lead = some[0].status === "queued" ? " queued: " : " ";
      return toggle("reason", reason, dot(some[0].status), el("b", {}, count(some.length)), lead + reason, estimate);
    }),
  );
  const onclick = () => setFilter({ status: null, reason: null, retried: !filter.retried });
  const figure = ([label, value]) => {
    const shown = label === "Retried" ? el("button.link", { type: "button", ariaLabel: `${value} retried`, ariaPressed: Boolean(filter.retried), onclick }, value) : value;
    return el("div", {}, el("dt", {}, label), el("dd", {}, shown));
  };
  fill(
    byId("figures"),
    [...(stage.outcomes ? [] : figures(stage, jobs, now)), fullness(stage)].filter(([, value]) => value).map(figure),
  );
}

function headline(stage, jobs, ended, total) {
  if (stage.opening) return "Preparing the stage";
  if (total === 1 && jobs.length) return `${jobs[0].name}: ${jobs[0].status}`;
  return total ? `${count(ended)} of ${count(total)} jobs have ended` : "The stage has no jobs";
}

function fullness({ allocations = [] }) {
  const running = allocations.filter((each) => each.state === "running");
  const share = running.reduce((total, each) => total + each.full, 0) / running.length;
  return ["Allocations", running.length && `${count(running.length)} running, ${percent(share)} full`];
}

/** Also of the jobs that still wait. One that is held back has waited since its stage began. */
function waits(stage, jobs, now) {
  const rows = stage.board.rows.filter((row) => row.try_number === stage.try);
  const held = stage.grows || !rows.length ? null : Math.max(now - rows[0].submitted_at, 0);
  const counting = jobs.filter((job) => !job.blocked && (job.status !== "cancelled" || jobs.length === 1));
  return counting.map((job) => job.queued ?? (job.status === "queued" ? held : null));
}

function figures(stage, jobs, now) {
  const sum = (some, key) => some.reduce((total, job) => total + job[key], 0);
  const started = jobs.filter((job) => job.status !== "queued" && job.status !== "cancelled");
  const ran = jobs.length === 1 ? jobs : started.filter((job) => job.status !== "running");
  const costed = jobs.filter((job) => job.core_hours != null);
  const timed = costed.filter((job) => job.cpu_seconds != null && job.core_hours);
  const used = (job) => job.memory_efficiency ?? job.peak_memory_bytes / 2 ** 70;
  const fullest = jobs.reduce((top, job) => (job.peak_memory_bytes && (!top || used(job) > used(top)) ? job : top), null);
  const retried = jobs.filter((job) => job.failures).length;
  const typical = jobs.length > 1;
  const soFar = jobs.some((job) => job.status === "queued" && !job.blocked) ? " so far" : "";
  const busy = timed.reduce((total, job) => total + Math.min(job.cpu_seconds / 3600, job.core_hours), 0);
  return [
    [typical ? `Median wait${soFar}` : "Queued", span(median(waits(stage, jobs, now)))],
    [typical ? "Median run" : "Running", span(median(ran.map((job) => job.ran)))],
    ["Retried", retried && count(retried)],
    ["Core-hours", costed.length && hours(costed.reduce((total, job) => total + (job.total_core_hours ?? job.core_hours), 0))],
    ["CPU efficiency", timed.length && percent(busy / sum(timed, "core_hours"))],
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
