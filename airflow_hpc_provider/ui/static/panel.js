// All that is known of the selected job.

import { jobActions } from "./actions.js";
import { byId, dot, el, fill } from "./dom.js";
import { count, hours, moment, percent, span, terminalText } from "./format.js";
import { inWords } from "./jobs.js";
import { memoryOf } from "./overview.js";

const PARENTS_LISTED = 50;

export function drawPanel({ stage, selected: job, isOpen }, onSelect, readingButtons) {
  const panel = byId("job");
  panel.hidden = !job;
  if (!job) return fill(panel);
  if (panel.dataset.name !== job.name) panel.scrollTop = 0;
  panel.dataset.name = job.name;
  const close = el("button.close", { type: "button", ariaLabel: "Close", onclick: () => onSelect(null) }, "×");
  // One child for each part, present or not, so that a part that grows leaves the others as they are.
  const parts = [
    el("div.chips", {}, readingButtons, jobActions(stage, job)),
    job.why && el(`p.why.${job.status}`, {}, job.why),
    job.status === "failed" && tail(job, job.attempts.at(-1), "stderr"),
    facts(stage, job),
    job.parents.length > 0 && parents(job, onSelect),
    efficiency(job),
    job.objectives && [el("h3", {}, "Objectives"), el("pre", {}, indented(job.objectives))],
    tail(job, job.attempts.at(-1), "stdout"),
    job.status !== "failed" && tail(job, job.attempts.at(-1), "stderr"),
    !printed(job) && el("p.quiet", {}, whyNoOutput(stage, job, isOpen)),
    job.attempts.length > 1 && [
      el("h3", {}, job.slice > 1 ? "Slices and attempts" : "Attempts"),
      ...job.attempts.map((attempt) => history(stage, job, attempt)),
    ],
  ];
  fill(
    panel,
    el("header", {}, el("h2", {}, dot(job.status), job.name), el("span.quiet", {}, job.status), close),
    parts.map((part) => el("div", {}, part)),
  );
}

function facts(stage, job) {
  const last = job.attempts.at(-1);
  const pairs = [
    ["Id", identity(stage, job.id)],
    ["Attempt", last && last.number - last.slice + 1],
    ["Slice", stage.max_slices && job.slice && `${job.slice} of at most ${stage.max_slices}`],
    // A job that was refused has -1, and never ran.
    ["Exit code", job.return_code >= 0 && job.return_code.toString()],
    ["Submitted", moment(last?.submitted)],
    ["Expected", moment(job.expected)],
    ["Queued", span(job.queued)],
    ["Ran", span(job.ran)],
    ["Core-hours", hours(job.total_core_hours ?? job.core_hours)],
    ["Asks for", job.request],
    ["Nodes", job.nodes?.join(", ")],
    ["Not reused", job.notReused],
    ["Folder", job.work_dir],
    ["Outputs", job.outputs?.join(", ")],
  ];
  const known = pairs.filter(([, value]) => value);
  return el("dl", {}, known.map(([label, value]) => el("div", {}, el("dt", {}, label), el("dd", {}, value))));
}

function parents(job, onSelect) {
  const open = job.parents.toSorted((a, b) => (a.status === "completed") - (b.status === "completed") || a.index - b.index);
  const chips = open.slice(0, PARENTS_LISTED).map(({ index, name, status }) =>
    el("button.chip", { type: "button", title: status, onclick: () => onSelect(index) }, dot(status), name),
  );
  const more = open.length > PARENTS_LISTED && `and ${count(open.length - PARENTS_LISTED)} more`;
  return [el("h3", {}, "Comes after"), el("div.chips", {}, chips, more)];
}

function identity(stage, id) {
  const href = id && stage.place.job_url?.replaceAll("{id}", encodeURIComponent(id));
  if (!/^https?:\/\//i.test(href)) return id;
  const onclick = (event) => {
    // The frame that Airflow gives a plugin opens no windows of its own.
    event.preventDefault();
    parent.open(href, "_blank", "noopener,noreferrer");
  };
  return el("a", { href, rel: "noreferrer", title: "The job's own page", onclick }, id);
}

function efficiency(job) {
  const gauge = (label, share, text) =>
    text && el("label.gauge", {}, el("span.quiet", {}, label), share != null && el("progress", { value: share }), el("span", {}, text));
  const beyond = job.cpu_efficiency > 1.05 ? `; it kept ${(job.cpu_efficiency * job.cores).toFixed(1)} cores busy, and was given ${job.cores}` : "";
  return [
    gauge("CPU efficiency", job.cpu_efficiency, percent(job.cpu_efficiency) + beyond),
    gauge("Peak memory", job.memory_efficiency, memoryOf(job)),
  ];
}

function textOf(job, attempt, stream) {
  const own = attempt === job.attempts.at(-1) && job[stream] !== job.message && job[stream];
  return terminalText(own || attempt?.tails?.[stream] || attempt?.output?.tails[stream] || "");
}

const printed = (job) => ["stdout", "stderr"].some((stream) => textOf(job, job.attempts.at(-1), stream));

function whyNoOutput(stage, job, isOpen) {
  const last = job.attempts.at(-1);
  if (job.outcome === "rejected" || (!stage.outcomes && job.status === "cancelled" && !last?.start && job.return_code == null)) return "It never started.";
  if (job.status === "queued") return isOpen ? "It has not started." : "It had not started when it was last seen.";
  if (job.status !== "running" && job.stdout != null && job.stderr != null) return "It printed nothing.";
  return `None of its output ${isOpen ? "has been read yet" : "was read"}. Its log has all that there is.`;
}

function tail(job, attempt, stream) {
  const text = textOf(job, attempt, stream);
  const age = attempt?.status === "running" && attempt.output && el("small", {}, `as of ${moment(attempt.output.read_at)}`);
  return text && [el("h3", {}, `End of ${stream}`, age), el("div.tail", {}, el("pre", {}, text))];
}

function history(stage, job, attempt) {
  const how = attempt.message ?? (attempt.state === "exit_code" && attempt.code ? `exited with code ${attempt.code}` : inWords(attempt.state));
  const where = [stage.try > 1 && attempt.try && `try ${attempt.try}`, stage.max_slices && `slice ${attempt.slice}`].filter(Boolean).join(", ");
  const outcome = [where && `(${where})`, how, attempt.ran != null && `after ${span(attempt.ran)}`].filter(Boolean).join(" ");
  const line = [dot(attempt.status), `${attempt.number}. `, outcome, attempt.id && " · id ", identity(stage, attempt.id)];
  const tails = attempt === job.attempts.at(-1) ? [] : ["stderr", "stdout"].flatMap((stream) => tail(job, attempt, stream));
  return el("div.attempt", {}, el("p", {}, line), attempt.note && el("p.quiet", {}, attempt.note), tails);
}

function indented(json) {
  try {
    // Parsing would round an integer that has too many digits.
    return /\d{16}/.test(json.replace(/\.\d+/g, "")) ? json : JSON.stringify(JSON.parse(json), null, 2);
  } catch {
    return json; // It was cut short.
  }
}
