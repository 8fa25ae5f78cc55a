// The table of a stage that is too large for Airflow, a page at a time. The view has each job's state as a set of
// slots, so a filter needs nobody. Names, a search and the selected job's details come from the stage folder.

import { URGENCY, bareJob, inWords, statusOf } from "./jobs.js";
import { membersOf } from "./roaring.js";

export const PAGE = 200;
const TYPING = 150;

export class Listing {
  /** How many jobs pass the filter, and the position of the page's first. */
  total = 0;
  offset = 0;
  /** Why names or a search cannot be had. Nothing more is asked until `retry`. */
  error = null;
  #source;
  #onChange;
  #stageId = null;
  #stage = null;
  #sets = [];
  #names = new Map();
  #details = new Map();
  #search = { text: "", found: null };
  #isNaming = false;

  constructor(source, onChange) {
    [this.#source, this.#onChange] = [source, onChange];
  }

  get hasSearched() {
    return Boolean(this.#search.found);
  }

  retry() {
    [this.error, this.#search] = [null, { text: "", found: null }];
    this.#details.clear();
    this.#onChange();
  }

  /** The page's jobs, the most urgent first. */
  page(stage, filter) {
    this.#take(stage);
    this.#find(filter.search.trim());
    const { text, found } = this.#search;
    const chosen = this.#sets
      .filter(({ state }) => (!filter.status || statusOf(state) === filter.status) && (!filter.reason || inWords(state) === filter.reason))
      .map((set) => {
        if (text && set.searched !== found) Object.assign(set, { searched: found, matching: found ? set.slots.filter((slot) => found[slot]) : [] });
        return { state: set.state, slots: text ? (set.matching ?? []) : set.slots };
      });
    this.total = chosen.reduce((total, { slots }) => total + slots.length, 0);
    this.offset = Math.max(Math.min(this.offset, Math.floor((this.total - 1) / PAGE) * PAGE), 0);
    const jobs = [];
    let skipped = this.offset;
    for (const { state, slots } of chosen) {
      for (const slot of slots.slice(skipped, skipped + PAGE - jobs.length)) jobs.push(this.#job(slot, state, jobs.length));
      skipped = Math.max(skipped - slots.length, 0);
    }
    this.#name(jobs.map((job) => job.slot));
    return jobs;
  }

  /** Also if it is on no page, and with all that is known of it. */
  selected(slot) {
    const state = this.#sets.find(({ slots }) => slots.includes(slot))?.state;
    if (!state) return undefined;
    const key = `${slot} ${state}`;
    if (!this.#details.has(key) && state !== "queued" && !this.error) {
      this.#details.set(key, {});
      this.#ask("job", { slot, name: this.#names.get(slot) ?? "*" }, ({ details }) => this.#details.set(key, details));
    }
    this.#name([slot]);
    return this.#job(slot, state, -1);
  }

  #job(slot, state, index) {
    const name = this.#names.get(slot) ?? `#${slot}`;
    const known = { ...this.#stage.failures?.find((each) => each.slot === slot), ...this.#details.get(`${slot} ${state}`) };
    return bareJob({ ...known, name, slot, status: statusOf(state), reason: state }, index);
  }

  #take(stage) {
    if (stage === this.#stage) return;
    const stageId = `${stage.status.stage_id} ${stage.try}`;
    if (stageId !== this.#stageId) {
      for (const known of [this.#names, this.#details]) known.clear();
      [this.#stageId, this.#search] = [stageId, { text: "", found: null }];
    }
    for (const { slot, name } of stage.failures ?? []) this.#names.set(slot, name);
    const rank = ({ state }) => URGENCY.indexOf(statusOf(state));
    this.#sets = Object.entries(stage.sets).map(([state, text]) => ({ state, slots: membersOf(text) }));
    this.#sets.sort((a, b) => rank(a) - rank(b) || a.slots.length - b.slots.length);
    this.#stage = stage;
  }

  #find(text) {
    if (text === this.#search.text) return;
    const search = (this.#search = { text, found: null });
    const take = ({ slots, names }) => {
      for (const [slot, name] of Object.entries(names)) this.#names.set(Number(slot), name);
      const members = membersOf(slots);
      search.found = new Uint8Array((members.at(-1) ?? 0) + 1);
      for (const slot of members) search.found[slot] = 1;
    };
    if (text) setTimeout(() => search === this.#search && !this.error && this.#ask("names/matches", { query: text }, take), TYPING);
  }

  #name(slots) {
    const unnamed = slots.filter((slot) => !this.#names.has(slot));
    if (!unnamed.length || this.#isNaming || this.error) return;
    this.#isNaming = true;
    const take = (names) => unnamed.forEach((slot) => this.#names.set(slot, names[slot] ?? null));
    this.#ask("names", { slots: unnamed }, take, () => (this.#isNaming = false));
  }

  async #ask(path, query, take, then) {
    try {
      take(await this.#source.call(path, { query }));
    } catch (error) {
      this.error = error;
    }
    then?.();
    this.#onChange();
  }
}
