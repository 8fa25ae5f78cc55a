// Turns a stage's view into one object for each job.

import { count } from "./format.js";

export const STATUSES = ["completed", "failed", "cancelled", "unknown", "running", "queued"];
export const URGENCY = ["failed", "unknown", "running", "queued", "cancelled", "completed"];

const OUTCOMES = {
  exit_code: "exited with an error",
  out_of_memory: "ran out of memory",
  timeout: "ran out of time",
  stalled: "wrote nothing for too long",
  pruned: "was pruned",
  over_budget: "does not fit in the budget",
  preempted: "was preempted",
  node_failure: "lost its node",
  rejected: "was refused by the scheduler",
  missing_output: "did not write a required output",
  bad_output: "wrote a result that cannot be used",
  changed_input: "had an input that changed under it",
  cancelled: "was cancelled",
  lost: "left no evidence of how it ended",
  upstream_failed: "depends on a job that did not complete",
  sliced: "was continued",
};
const PARENTS_NAMED = 3;
const MOST_NUMBERS = 12;

export const inWords = (state) => (Object.hasOwn(OUTCOMES, state) ? OUTCOMES[state] : state);

/** `now` is how far the attempts that have not ended reach. */
export function jobsOf(stage, now) {
  const { roster, rows, outputs } = stage.board;
  if (stage.outcomes) return (stage.failures ?? []).map(bareJob);
  const jobs = (roster.names ?? []).map((name, index) => ({
    ...(stage.details?.[index] ?? stage.early?.[roster.slots[index]]),
    name,
    index,
    slot: roster.slots[index],
    request: roster.requests[roster.asks[index]],
    attempts: [],
    parents: [],
  }));
  const bySlot = new Map(jobs.map((job) => [roster.slots[job.index], job]));
  const printed = new Map(outputs.map((output) => [`${output.token} ${output.slot}`, output]));
  for (const row of rows) {
    numbersIn(row.slots).forEach((slot, at) => {
      if (row.states[at] === "recalled") return;
      const key = `${row.token} ${slot}`;
      bySlot.get(slot)?.attempts.push({ ...attemptOf(row, at, printed.get(key)), ...stage.board.earlier?.[key] });
    });
  }
  for (const [distance, slots] of Object.entries(stage.after ?? {})) {
    for (const slot of numbersIn(slots)) {
      if (bySlot.has(slot - distance)) bySlot.get(slot)?.parents.push(bySlot.get(slot - distance));
    }
  }
  for (const [slot, parents] of Object.entries(stage.gathers ?? {})) {
    for (const parent of numbersIn(parents)) if (bySlot.has(parent)) bySlot.get(Number(slot))?.parents.push(bySlot.get(parent));
  }
  for (const [why, slots] of Object.entries(stage.not_reused ?? {})) {
    for (const slot of numbersIn(slots)) if (bySlot.has(slot)) bySlot.get(slot).notReused = why;
  }
  const continuing = new Set(numbersIn(stage.continuing ?? ""));
  const due = new Set(numbersIn(stage.due));
  const waiting = new Set(numbersIn(stage.waiting ?? ""));
  // A job that was reported in an earlier try may have no row.
  const settled = [["upstream_failed", stage.doomed ?? ""], ...Object.entries(stage.settled ?? {})];
  const outcomes = new Map(settled.flatMap(([outcome, slots]) => numbersIn(slots).map((slot) => [slot, outcome])));
  for (const slot of Object.values(stage.settled ?? {}).flatMap(numbersIn)) if (bySlot.has(slot)) bySlot.get(slot).isStored = true;
  bySlot.forEach((job, slot) => {
    job.nodes ??= job.attempts.at(-1)?.nodes;
    job.outcome = job.reason ?? outcomes.get(slot) ?? job.attempts.at(-1)?.state;
    job.status ??= due.has(slot) ? "queued" : statusOf(job.outcome ?? "cancelled");
    if (!STATUSES.includes(job.status)) job.status = "unknown";
    job.numbers ??= numbersOf(job.objectives);
    relate(job, continuing.has(slot), now);
  });
  bySlot.forEach((job, slot) => describe(job, due.has(slot), waiting.has(slot)));
  advance(jobs, now);
  return jobs;
}

/** A job of a stage that is too large for Airflow, which has no attempts or parents in the view. */
export function bareJob(known, index) {
  const job = { ...known, index, outcome: known.reason, attempts: [], parents: [], numbers: {} };
  if (job.status === "queued") Object.assign(job, { reason: null, why: "" });
  else describe(job);
  return Object.assign(job, { id: known.native_id ?? "", queued: known.queue_seconds, ran: known.run_seconds });
}

/** The numbers in a job's objectives, by their path. A lone number has an empty one. */
function numbersOf(json) {
  const found = [];
  const walk = (value, path) => {
    if (typeof value === "number") found.push([path.join("."), value]);
    else if (value && typeof value === "object") {
      for (const key of Object.keys(value)) if (found.length < MOST_NUMBERS) walk(value[key], [...path, key]);
    }
  };
  try {
    if (json) walk(JSON.parse(json), []);
  } catch {
    // It was cut short.
  }
  return Object.fromEntries(found);
}

/** The paths of the numbers that the most jobs have. */
export function objectiveKeys(jobs) {
  const counts = new Map();
  for (const job of jobs) for (const key in job.numbers) counts.set(key, (counts.get(key) ?? 0) + 1);
  return [...counts].sort(([, a], [, b]) => b - a).slice(0, MOST_NUMBERS).map(([key]) => key);
}

export const numberOf = (job, key) => (Object.hasOwn(job.numbers, key) ? job.numbers[key] : null);

/** Tells the attempts that were slices from those that failed. */
function relate(job, continuing, now) {
  const { attempts, codes } = job;
  attempts.forEach((attempt, at) => {
    const next = attempts[at + 1];
    if (next ? next.slice > attempt.slice : continuing) Object.assign(attempt, { state: "sliced", status: "completed" });
    // It was still stopping when it was last seen.
    else if (!next && job.status === "cancelled" && attempt.status === "running") {
      Object.assign(attempt, { state: "cancelled", status: "cancelled", end: now });
    }
    attempt.code ??= next ? codes?.[at + 1 - attempts.length + codes.length] : job.return_code;
  });
  job.slice = attempts.length ? attempts.at(-1).slice + continuing : null;
  job.failures = attempts.slice(0, -1).filter((attempt) => attempt.status === "failed").length;
}

/** Lets the clocks of the live jobs run on. */
export function advance(jobs, now) {
  for (const job of jobs) {
    for (const attempt of job.attempts) {
      const live = attempt.status === "queued" || attempt.status === "running";
      const until = attempt.end ?? (live ? now : null);
      const waited = attempt.start ?? (attempt.status === "queued" || attempt.status === "cancelled" ? until : null);
      attempt.queued = waited && Math.max(waited - attempt.submitted, 0);
      attempt.ran = attempt.start && until && Math.max(until - attempt.start, 0);
    }
    job.queued = job.queue_seconds ?? job.attempts.at(-1)?.queued;
    job.ran = job.run_seconds ?? job.attempts.at(-1)?.ran;
  }
}

export function statusOf(state) {
  if (["upstream_failed", "pruned", "over_budget"].includes(state)) return "cancelled";
  return STATUSES.includes(state) ? state : "failed";
}

function attemptOf(row, at, output) {
  const state = row.states[at] ?? "queued";
  return {
    number: row.attempt,
    try: row.try_number,
    slice: row.slice ?? 1,
    id: row.ids[at],
    state,
    status: statusOf(state),
    note: row.notes[at],
    nodes: row.nodes?.[at] ? [row.nodes[at]] : null,
    submitted: row.submitted_at,
    start: state === "queued" ? null : row.starts[at],
    expected: state === "queued" ? row.starts[at] : null,
    end: row.ends[at],
    output,
  };
}

/** `reason` is shared by many jobs, and `why` is this job's own. */
function describe(job, due, waiting) {
  const last = job.attempts.at(-1);
  job.id = last?.id ?? "";
  const open = job.parents.filter((parent) => parent.status !== "completed");
  job.blocked = job.status === "queued" && (waiting || open.length > 0);
  if (job.status === "failed" || job.outcome === "upstream_failed" && job.status === "cancelled") job.reason = inWords(job.outcome ?? "failed");
  else if (job.status !== "queued") job.reason = null;
  else if (job.blocked && open.length) job.reason = "waits for an earlier job";
  else if (!due) job.reason = last?.note;
  else if (last?.state === "sliced") job.reason = "about to go on with its next slice";
  else job.reason = last ? "about to be retried" : "not submitted yet";
  job.expected = job.status === "queued" ? last?.expected : null;
  const note = job.status === "completed" || job.status === "queued" ? null : last?.note;
  job.why = job.message ?? [job.reason, note].filter(Boolean).join(": ");
  if (job.blocked && open.length) {
    const more = open.length > PARENTS_NAMED ? ` and ${count(open.length - PARENTS_NAMED)} more` : "";
    job.why = `waits for ${open.slice(0, PARENTS_NAMED).map((parent) => parent.name).join(", ")}${more}`;
  }
  job.text = [job.name, job.id, job.status, job.reason, job.why].join("\n").toLowerCase();
}

function numbersIn(ranges) {
  return ranges.split(",").filter(Boolean).flatMap((range) => {
    const [first, last = first] = range.split("-").map(Number);
    return Array.from({ length: last - first + 1 }, (_, step) => first + step);
  });
}
