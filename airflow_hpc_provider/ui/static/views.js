// The chart beside the grid: the timeline, the best objective so far, or a packed stage's allocations.

import { chart, paintBest, paintTimeline } from "./charts.js";
import { byId, dot, el, fill } from "./dom.js";
import { amount, count, percent } from "./format.js";
import { inWords, numberOf, statusOf } from "./jobs.js";
import { recall, remember } from "./remembered.js";

export class Views {
  #chosen = recall("chart");
  #objective = recall("objective");
  #timeline;
  #best;
  #record = null;
  #onChange;

  constructor(onSelect, onChange) {
    this.#timeline = chart(byId("timeline"), paintTimeline, onSelect);
    this.#best = chart(byId("best"), paintBest, onSelect);
    this.#onChange = onChange;
    byId("direction").value = recall("direction") ?? "1";
    byId("direction").onchange = ({ target }) => {
      remember("direction", target.value);
      onChange();
    };
    byId("objective").onchange = ({ target }) => {
      remember("objective", (this.#objective = target.value));
      onChange();
    };
    byId("record").onclick = () => onSelect(this.#record.job.index);
  }

  draw(scene) {
    const { stage, jobs, keys } = scene;
    const [packed, compared] = [stage.allocations?.length > 0, jobs.length > 1 && keys.length > 0];
    const names = [!stage.outcomes && "Timeline", compared && "Best", (packed || stage.outcomes) && "Allocations"].filter(Boolean);
    const usual = compared && stage.grows ? "Best" : packed && !stage.ended ? "Allocations" : names[0];
    const view = names.includes(this.#chosen) ? this.#chosen : usual;
    const choose = (name) => () => {
      remember("chart", (this.#chosen = name));
      this.#onChange();
    };
    fill(byId("views"), names.map((name) => el("button", { type: "button", ariaPressed: name === view, onclick: choose(name) }, name)));
    for (const part of document.querySelectorAll("[data-view]")) part.hidden = part.dataset.view !== view;
    if (view === "Timeline") this.#timeline(scene);
    else if (view === "Best") this.#drawBest(scene);
    else drawAllocations(stage.allocations);
  }

  #drawBest({ stage, shown, keys, now, selected }) {
    const [menu, sign] = [byId("objective"), Number(byId("direction").value)];
    const key = keys.includes(this.#objective) ? this.#objective : keys[0];
    fill(menu, keys.map((each) => el("option", { value: each }, each || "objective")));
    menu.value = key;
    const began = stage.board.rows[0]?.submitted_at ?? stage.at;
    // A job that an earlier try completed may have no times.
    const points = shown
      .filter((job) => job.status === "completed" && numberOf(job, key) != null)
      .map((job) => ({ job, value: numberOf(job, key), at: Math.max(job.attempts.at(-1)?.end ?? began, began) }))
      .sort((a, b) => a.at - b.at);
    const steps = [];
    for (const point of points) if (!steps.length || sign * point.value < sign * steps.at(-1).value) steps.push(point);
    this.#record = steps.at(-1);
    fill(byId("record"), this.#record && `${amount(this.#record.value)} by ${this.#record.job.name}`);
    this.#best({ points, steps, began, now, selected });
  }
}

/** Those that run come first, and then the latest. */
function drawAllocations(allocations) {
  const rank = ({ state }) => ["queued", "running"].indexOf(state);
  const rows = allocations.toReversed().sort((a, b) => rank(b) - rank(a)).map(({ id, state, taken, running, full }) => {
    const jobs = `${count(taken)} ${taken === 1 ? "job" : "jobs"}`;
    const words = { running: `${percent(full)} full · ${count(running)} running · ${jobs} taken`, queued: "queued" };
    return el(
      "div",
      { role: "listitem" },
      el("span", {}, dot(statusOf(state)), id ?? "not sent"),
      state === "running" ? el("progress", { value: full }) : el("span"),
      el("span.quiet", {}, words[state] ?? `${inWords(state)} · ${jobs}`),
    );
  });
  fill(byId("allocations"), rows);
}
