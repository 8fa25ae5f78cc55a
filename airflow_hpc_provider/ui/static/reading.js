// The buttons that lead to more than the tab's own data: a job's log, files and reports, and those of the stage.

import { showCurves } from "./curves.js";
import { byId, el, fill } from "./dom.js";
import { showFiles } from "./files.js";
import { showGraph } from "./graph.js";
import { LogView } from "./log.js";
import { Sheet, problem } from "./sheet.js";

export class Reading {
  #source;
  #onSelect;
  #scene;
  #sheet = new Sheet();
  #isSaving = false;

  constructor(source, onSelect) {
    this.#source = source;
    this.#onSelect = (job) => {
      this.#sheet.close();
      onSelect(job);
    };
  }

  get isOpen() {
    return this.#sheet.isOpen;
  }

  draw(scene) {
    this.#scene = scene;
    const csv = el("button.link", { type: "button", disabled: this.#isSaving, onclick: () => this.#saveResults() }, this.#isSaving ? "Preparing the CSV…" : "CSV");
    fill(byId("reading"), Object.keys(this.#ofStage()).map((name) => button("link", name, () => this.#sheet.open(this.#scene.stage.name, this.#ofStage(), name))), csv);
  }

  /** For the selected job's panel. */
  buttons(job) {
    const open = (name) => () => this.#sheet.open(this.#scene.selected.name, this.#ofJob(this.#scene.selected), name);
    return job?.slot != null && Object.keys(this.#ofJob(job)).map((name) => button("chip", name, open(name)));
  }

  #ofJob(job) {
    const now = () => {
      const { jobs, selected } = this.#scene;
      return selected?.slot === job.slot ? selected : (jobs.find((each) => each.slot === job.slot) ?? job);
    };
    const isLive = () => this.#scene.isOpen && ["queued", "running"].includes(now().status);
    const isLinked = job.parents.length > 0 || this.#scene.jobs.some((each) => each.parents.includes(job));
    return {
      Log: (...place) => new LogView(this.#source, now(), isLive, ...place),
      Files: (...place) => showFiles(this.#source, now(), ...place),
      Reports: (...place) => showCurves(this.#source, () => ({ jobs: [now()], isLive: isLive() }), () => {}, ...place),
      ...(isLinked && { Dependencies: (...place) => showGraph(() => ({ jobs: this.#scene.jobs, around: now() }), this.#onSelect, ...place) }),
    };
  }

  #ofStage() {
    const chosen = () => ({ jobs: this.#scene.shown.filter((job) => job.slot != null), selected: this.#scene.selected, isLive: this.#scene.isOpen });
    const isLinked = this.#scene.jobs.some((job) => job.parents.length);
    return {
      Reports: (...place) => showCurves(this.#source, chosen, this.#onSelect, ...place),
      ...(isLinked && { Dependencies: (...place) => showGraph(() => this.#scene, this.#onSelect, ...place) }),
    };
  }

  async #saveResults() {
    this.#isSaving = true;
    this.draw(this.#scene);
    try {
      await this.#source.save("results.csv", { body: notYetStored(this.#scene) });
    } catch (error) {
      this.#sheet.open(this.#scene.stage.name, { CSV: (body) => fill(body, problem(error)) }, "CSV");
    }
    this.#isSaving = false;
    this.draw(this.#scene);
  }
}

const button = (kind, name, onclick) => el(`button.${kind}`, { type: "button", onclick }, name);

/** Until a worker has stored a job's result, only the view knows how the job stands. */
function notYetStored({ stage, jobs }) {
  const row = (job) => {
    const whole = stage.board.results?.[job.slot]?.objectives;
    return {
      status: job.status,
      reason: ["failed", "cancelled"].includes(job.status) ? job.outcome : null,
      message: job.why || null,
      native_id: job.id || null,
      work_dir: job.work_dir,
      ended_at: job.status === "queued" ? null : job.attempts.at(-1)?.end,
      // As text, since parsing would round an integer that has too many digits.
      objectives: job.objectives?.endsWith("…") && whole != null ? JSON.stringify(whole) : job.objectives,
    };
  };
  return Object.fromEntries(stage.outcomes ? [] : jobs.filter((job) => !job.isStored).map((job) => [job.slot, row(job)]));
}
