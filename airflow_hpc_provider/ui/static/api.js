// Reads one task instance from Airflow's REST API, which decides what this user may see.

const FORMAT = 1;
const [HEAD, LIVE] = ["_hpc_stage", "_hpc_live_"];

export class Refusal extends Error {}

export class Source {
  #task;
  #index;
  #dag;
  #region;
  #stamps = null;
  #stage = null;
  #skew = 0;

  constructor(query) {
    const [dag, run, task] = ["dag", "run", "task"].map((key) => encodeURIComponent(query.get(key) ?? ""));
    this.#task = `../api/v2/dags/${dag}/dagRuns/${run}/taskInstances/${task}`;
    // Airflow leaves the placeholder as it is on a task that is not mapped.
    this.#index = /^\d+$/.test(query.get("map")) ? Number(query.get("map")) : -1;
    this.#dag = dag;
    this.task = { run_id: query.get("run") ?? "", task_id: query.get("task") ?? "", map_index: this.#index };
    // From Airflow 3.4 the region tells the passes of a loop apart. Only the page around this frame has it.
    const around = new URLSearchParams(frameElement ? parent.location.search : "");
    this.#region = [...around].filter(([key]) => key === "region_id" || key === "region_index");
  }

  /** `{task, stage}`, either of which may be null. `stage` is the same object for as long as it has not changed. */
  async read() {
    const [task, listing] = await Promise.all([
      this.#get(this.#index < 0 ? "" : `/${this.#index}`),
      this.#get(`/xcomEntries?map_index=${this.#index}&xcom_key_pattern=_hpc_`),
    ]);
    const entries = listing?.xcom_entries ?? [];
    const stamps = entries.map((entry) => entry.key + entry.timestamp).join();
    if (stamps !== this.#stamps) {
      // The head names the live view, which is nearly always that of the present try.
      const likely = `${LIVE}${task?.try_number}`;
      const [head, live] = await Promise.all([HEAD, likely].map((key) => (entries.some((entry) => entry.key === key) ? this.#xcom(key) : null)));
      const holder = !head?.live ? head : head.live === likely ? live : await this.#xcom(head.live);
      // A live view that has just gone is about to be followed by the last one.
      if (holder || !head) {
        this.#stage = holder && { ...(await unpack(holder.view)), ended: !head.live };
        this.#stamps = stamps;
      }
    }
    return { task, stage: this.#stage };
  }

  /** The address of one of our own routes, for the stage that was last read. */
  address(path, query = {}) {
    return `api/dags/${this.#dag}/${path}?${new URLSearchParams({ ...this.task, stage_id: this.#stage?.status.stage_id, ...query })}`;
  }

  /** Its JSON. With a `body` it is a POST. A refusal has the server's words. */
  async call(path, options) {
    return (await this.fetch(path, options)).json();
  }

  /** Downloads it, under the name that the server gives. */
  async save(path, options) {
    const reply = await this.fetch(path, { ...options, patience: 1800000 });
    const download = decodeURIComponent(reply.headers.get("Content-Disposition").split("''")[1]);
    // Not of its own type, as which a browser might open it with Airflow's origin.
    const href = URL.createObjectURL(new Blob([await reply.blob()], { type: "application/octet-stream" }));
    // The frame that Airflow gives a plugin may not be allowed to download.
    Object.assign(parent.document.createElement("a"), { href, download }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  }

  async fetch(path, { query, body, patience = 120000 } = {}) {
    const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
    const reply = await fetch(this.address(path, query), { cache: "no-store", signal: AbortSignal.timeout(patience), ...post });
    if (reply.status === 401) throw new Refusal("Log in to Airflow first.");
    if (reply.status === 403) throw new Refusal("You do not have the permission for that on this DAG.");
    if (reply.ok) return reply;
    const { detail } = await reply.json().catch(() => ({}));
    throw typeof detail === "string" ? new Refusal(detail) : new Error(`status ${reply.status}`);
  }

  /** By the server's clock, in seconds. */
  now() {
    return (Date.now() + this.#skew) / 1000;
  }

  async #xcom(key) {
    const value = (await this.#get(`/xcomEntries/${encodeURIComponent(key)}?map_index=${this.#index}`))?.value;
    if (value && value.version !== FORMAT) {
      throw new Refusal("Another version of the HPC provider ran this task. Upgrade it on the API server to see the jobs.");
    }
    return value;
  }

  async #get(path) {
    const url = new URL(this.#task + path, location.href);
    for (const pair of this.#region) url.searchParams.set(...pair);
    const reply = await fetch(url, { cache: "no-store", signal: AbortSignal.timeout(60000) });
    // The header is in whole seconds, and a reply takes time.
    const skew = Date.parse(reply.headers.get("Date")) - Date.now();
    this.#skew = Math.abs(skew) > 5000 ? skew : 0;
    if (reply.status === 401) throw new Refusal("Log in to Airflow to see this task's jobs.");
    if (reply.status === 403) throw new Refusal("You may not read this task, or its XCom, which holds its jobs.");
    if (reply.status === 404) return null;
    if (!reply.ok) throw new Error(`status ${reply.status}`);
    return reply.json();
  }
}

async function unpack(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}
