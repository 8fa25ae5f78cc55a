// Stopping and rerunning jobs, after a confirmation that says what else is affected.

import { byId, el, fill } from "./dom.js";
import { count } from "./format.js";

const LIVE = ["queued", "running"];
const NAMED = 20;

let source;
let refresh;

export function enableActions(theSource, onDone) {
  [source, refresh] = [theSource, onDone];
  byId("dismiss").onclick = () => byId("confirm").close();
}

/** For the header. Jobs that only waited for a failed one follow it by themselves. */
export function stageActions(stage, jobs) {
  const failed = jobs.filter((job) => ["failed", "cancelled"].includes(job.status) && job.outcome !== "upstream_failed");
  const { failed: failures = 0, cancelled = 0 } = stage.status.counts;
  if (stage.grows || !(stage.outcomes ? failures + cancelled : failed.length && jobs.length > 1)) return null;
  const names = stage.outcomes ? null : failed.map((job) => job.name);
  // A button is replaced only when it looks different, so it carries all that it acts on.
  return button("Rerun the failed jobs", stage, "rerun", names);
}

export function jobActions(stage, job) {
  if (LIVE.includes(job.status)) return !stage.ended && button("Stop this job", stage, "stop", [job.name]);
  return !stage.grows && job.outcome !== "upstream_failed" && button("Rerun this job", stage, "rerun", [job.name]);
}

function button(label, stage, action, names) {
  const value = JSON.stringify([stage.status.stage_id, stage.try, names]);
  return el("button.chip", { type: "button", value, onclick: () => ask(action, names, stage.try) }, label);
}

const listed = (names, all = names.length) =>
  names.slice(0, NAMED).join(", ") + (all > NAMED ? ` and ${count(all - NAMED)} more` : "");

async function ask(action, names, tryNumber) {
  const [dialog, agree, words] = [byId("confirm"), byId("agree"), byId("consequences")];
  const body = { ...source.task, id: crypto.getRandomValues(new Uint32Array(4)).join("-"), try_number: tryNumber, names };
  const say = (...lines) => fill(words, lines.filter(Boolean).map((line) => el("p", {}, line)));
  const verb = action === "stop" ? "Stop" : "Rerun";
  fill(byId("question"), `${verb} ${names ? listed(names) : "the jobs that did not complete"}?`);
  fill(agree, verb);
  agree.disabled = true;
  say("Looking at what that would affect…");
  dialog.showModal();
  try {
    const { others, count: more, tasks } = await source.call("consequences", { query: { action }, body });
    const effect = action === "stop" ? "These come after it, and will not run" : "These will run again too";
    say(
      action === "stop" && "It ends as cancelled, and is not retried.",
      others.length ? `${effect}: ${listed(others, more)}.` : names && "No other job is affected.",
      tasks.length > 0 && `The other jobs are kept. This clears: ${listed(tasks)}.`,
    );
    agree.disabled = false;
  } catch (error) {
    return say(error.message);
  }
  agree.onclick = async () => {
    agree.disabled = true;
    try {
      await source.call(action, { body });
      dialog.close();
      refresh();
    } catch (error) {
      // It has the same id, so sending it again does no harm.
      agree.disabled = false;
      say(error.message);
    }
  };
}
