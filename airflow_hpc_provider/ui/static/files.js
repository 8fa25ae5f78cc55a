// Where a job ran, and its outputs. An image is only ever shown in an <img>, where no script of it can run.

import { el, fill } from "./dom.js";
import { count, size } from "./format.js";
import { problem } from "./sheet.js";

const IMAGES_SHOWN = 12;

export async function showFiles(source, job, body, signal) {
  const own = { slot: job.slot, name: job.name };
  try {
    const { details, files, file_count: total, largest } = await source.call("job", { query: own });
    const nodes = details.nodes.length ? details.nodes : job.nodes;
    const facts = [["Folder", details.work_dir], ["Nodes", nodes?.join(", ")]].filter(([, value]) => value);
    const images = files.filter((file) => file.is_image && file.is_small).slice(0, IMAGES_SHOWN);
    const trouble = el("div");
    const row = ({ path, size: bytes, location, is_small: isSmall }) => {
      const onclick = () => source.save("output", { query: { ...own, path } }).then(() => fill(trouble), (error) => fill(trouble, problem(error)));
      const action = isSmall ? el("button.link", { type: "button", ariaLabel: `Download ${path}`, onclick }, "Download") : `over ${size(largest)}`;
      return el("tr", {}, el("th", { scope: "row" }, path), el("td.numeric", {}, size(bytes)), el("td.quiet", {}, action), el("td.quiet.path", {}, location));
    };
    const none = job.status === "queued" || job.status === "running" ? "Its outputs are listed when it has ended." : "It has left none of the files that its outputs name.";
    if (signal.aborted) return;
    body.replaceChildren(
      el(
        "div.scrolls",
        {},
        el("dl", {}, facts.map(([label, value]) => el("div", {}, el("dt", {}, label), el("dd.path", {}, value)))),
        trouble,
        images.length > 0 && el("div.images", {}, images.map(({ path }) => picture(source, { ...own, path }))),
        files.length ? el("table", { ariaLabel: "Outputs" }, files.map(row)) : el("p.quiet", {}, none),
        total > files.length && el("p.quiet", {}, `These are the first ${count(files.length)} of ${count(total)}.`),
      ),
    );
  } catch (error) {
    fill(body, problem(error, () => showFiles(source, job, body, signal)));
  }
}

function picture(source, query) {
  const image = el("img", { src: source.address("output", query), alt: query.path, loading: "lazy", title: "Click to enlarge" });
  const figure = el("figure", {}, image, el("figcaption.quiet", {}, query.path));
  image.onclick = () => figure.classList.toggle("enlarged");
  // An <img> does not tell why.
  image.onerror = () =>
    source.fetch("output", { query }).then(
      () => image.replaceWith(el("p.quiet", {}, "This is no image that the browser can show.")),
      (error) => image.replaceWith(problem(error)),
    );
  return figure;
}
