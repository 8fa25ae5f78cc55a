// The HPC page: every stage that the user may see.

import { Refusal } from "./api.js";
import { byId, dot, el, fill } from "./dom.js";
import { count, followTimeZone, hours, moment, span, timeZone } from "./format.js";
import { STATUSES } from "./jobs.js";
import { followTheme } from "./theme.js";

const EVERY = 10000;
const TYPING = 200;
const PERIODS = { 1: "Today", 7: "7 days", 30: "30 days" };
const DAY = new Intl.DateTimeFormat("en", { weekday: "short", month: "short", day: "numeric", timeZone: "UTC" });

const unfolded = new Set();
let days = sessionStorage.getItem("hpc-days") ?? "7";
let fleet = null;
let timer;
let latest = 0;

const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const titleOf = (task) => `${task.dag_id}.${task.task_id}${task.map_index < 0 ? "" : `[${task.map_index}]`}`;

function toTab(selector, task, ...children) {
  const [dag, run, name] = [task.dag_id, task.run_id, task.task_id].map(encodeURIComponent);
  const href = `../dags/${dag}/runs/${run}/tasks/${name}${task.map_index < 0 ? "" : `/mapped/${task.map_index}`}/plugin/hpc`;
  return el(selector, { href, title: `${titleOf(task)} in run ${task.run_id}` }, ...children);
}

function connection(row) {
  const [status, words] =
    row.reachable === false ? ["failed", `Out of reach since ${moment(row.outage_since)}`]
    : row.reachable ? ["completed", "Reachable"]
    : row.stages ? ["unknown", row.seen_at ? "Not being watched" : "Not reached yet"]
    : ["queued", "Not in use"];
  const age = fleet.now - row.seen_at;
  const seen = !row.seen_at ? "Not seen yet" : `Last seen ${age < 60 ? "just now" : age < 3600 ? `${span(age - (age % 60))} ago` : moment(row.seen_at)}`;
  const place = [row.team && `team ${row.team}`, row.place].filter(Boolean).join(", ");
  const load = row.stages ? `${counted(row.stages, "stage")}: ${count(row.counts.running)} running, ${count(row.counts.queued)} queued` : "";
  return toTab(
    "a.connection",
    row.task,
    el("div", { title: `${row.name}: ${place}` }, el("b", {}, row.name), el("span.quiet", {}, place)),
    el("div", {}, dot(status), words, el("small", {}, seen)),
    load && el("div.quiet", {}, load),
  );
}

function stage({ task, name, connection, counts, waits, outage_since, unwatched_since }) {
  const shares = STATUSES.filter((status) => counts[status]).map((status) => {
    const share = el(`span.${status}`, { title: `${count(counts[status])} ${status}` });
    share.style.flexGrow = counts[status];
    return share;
  });
  return el(
    "tr",
    {},
    el("td", {}, toTab("a", task, titleOf(task)), name !== task.task_id && el("small", { title: name }, name)),
    el("td.quiet", { title: task.run_id }, task.run_id.replace(/^[a-z_]+__(?=\d{4}-)/, "")),
    el("td", { title: connection }, connection),
    el("td", {}, el("div.shares", {}, shares)),
    ["completed", "failed", "running", "queued"].map((status) =>
      el(`td.numeric${!counts[status] ? ".quiet" : status === "failed" ? ".trouble" : ""}`, {}, count(counts[status] ?? 0)),
    ),
    el(
      "td",
      {},
      outage_since && el("div.trouble", {}, `Out of reach since ${moment(outage_since)}`),
      unwatched_since && el("div.trouble", {}, `Not watched since ${moment(unwatched_since)}`),
      !outage_since && !shares.length && el("div.quiet", {}, "Starting"),
      waits.map(([why, jobs]) => el("div", {}, el("b", {}, count(jobs)), ` ${why}`)),
    ),
  );
}

/** A row leads to the stage that has the most of it, and unfolds to the next ones. */
function drawSums(id, { rows, total }, show, nothing, label = (name) => name) {
  const most = Math.max(...rows.map((row) => row.amount));
  const lines = rows.map(({ name, amount, stages, largest }) => {
    const key = `${id} ${name}`;
    const bar = el("div.bar");
    bar.style.width = `${most ? (100 * amount) / most : 0}%`;
    const toggle = el("button.link", { type: "button", value: key, ariaExpanded: String(unfolded.has(key)) }, counted(stages, "stage"));
    const part = (task) => el("div.sum", {}, toTab("a", task, titleOf(task), el("small", {}, task.run_id)), el("span", {}, show(task.amount)));
    const others = stages > largest.length && el("div.quiet", {}, `and ${count(stages - largest.length)} more`);
    return el(
      "div.sum",
      {},
      el("span", {}, stages ? [toTab("a", largest[0], label(name)), toggle] : label(name)),
      el(stages ? "b" : "span.quiet", {}, stages ? show(amount) : "0"),
      bar,
      unfolded.has(key) && el("div.parts", {}, largest.map(part), others),
    );
  });
  const rest = total > rows.length && el("p.quiet", {}, `and ${count(total - rows.length)} more`);
  fill(byId(id), rows.some((row) => row.stages) ? [...lines, rest] : el("p.quiet", {}, nothing));
}

function draw() {
  const { connections, live } = fleet;
  byId("message").hidden = true;
  byId("fleet").hidden = false;
  fill(byId("freshness"), `As of ${moment(fleet.now)}`);
  notify(fleet.problems);
  fill(byId("connections"), connections.length ? connections.map(connection) : el("p.quiet", {}, "No stage that you may see has used a cluster in this period."));
  fill(byId("shown"), live.rows.length < live.total ? `${count(live.rows.length)} of ${count(live.total)}${live.rows.length < live.matching ? ". Search for the others." : ""}` : count(live.total));
  fill(byId("live"), live.rows.length ? live.rows.map(stage) : el("tr", {}, el("td.quiet", { colSpan: 9 }, live.total ? "No live stage matches." : "No stage is live.")));
  fill(byId("periods"), Object.entries(PERIODS).map(([value, words]) => el("button.chip", { type: "button", value, ariaPressed: String(value === days) }, words)));
  drawSums("by-reason", fleet.reasons, count, "No job has failed.");
  drawSums("by-node", fleet.nodes, count, "No failure names a node.");
  const none = "None so far. They are counted when a task's try ends.";
  drawSums("by-day", { rows: fleet.days.toReversed() }, hours, none, (day) => DAY.format(Date.parse(day)));
  drawSums("by-dag", fleet.dags, hours, none);
}

function notify(notices) {
  fill(byId("notices"), notices.map((notice) => el("p", {}, notice)));
}

async function read(route) {
  followTimeZone();
  const query = new URLSearchParams({ days, zone: timeZone(), search: byId("search").value });
  const reply = await fetch(`api/${route}?${query}`, { cache: "no-store", signal: AbortSignal.timeout(60000) });
  if (reply.status === 401 || reply.status === 403) throw new Refusal("Log in to Airflow to see the HPC jobs.");
  if (reply.ok) return reply.json();
  const { detail } = await reply.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : `status ${reply.status}`);
}

async function refresh(route = "fleet") {
  const turn = ++latest;
  clearTimeout(timer);
  const answer = document.hidden && fleet ? fleet : await read(route).catch((error) => error);
  if (turn !== latest) return;
  timer = setTimeout(refresh, EVERY);
  if (!(answer instanceof Error)) {
    fleet = { ...fleet, ...answer };
    return draw();
  }
  const message = answer instanceof Refusal ? answer.message : `The stages could not be read from Airflow (${answer.message}). Trying again.`;
  if (fleet && !(answer instanceof Refusal)) return notify([message]);
  fleet = null;
  byId("fleet").hidden = true;
  byId("message").hidden = false;
  fill(byId("message"), message);
}

byId("search").oninput = () => {
  clearTimeout(timer);
  timer = setTimeout(() => refresh(fleet ? "fleet/live" : "fleet"), TYPING);
};
byId("periods").onclick = ({ target }) => {
  if (!target.value) return;
  sessionStorage.setItem("hpc-days", (days = target.value));
  refresh();
};
byId("recent").onclick = ({ target }) => {
  if (!target.value) return;
  if (!unfolded.delete(target.value)) unfolded.add(target.value);
  draw();
  [...document.querySelectorAll("#recent button")].find((button) => button.value === target.value)?.focus();
};
// A link would open Airflow inside this frame. Its own router follows the history.
addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || !frameElement) return;
  event.preventDefault();
  if (event.ctrlKey || event.metaKey || event.shiftKey) return void parent.open(link.href);
  parent.history.pushState(null, "", link.href);
  parent.dispatchEvent(new PopStateEvent("popstate"));
});
document.addEventListener("visibilitychange", () => refresh());
followTheme(() => {});
refresh();
