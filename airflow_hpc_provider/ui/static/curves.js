// What jobs have written to $HPC_REPORTS: a plot for each number, with a line for each job.

import { dot, el, fill, svg } from "./dom.js";
import { amount, count } from "./format.js";
import { STATUSES } from "./jobs.js";
import { pause, problem } from "./sheet.js";

const MOST_JOBS = 200;
const MOST_PLOTS = 12;
const READ_EVERY = 10000;
const COUNTER = /^(epoch|step|global_step|iter|iteration|generation|round|cycle|time|t)$/i;
const [LEFT, RIGHT, TOP, BOTTOM] = [62, 14, 8, 20];
// A report's position is no key of it.
const POSITION = "";

/** `chosen()` gives the jobs as they are now, `{jobs, selected, isLive}`. */
export async function showCurves(source, chosen, onSelect, body, signal) {
  const across = el("select", { ariaLabel: "Across" });
  const logarithmic = el("input", { type: "checkbox" });
  const [legend, plots] = [el("span.quiet.legend"), el("div.scrolls.plots")];
  const bar = el("div.bar", {}, el("label", {}, "By ", across), el("label", {}, logarithmic, " Logarithmic"), legend);
  let curves = [];

  function draw() {
    const keys = [...new Set(curves.flatMap(({ points }) => points.flatMap(([, numbers]) => Object.keys(numbers))))];
    if (!keys.length) {
      const example = el("pre", {}, `echo '{"epoch": 3, "loss": 0.41}' >> "$HPC_REPORTS"`);
      return fill(body, el("p.quiet", {}, "No numbers have been reported. A job reports by appending lines of JSON:"), example);
    }
    if (!bar.isConnected) body.replaceChildren(bar, plots);
    const x = across.options.length ? across.value : ((keys.length > 1 && keys.find((key) => COUNTER.test(key))) || POSITION);
    fill(across, [POSITION, ...keys].map((key) => el("option", { value: key }, key || "report")));
    across.value = x;
    const shown = keys.filter((key) => key !== x).slice(0, MOST_PLOTS);
    const columns = Math.max(Math.min(shown.length, Math.floor(plots.clientWidth / 360)), 1);
    const width = Math.floor((plots.clientWidth - 16) / columns) - 12;
    const height = Math.max(Math.min(plots.clientHeight / Math.ceil(shown.length / columns) - 32, 420), 150);
    const scale = logarithmic.checked ? [Math.log10, (power) => 10 ** power] : [Number, Number];
    const { jobs, selected } = chosen();
    fill(plots, shown.map((y) => el("figure", {}, el("figcaption", {}, y), plot(curves, { x, y, width, height, scale, selected, onSelect }))));
    const states = STATUSES.filter((status) => curves.some(({ job }) => job.status === status));
    const part = jobs.length > MOST_JOBS ? `, of ${MOST_JOBS} that were read; filter the table for others` : "";
    fill(legend, jobs.length > 1 && [`${count(curves.length)} ${curves.length === 1 ? "job" : "jobs"}${part}`, ...states.map((status) => el("span", {}, dot(status), status))]);
  }

  across.onchange = logarithmic.onchange = draw;
  addEventListener("resize", () => curves.length && draw(), { signal });
  try {
    for (let goesOn = true; goesOn; goesOn &&= await pause(READ_EVERY, signal)) {
      const { jobs, isLive } = chosen();
      const rank = (job) => (job.status === "running" ? 0 : job.status === "queued" ? 2 : 1);
      const some = jobs.toSorted((a, b) => rank(a) - rank(b)).slice(0, MOST_JOBS);
      const found = some.length ? await source.call("reports", { query: { slots: some.map((job) => job.slot) } }) : {};
      if (signal.aborted) return;
      curves = some.filter((job) => found[job.slot]).map((job) => ({ job, points: found[job.slot] }));
      draw();
      goesOn = isLive;
    }
  } catch (error) {
    fill(body, problem(error, () => showCurves(source, chosen, onSelect, body, signal)));
  }
}

function plot(curves, { x, y, width, height, scale: [scaled, unscaled], selected, onSelect }) {
  const valueOf = (numbers, key) => (Object.hasOwn(numbers, key) ? numbers[key] : NaN);
  const lines = curves
    .map(({ job, points }) => {
      const pairs = points.map(([at, numbers]) => [x === POSITION ? at : valueOf(numbers, x), scaled(valueOf(numbers, y))]);
      return { job, pairs: pairs.filter((pair) => pair.every(Number.isFinite)) };
    })
    .filter(({ pairs }) => pairs.length)
    .sort((a, b) => (a.job.slot === selected?.slot) - (b.job.slot === selected?.slot));
  if (!lines.length) return el("p.quiet", {}, "It has no value that these axes can show.");
  const all = lines.flatMap(({ pairs }) => pairs);
  const [xs, ys] = [axis(all.map(([at]) => at), LEFT, width - RIGHT, 90), axis(all.map(([, at]) => at), height - BOTTOM, TOP, 45)];
  const line = ({ job, pairs }) => {
    const places = pairs.map(([a, b]) => `${xs.place(a).toFixed(1)} ${ys.place(b).toFixed(1)}`);
    const kind = job.slot === selected?.slot ? ".chosen" : lines.length > 12 ? ".faint" : "";
    // A lone point is a line without length, which its round ends make a dot.
    const d = `M${places.join("L")}h0`;
    const words = `${job.name}, ${job.outcome === "pruned" ? "pruned" : job.status}: ${amount(unscaled(pairs.at(-1)[1]))}`;
    const group = svg(`g.curve.${job.status}${kind}${pairs.length === 1 ? ".lone" : ""}`, {}, svg("title", {}, words), svg("path.reach", { d }), svg("path", { d }));
    return Object.assign(group, { onclick: () => onSelect(job) });
  };
  return svg(
    "svg",
    { width, height, role: "img", "aria-label": `${y} by ${x || "report"}` },
    ys.ticks.flatMap((at) => [
      svg("path.rule", { d: `M${LEFT} ${ys.place(at)}H${width - RIGHT}` }),
      svg("text", { x: LEFT - 6, y: ys.place(at) + 4, "text-anchor": "end" }, amount(scaled === Number ? at : Number(unscaled(at).toPrecision(3)))),
    ]),
    xs.ticks.map((at) => svg("text", { x: xs.place(at), y: height - 4, "text-anchor": "middle" }, amount(at))),
    lines.map(line),
  );
}

/** Round values, about `gap` pixels apart. */
function axis(values, from, to, gap) {
  const [low, high] = values.reduce(([min, max], value) => [Math.min(min, value), Math.max(max, value)], [Infinity, -Infinity]);
  if (low === high) return { place: () => (from + to) / 2, ticks: [low] };
  const rough = (high - low) / Math.max(Math.abs(to - from) / gap, 2);
  const step = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  const first = Math.ceil(low / step);
  const ticks = Array.from({ length: Math.min(Math.floor(high / step) - first + 1, 50) }, (_, at) => (first + at) * step);
  return { place: (value) => from + ((value - low) / (high - low)) * (to - from), ticks };
}
