// Keeps the page's state, and redraws when that, the stage, the theme or the size changes.

import { enableActions, stageActions } from "./actions.js";
import { Refusal } from "./api.js";
import { chart, paintGrid } from "./charts.js";
import { byId, el, fill } from "./dom.js";
import { firstReply, source } from "./first.js";
import { count, followTimeZone, moment, span } from "./format.js";
import { advance, jobsOf, objectiveKeys } from "./jobs.js";
import { Listing, PAGE } from "./listing.js";
import { drawOverview } from "./overview.js";
import { drawPanel } from "./panel.js";
import { Reading } from "./reading.js";
import { recall, remember } from "./remembered.js";
import { problem } from "./sheet.js";
import { Table } from "./table.js";
import { followTheme } from "./theme.js";
import { Views } from "./views.js";

const TASK_ENDED = ["success", "failed", "skipped", "upstream_failed", "removed"];
// Also when the task has ended: its last view may be yet to come, and it can be cleared.
const [USUALLY, AFTER_REFUSAL] = [3000, 15000];
// In seconds. A triggerer reports to Airflow every five.
const SILENCE = 20;

const EVERYTHING = { status: null, reason: null, retried: null, search: "" };
const filter = { ...EVERYTHING };
const table = new Table(select, draw);
const grid = chart(byId("grid"), paintGrid, select);
const views = new Views(select, draw);
const listing = new Listing(source, draw);
const reading = new Reading(source, choose);
let stage = null;
let isOpen = false;
let jobs = [];
let keys = [];
let now = 0;
let selection = recall("job");

function draw() {
  if (!stage) return;
  const isPaged = Boolean(stage.sets);
  const words = filter.search.toLowerCase().split(/\s+/).filter(Boolean);
  const passes = (job) =>
    (!filter.status || job.status === filter.status) &&
    (!filter.reason || job.reason === filter.reason) &&
    (!filter.retried || job.failures > 0) &&
    words.every((word) => job.text.includes(word));
  if (isPaged) jobs = listing.page(stage, filter);
  const shown = isPaged ? jobs : jobs.filter(passes);
  const shape = stage.outcomes ? "large" : jobs.length > 1 ? "" : jobs.length ? "single" : "empty";
  const chosen = selection && (isPaged ? listing.selected(selection.slot) : jobs.find((job) => job.name === selection.name));
  const scene = { stage, jobs, keys, now, shown, isOpen, isPaged, selected: shape === "single" ? jobs[0] : chosen };
  const filtered = Boolean(filter.status || filter.reason || filter.retried || words.length);
  byId("stage").className = shape;
  byId("tools").hidden = byId("lower").hidden = !jobs.length && !isPaged;
  byId("stage").style.setProperty("--plot", `${stage.outcomes ? Math.min(20 * stage.allocations.length, 200) : jobs.length > 5000 ? 200 : jobs.length > 40 ? 140 : jobs.length > 1 ? 90 : 38}px`);
  byId("reset").hidden = !filtered;
  byId("search").placeholder = isPaged ? "Search names" : "Search names, ids and reasons";
  const [some, all] = isPaged ? [listing.total, stage.status.total_jobs] : [shown.length, jobs.length];
  const tally = `${filtered ? `${count(some)} of ` : ""}${count(all)} ${stage.outcomes && !isPaged ? "of the jobs that did not complete" : "jobs"}`;
  fill(byId("shown"), isPaged && words.length && !listing.hasSearched ? (listing.error ? "Not searched" : "Searching…") : tally);
  drawPager(isPaged && listing.total > PAGE);
  fill(byId("trouble"), isPaged && listing.error && problem(listing.error, () => listing.retry()));
  drawOverview(stage, jobs, now, filter, setFilter);
  fill(byId("actions"), stageActions(stage, jobs));
  reading.draw(scene);
  drawPanel(scene, select, reading.buttons(scene.selected));
  table.draw(scene);
  grid(scene);
  views.draw(scene);
}

function drawPager(isNeeded) {
  const turn = (label, ariaLabel, step, disabled) => {
    const onclick = () => {
      listing.offset += step;
      table.rewind();
      draw();
    };
    return el("button.chip", { type: "button", ariaLabel, disabled, onclick }, label);
  };
  const end = Math.min(listing.offset + PAGE, listing.total);
  const parts = [turn("‹", "Previous page", -PAGE, !listing.offset), `${count(listing.offset + 1)}–${count(end)}`, turn("›", "Next page", PAGE, end === listing.total)];
  fill(byId("pager"), isNeeded && parts);
}

function select(index) {
  choose(jobs[index]);
}

function choose(job) {
  remember("job", (selection = job ? { name: job.name, slot: job.slot } : null));
  draw();
  if (!job) return;
  table.reveal(jobs.find((each) => each.name === job.name));
  byId("job").scrollIntoView({ block: "nearest" });
}

function setFilter(changes) {
  Object.assign(filter, changes);
  byId("search").value = filter.search;
  listing.offset = 0;
  table.rewind();
  draw();
}

function say(message) {
  stage = null;
  byId("stage").hidden = true;
  byId("message").hidden = false;
  fill(byId("message"), message);
}

function notify(...notices) {
  fill(byId("notices"), notices.filter(Boolean).map((notice) => el("p", {}, notice)));
}

/** A trigger writes only after a change, so it is its triggerer's heartbeat that shows a view to be current. */
function lastWatched(task) {
  if (task.state === "running") return source.now();
  const beat = task.state === "deferred" ? task.triggerer_job?.latest_heartbeat : task.scheduled_when;
  return Date.parse(beat) / 1000 || 0;
}

function show(task, fresh) {
  const going = Boolean(task) && !TASK_ENDED.includes(task.state);
  if (!fresh) {
    return say(going ? "Nothing to show: this task has no HPC jobs so far." : "Nothing to show: this task ran no HPC jobs.");
  }
  const open = going && !fresh.ended;
  const outage = open && fresh.board.outage_since;
  const watched = open ? Math.max(lastWatched(task), fresh.at) : fresh.at;
  const silent = open && source.now() - watched > SILENCE;
  const live = open && !silent && !outage;
  // The jobs' clocks stop when nobody sees the jobs.
  now = live ? Math.max(source.now(), fresh.at) : outage || watched;
  const changed = fresh !== stage || open !== isOpen;
  isOpen = open;
  if (changed) keys = objectiveKeys((jobs = jobsOf(fresh, now)));
  else if (open) advance(jobs, now);
  stage = fresh;
  byId("message").hidden = true;
  byId("stage").hidden = false;
  byId("freshness").classList.toggle("live", live);
  const age = `As of ${span(Math.max(source.now() - now, 0))} ago`;
  fill(byId("freshness"), live ? "Live" : open ? age : `${stage.ended ? "Ended" : "Last seen"} ${moment(stage.at)}`);
  const unsettled = stage.status.completed_jobs < stage.status.total_jobs;
  notify(
    silent && task.state === "deferred" && `No triggerer has watched the jobs since ${moment(watched)}. They are shown as they were then.`,
    stage.outcomes && !stage.sets && open && "This stage is too large to list. Its first failures are shown when it has ended.",
    outage && `The cluster has been out of reach since ${moment(outage)}. The jobs are shown as they were last seen.`,
    !going && !stage.ended && unsettled && "The task ended before its jobs did. They are shown as they were last seen.",
    going && (!task.state || task.state === "up_for_retry") && "The task is about to run again. These are its last try's jobs.",
  );
  if (changed || open) draw();
}

async function refresh(begun) {
  let soon = true;
  try {
    if (begun || !document.hidden) {
      const reply = await (begun ?? source.read());
      show(reply.task, reply.stage);
    }
  } catch (error) {
    soon = !(error instanceof Refusal);
    const message = soon ? `The jobs could not be read from Airflow (${error.message}). Trying again.` : error.message;
    if (!soon || !stage) say(message);
    else {
      notify(message);
      byId("freshness").classList.remove("live");
      if (!stage.ended) fill(byId("freshness"), `As of ${span(Math.max(source.now() - now, 0))} ago`);
    }
  }
  setTimeout(refresh, soon ? USUALLY : AFTER_REFUSAL);
}

byId("search").oninput = ({ target }) => setFilter({ search: target.value });
byId("reset").onclick = () => setFilter(EVERYTHING);
addEventListener("keydown", ({ key }) => key === "Escape" && !reading.isOpen && select(null));
addEventListener("resize", draw);
addEventListener("storage", () => {
  followTimeZone();
  if (stage?.ended) fill(byId("freshness"), `Ended ${moment(stage.at)}`);
  draw();
});
enableActions(source, () => source.read().then(({ task, stage: fresh }) => show(task, fresh)));
followTimeZone();
followTheme(draw);
refresh(firstReply);
