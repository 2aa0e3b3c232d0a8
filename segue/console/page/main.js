// Asks for the fleet's picture once a second, and says so when there is none.

import { byId, call, clock, html, show } from "./dom.js";
import { showFleet, showWorkers } from "./fleet.js";
import { showMoves } from "./moves.js";
import "./playground.js";
import { showPlots } from "./plots.js";
import "./request.js";

const LABELS = { connecting: "Connecting", live: "Live", empty: "No fleet", disconnected: "Disconnected" };
let picture = { state: "connecting" };

function notice({ state, problem, namespace, read_at, lost }) {
  const code = (text) => html("code", {}, text);
  const stale = read_at && ` What you see is from ${clock(read_at)}.`;
  if (state === "empty") {
    const start = [code("segue up"), ", or ", code("segue router"), " and ", code("segue worker")];
    const text = ["No worker or router has started in the namespace ", code(namespace), ". Run ", start, "."];
    return [html("strong", {}, "There is no fleet here yet"), html("p", {}, text)];
  }
  if (state === "connecting") return [html("strong", {}, "Connecting to NATS")];
  const heading = lost ? "The console has stopped answering" : "The console cannot read the fleet";
  const cause = lost ? "Is its process still running?" : `${problem[0].toUpperCase()}${problem.slice(1)}.`;
  return [html("strong", {}, heading), html("p", {}, cause, stale, " This page keeps trying.")];
}

function draw() {
  const { state, status } = picture;
  document.body.dataset.state = byId("link").dataset.tone = state;
  show(byId("link"), LABELS[state]);
  show(byId("namespace"), picture.namespace === "segue" ? "console" : picture.namespace);
  show(byId("notice"), state !== "live" && notice(picture));
  byId("notice").hidden = state === "live";
  document.querySelector("main").hidden = !status;
  if (!status) return;
  byId("playground").hidden = !picture.playground;
  byId("moving").classList.toggle("half", picture.playground);
  showFleet(picture);
  showMoves(picture);
  showPlots(picture);
}

async function poll() {
  setTimeout(poll, document.hidden ? 1000 : await refresh());
}

/** Gives how long to wait until the next. */
async function refresh() {
  try {
    picture = await call("api/fleet", { signal: AbortSignal.timeout(5000) });
  } catch {
    picture = { ...picture, state: "disconnected", lost: true };
  }
  requestAnimationFrame(draw);
  return 1000;
}

byId("filter").addEventListener("input", () => showWorkers(picture.status.workers));
addEventListener("resize", draw);
poll();
