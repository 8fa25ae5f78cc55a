// Keeps the page's state, and redraws when that, the stage, the theme or the size changes.

import { Refusal, Source } from "./api.js";
import { chart, paintGrid, paintTimeline } from "./charts.js";
import { byId, el, fill } from "./dom.js";
import { count, moment } from "./format.js";
import { advance, jobsOf } from "./jobs.js";
import { drawOverview } from "./overview.js";
import { drawPanel } from "./panel.js";
import { Table } from "./table.js";

const TASK_ENDED = ["success", "failed", "skipped", "upstream_failed", "removed"];
const [WHILE_LIVE, AFTERWARDS] = [3000, 15000];

const source = new Source(new URLSearchParams(location.search));
const filter = { status: null, reason: null, search: "" };
const table = new Table(select, draw);
const charts = [chart(byId("grid"), paintGrid, select), chart(byId("timeline"), paintTimeline, select)];
let stage = null;
let jobs = [];
let selection = null;

function draw() {
  if (!stage) return;
  const words = filter.search.toLowerCase().split(/\s+/).filter(Boolean);
  const shown = jobs.filter(
    (job) =>
      (!filter.status || job.status === filter.status) &&
      (!filter.reason || job.reason === filter.reason) &&
      words.every((word) => job.text.includes(word)),
  );
  const scene = { jobs, shown, selected: jobs[jobs.length === 1 ? 0 : selection] };
  const filtered = Boolean(filter.status || filter.reason || words.length);
  byId("stage").className = jobs.length > 1 ? "" : jobs.length ? "single" : "empty";
  byId("stage").style.setProperty("--plot", `${jobs.length > 5000 ? 200 : jobs.length > 40 ? 140 : jobs.length > 1 ? 90 : 38}px`);
  byId("reset").hidden = !filtered;
  fill(byId("shown"), `${filtered ? `${count(shown.length)} of ` : ""}${count(jobs.length)} jobs`);
  drawOverview(stage, jobs, filter, setFilter);
  drawPanel(stage, scene.selected, () => select(null));
  table.draw(scene);
  charts.forEach((redraw) => redraw(scene));
}

function select(index) {
  selection = index;
  draw();
  table.reveal(jobs[index]);
  if (index != null) byId("job").scrollIntoView({ block: "nearest" });
}

function setFilter(changes) {
  Object.assign(filter, changes);
  byId("search").value = filter.search;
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

/** Returns whether more is to be expected. */
function show(task, fresh) {
  const going = Boolean(task) && !TASK_ENDED.includes(task.state);
  if (!fresh) {
    say(going ? "Nothing to show: this task has no HPC jobs so far." : "Nothing to show: this task ran no HPC jobs.");
    return going;
  }
  const live = going && !fresh.ended;
  const now = live ? Math.max(Date.now() / 1000, fresh.at) : fresh.at;
  const changed = fresh !== stage;
  if (changed) jobs = jobsOf(fresh, now);
  else if (live) advance(jobs, now);
  stage = fresh;
  byId("message").hidden = true;
  byId("stage").hidden = false;
  byId("freshness").classList.toggle("live", live);
  fill(byId("freshness"), live ? "Live" : `${stage.ended ? "Ended" : "Last seen"} ${moment(stage.at)}`);
  const outage = stage.board.outage_since;
  const unsettled = jobs.some((job) => job.status === "queued" || job.status === "running");
  notify(
    live && outage && `The cluster has been out of reach since ${moment(outage)}. The jobs are shown as they were last seen.`,
    !going && !stage.ended && unsettled && "The task ended before its jobs did. They are shown as they were last seen.",
    going && (!task.state || task.state === "up_for_retry") && "The task is about to run again. These are its last try's jobs.",
  );
  if (changed || live) draw();
  return going;
}

async function refresh() {
  let soon = true;
  try {
    if (!document.hidden) {
      const reply = await source.read();
      soon = show(reply.task, reply.stage);
    }
  } catch (error) {
    soon = !(error instanceof Refusal);
    const message = soon ? `The jobs could not be read from Airflow (${error.message}). Trying again.` : error.message;
    if (soon && stage) notify(message);
    else say(message);
  }
  setTimeout(refresh, soon ? WHILE_LIVE : AFTERWARDS);
}

/** Airflow's theme is a class on its own page. Outside it, the system's holds. */
function followTheme() {
  const host = frameElement?.ownerDocument.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = () => {
    document.documentElement.classList.toggle("dark", host ? host.classList.contains("dark") : system.matches);
    document.documentElement.classList.toggle("framed", Boolean(host));
    draw();
  };
  if (host) new MutationObserver(apply).observe(host, { attributeFilter: ["class"] });
  system.onchange = apply;
  apply();
}

byId("search").oninput = ({ target }) => setFilter({ search: target.value });
byId("reset").onclick = () => setFilter({ status: null, reason: null, search: "" });
addEventListener("keydown", ({ key }) => key === "Escape" && select(null));
addEventListener("resize", draw);
followTheme();
refresh();
