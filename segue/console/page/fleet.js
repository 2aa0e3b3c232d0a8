// The totals and the tables, which have the facts of `segue status`.

import {
  byId, clock, count, counted, duration, empty, html, meter, muted, name, percent, pill, requestLink, show, table,
  workerName,
} from "./dom.js";

const MOST_ROWS = 200;
const sum = (items, value) => items.reduce((total, each) => total + value(each), 0);
const slots = (running, all) => html("span", { class: "gauge" }, meter(running / all), `${count(running)} / ${count(all)}`);

function showTable(id, headings, items, cells, whenEmpty, omitted = 0) {
  const more = omitted + Math.max(0, items.length - MOST_ROWS);
  const rows = items.slice(0, MOST_ROWS).map(cells);
  show(byId(id), rows.length ? table(headings, rows) : whenEmpty, more > 0 && empty(`And ${count(more)} more.`));
}

export function showFleet({ status, points, requests }) {
  showTotals(status, points);
  showPools(status);
  showWorkers(status.workers);
  showTable(
    "queues",
    ["Pool", "Lane", "Tenant", ">Waiting", ">Taken", ">Oldest wait"],
    status.queues.toSorted((one, other) => (other.waiting > 0) - (one.waiting > 0)),
    (each) => [
      name(each.model), pill(each.lane, "lane"), name(each.tenant), count(each.waiting), count(each.taken),
      duration(each.oldest_wait_s),
    ],
    empty("Every queue is empty."),
  );
  showTable(
    "batches",
    ["Batch", "Tenant", "Status", "Lines done", ">Failed"],
    status.batches,
    (each) => [
      name(each.id), name(each.tenant), pill(each.status.replace("_", " "), each.status),
      each.total ? slots(each.completed + each.failed, each.total) : "–", count(each.failed),
    ],
    empty("No batch is running. ", html("code", {}, "segue batch"), " starts one."),
    status.omitted_batches,
  );
  showTable(
    "requests",
    ["Queued", "Request", "Tenant", "State", ">Tokens", ">Moves"],
    requests,
    (each) => [
      muted(clock(each.queued_at)), [requestLink(each.id), " ", each.own_id && muted(name(each.own_id))],
      name(each.tenant), pill(each.state), count(each.tokens), each.moves || muted("0"),
    ],
    empty("No worker has taken a request lately."),
  );
  showTable(
    "routers",
    ["Router", "State", ">Calls"],
    status.routers,
    (each) => [name(`${each.host}:${each.port}`), pill(each.state), count(each.calls)],
    empty("No router answers, so nothing serves HTTP."),
  );
}

function showTotals({ models, workers, routers }, points) {
  const waits = models.map((each) => each.oldest_wait_s).filter((each) => each != null);
  const unwell = ["draining", "silent"]
    .map((state) => [workers.filter((each) => each.state === state).length, state])
    .filter(([number]) => number);
  const latest = points.at(-1) ?? [];
  const lastStart = points.findLast((each) => each[2] != null) ?? []; // A quiet fleet starts no request for a while.
  const note = lastStart === latest ? `p95 ${duration(latest[3])}` : `at ${clock(lastStart[0])}`;
  const totals = [
    [
      "Workers",
      count(workers.filter((each) => each.state === "ready").length),
      unwell.length ? `and ${unwell.map((each) => each.join(" ")).join(", ")}` : `and ${counted(routers.length, "router")}`,
    ],
    ["Running", count(sum(models, (each) => each.running)), `of ${counted(sum(models, (each) => each.slots), "slot")}`],
    [
      "Waiting",
      count(sum(models, (each) => sum(Object.values(each.queued), Number))),
      waits.length ? `the oldest for ${duration(Math.max(...waits))}` : "no backlog",
    ],
    ["Tokens a second", count(latest[1]), latest[4] != null && `${duration(latest[4])} apart`],
    ["First token", duration(lastStart[2]), lastStart.length > 0 && note],
  ];
  const total = ([label, value, aside]) => html("div", {}, html("dt", {}, label), html("dd", {}, value, html("small", {}, aside)));
  show(byId("totals"), totals.map(total));
}

function showPools({ models, routes, adapters }) {
  const revision = ([id, workers]) => html("span", { class: "revision" }, name(id), muted(` × ${workers}`));
  showTable(
    "pools",
    [
      "Pool", "Revisions", "Slots in use", ">Workers", ">Waiting", ">Oldest wait", ">Demand", ">Cache hits", ">Fetched",
      ">Recomputed",
    ],
    models,
    (each) => [
      html("strong", {}, html("bdi", {}, each.name)),
      each.workers ? Object.entries(each.revisions).map(revision) : pill("no workers", each.demand ? "draining" : ""),
      slots(each.running, each.slots), count(each.workers), count(sum(Object.values(each.queued), Number)),
      duration(each.oldest_wait_s), count(each.demand), percent(each.cache_hit_rate),
      count(each.fetched_tokens), count(each.recomputed_tokens),
    ],
    empty("No model is served yet. ", html("code", {}, "segue worker --model NAME"), " adds one."),
  );
  const share = ([pool, part]) => html("span", { class: "gauge share" }, meter(part), `${+(100 * part).toFixed(2)}%`, name(pool));
  showTable(
    "routes",
    ["Name", "Kind", "Points to"],
    routes,
    (each) => [html("strong", {}, html("bdi", {}, each.name)), pill(each.kind, "lane"), Object.entries(each.pools).map(share)],
    null,
  );
  showTable(
    "adapters",
    ["Adapter", "Pool", "Source", "Digest", ">Rank"],
    adapters,
    (each) => [
      html("strong", {}, html("bdi", {}, each.name)), name(each.pool), name(each.source), name(each.digest.slice(0, 12)),
      count(each.rank),
    ],
    null,
  );
}

export function showWorkers(workers) {
  const wanted = byId("filter").value.trim().toLowerCase();
  const words = (each) => [each.id, each.model, each.state, each.engine, each.role, each.revision].join(" ").toLowerCase();
  showTable(
    "workers",
    ["Worker", "State", "Pool", "Engine", "Revision", "Slots in use", "KV memory", ">Cache hits"],
    workers
      .filter((each) => words(each).includes(wanted))
      .toSorted((one, other) => (one.state === "ready") - (other.state === "ready")),
    (each) => [
      workerName(each.id), pill(each.state), name(each.model),
      [each.engine, each.role !== "both" && muted(` ${each.role}`)], name(each.revision),
      slots(each.running, each.max_concurrency),
      html("span", { class: "gauge" }, meter(each.kv_usage), percent(each.kv_usage)),
      percent(each.context_tokens ? each.cached_tokens / each.context_tokens : null),
    ],
    empty(workers.length ? "No worker matches." : "No worker is up. Requests wait in the queue until one is."),
  );
}
