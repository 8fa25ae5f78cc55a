// Turns a stage's view into one object for each job.

export const STATUSES = ["completed", "failed", "cancelled", "unknown", "running", "queued"];

const OUTCOMES = {
  exit_code: "exited with an error",
  out_of_memory: "ran out of memory",
  timeout: "ran out of time",
  preempted: "was preempted",
  node_failure: "lost its node",
  rejected: "was refused by the scheduler",
  missing_output: "did not write a required output",
  bad_output: "wrote a result that cannot be used",
  cancelled: "was cancelled",
  lost: "left no evidence of how it ended",
  upstream_failed: "depends on a job that did not complete",
};

export const inWords = (state) => (Object.hasOwn(OUTCOMES, state) ? OUTCOMES[state] : state);

/** `now` is how far the attempts that have not ended reach. */
export function jobsOf(stage, now) {
  const { roster, rows, outputs } = stage.board;
  const jobs = (roster.names ?? []).map((name, index) => ({
    ...(stage.details?.[index] ?? stage.early?.[roster.slots[index]]),
    name,
    index,
    request: roster.requests[roster.asks[index]],
    attempts: [],
  }));
  const bySlot = new Map(jobs.map((job) => [roster.slots[job.index], job]));
  const printed = new Map(outputs.map((output) => [`${output.token} ${output.slot}`, output]));
  for (const row of rows) {
    numbersIn(row.slots).forEach((slot, at) => {
      if (row.states[at] === "recalled") return;
      bySlot.get(slot)?.attempts.push(attemptOf(row, at, printed.get(`${row.token} ${slot}`)));
    });
  }
  const due = new Set(numbersIn(stage.due));
  const waiting = new Set(numbersIn(stage.waiting ?? ""));
  // A job that was reported in an earlier try may have no row.
  const settled = Object.entries(stage.settled ?? {});
  const outcomes = new Map(settled.flatMap(([outcome, slots]) => numbersIn(slots).map((slot) => [slot, outcome])));
  bySlot.forEach((job, slot) => describe(job, due.has(slot), waiting.has(slot), outcomes.get(slot)));
  advance(jobs, now);
  return jobs;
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

function statusOf(state) {
  if (state === "upstream_failed") return "cancelled";
  return STATUSES.includes(state) ? state : "failed";
}

function attemptOf(row, at, output) {
  const state = row.states[at] ?? "queued";
  return {
    number: row.attempt,
    id: row.ids[at],
    state,
    status: statusOf(state),
    note: row.notes[at],
    submitted: row.submitted_at,
    start: state === "queued" ? null : row.starts[at],
    expected: state === "queued" ? row.starts[at] : null,
    end: row.ends[at],
    output,
  };
}

/** `reason` is shared by many jobs, and `why` is this job's own. */
function describe(job, due, waiting, outcome) {
  const last = job.attempts.at(-1);
  job.id = last?.id ?? "";
  job.status ??= due ? "queued" : statusOf(outcome ?? last?.state ?? "cancelled");
  if (!STATUSES.includes(job.status)) job.status = "unknown";
  if (job.status === "failed") job.reason = inWords(outcome ?? last?.state ?? "failed");
  else if (job.status === "queued" && waiting) job.reason = "waits for an earlier job";
  else if (job.status === "queued" && due) job.reason = last ? "about to be retried" : "not submitted yet";
  else if (job.status === "queued") job.reason = last?.note;
  job.expected = job.status === "queued" ? last?.expected : null;
  const note = job.status === "completed" || job.status === "queued" ? null : last?.note;
  job.why = job.message ?? [job.reason, note].filter(Boolean).join(": ");
  job.text = [job.name, job.id, job.status, job.reason, job.why].join("\n").toLowerCase();
}

function numbersIn(ranges) {
  return ranges.split(",").filter(Boolean).flatMap((range) => {
    const [first, last = first] = range.split("-").map(Number);
    return Array.from({ length: last - first + 1 }, (_, step) => first + step);
  });
}
