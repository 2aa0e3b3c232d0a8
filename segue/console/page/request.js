// One request as a timeline, with the facts of `segue explain`. The page's address names the request that is open.

import { byId, call, colourOf, count, duration, empty, html, muted, name, pill, show, workerName } from "./dom.js";

const dialog = byId("request");
let visit = 0;

export const readRequest = (id) => call(`api/request?${new URLSearchParams({ id })}`);

async function open() {
  const mine = ++visit;
  let id = new URLSearchParams(location.hash.slice(1)).get("request");
  if (!id) return dialog.close();
  const heading = html("h2", {}, name(id));
  show(byId("story"), heading, empty("Searching…"));
  if (!dialog.open) dialog.showModal();
  while (mine === visit) {
    try {
      const found = await readRequest(id);
      if (mine !== visit) return;
      show(byId("story"), timeline(found));
      if (found.story.state === "finished") return;
      id = found.story.id;
    } catch (error) {
      const why = error.status ? `${error.message[0].toUpperCase()}${error.message.slice(1)}.` : "The console does not answer.";
      return mine === visit && show(byId("story"), heading, empty(why));
    }
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

function timeline({ story, events }) {
  const facts = [
    ["X-Request-Id", story.own_id], ["Tenant", story.tenant], ["Lane", story.lane], ["Pool", story.pool],
    ["Revision", story.revision], ["Prompt", story.prompt_tokens && `${count(story.prompt_tokens)} tokens`],
    ["Answer", `${count(story.completion_tokens)} tokens`], ["Total", duration(story.total_s)],
    ["Fetched", story.fetched_tokens && `${count(story.fetched_tokens)} tokens`],
    ["Recomputed", story.recomputed_tokens && `${count(story.recomputed_tokens)} tokens`],
  ];
  const fact = ([label, value]) => Boolean(value) && html("div", {}, html("dt", {}, label), html("dd", {}, html("bdi", {}, value)));
  const event = (each) => html("li", {}, html("time", {}, each.at_s == null ? "?" : `${each.at_s.toFixed(3)} s`), html("span", {}, each.text));
  return [
    html("h2", {}, name(story.id), pill(story.error?.code ?? story.finish_reason ?? story.state)),
    html("dl", { class: "facts" }, facts.map(fact)),
    html("p", { class: "why" }, story.why_waited ?? "It did not have to wait in the queue."),
    story.total_s > 0 && bars(story),
    html("ol", { class: "events" }, events.map(event)),
  ];
}

function bars({ attempts, total_s: total, wait_s: wait }) {
  const bar = (kind, from, to) =>
    html("i", { class: kind, style: `left: ${(100 * from) / total}%; width: ${(100 * Math.max(0, to - from)) / total}%` });
  const row = (label, style, parts, note) => [html("span", {}, label), html("span", { class: "lane", style }, parts), html("span", {}, note)];
  const attempt = (each) => {
    const end = each.ended_s ?? total, first = each.first_token_s ?? end;
    const parts = [bar("warming", each.started_s ?? first, first), each.first_token_s != null && bar("speaking", first, end)];
    const note = [muted(`${count(each.tokens)} tokens `), pill(each.cause ?? "running")];
    return row(workerName(each.worker), colourOf(each.worker), parts, note);
  };
  const queue = row(muted("In the queue"), "--colour: var(--muted)", bar("warming", 0, wait), muted(duration(wait)));
  return html("div", { class: "bars" }, queue, attempts.map(attempt));
}

byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = new URLSearchParams({ request: event.target.elements.request.value.trim() });
});
byId("close").addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => {
  if (dialog.open) return; // Another request was opened before this event came.
  visit += 1;
  history.replaceState(null, "", location.pathname);
});
addEventListener("hashchange", open);
open();
