// The prompt box of `segue up`. The answer is coloured by the worker that made each part of it.

import { byId, call, colourOf, count, duration, html, pill, requestLink, shortId, show, workerName } from "./dom.js";
import { readRequest } from "./request.js";

const post = (body) => ({ method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });
let answer = null;

async function ask(prompt, raw) {
  answer?.leave.abort();
  const mine = (answer = { pieces: [], leave: new AbortController() });
  draw();
  try {
    const response = await fetch("api/ask", { ...post({ prompt, raw }), signal: mine.leave.signal });
    if (!response.ok) throw new Error((await response.json()).error);
    for await (const line of linesOf(response)) {
      if (line.error) throw new Error(line.error);
      if (line.id) follow(mine, line.id);
      else mine.pieces.push(line);
      draw();
    }
  } catch (error) {
    mine.error = error.message;
  }
  mine.ended = true;
  draw();
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    yield* lines.map((each) => JSON.parse(each));
  }
}

/** Frames do not name their worker, so the request's story is read beside them, and once more after the last. */
async function follow(mine, id) {
  mine.id = id;
  for (let last = false; !last && mine === answer; ) {
    last = mine.ended;
    await new Promise((resolve) => setTimeout(resolve, 300));
    mine.story = await readRequest(id).then((found) => found.story, () => mine.story);
    draw();
  }
}

async function stop(how) {
  const mine = answer;
  mine.stopped = mine.story.attempts.at(-1).worker;
  draw();
  try {
    mine.stopped = (await call("api/stop", post({ id: mine.id, how }))).worker;
  } catch (error) {
    Object.assign(mine, { stopped: null, refusal: error.message });
  }
  draw();
}

function parts({ pieces, story }) {
  const attempts = story?.attempts ?? [];
  const text = (from, to) => pieces.filter((each) => each.offset >= from && each.offset < to).map((each) => each.text).join("");
  if (!attempts.length) return text(0, Infinity);
  let end = 0;
  return attempts.map((each, index) => {
    const start = end, before = attempts[index - 1];
    end = index === attempts.length - 1 ? Infinity : end + each.tokens;
    return [
      before && pill(each.pause_s == null ? before.cause : `${before.cause} · ${duration(each.pause_s)}`, before.cause),
      html("span", { class: "part", style: colourOf(each.worker), title: each.worker }, text(start, end)),
    ];
  });
}

function draw() {
  const { story, ended, error, refusal, stopped, id } = answer, box = byId("answer");
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  show(box, parts(answer), error && html("p", { class: "error" }, error));
  if (atEnd) box.scrollTop = box.scrollHeight;
  const worker = !ended && story?.state === "running" && story.attempts.at(-1).worker;
  byId("drain").disabled = byId("kill").disabled = !worker || worker === stopped;
  const finished = story?.state === "finished" && requestLink(id, `${count(story.completion_tokens)} tokens: see its timeline`);
  const doing = worker ? workerName(worker, shortId(worker)) : !ended && "Waiting for a worker…";
  show(byId("answering"), finished || refusal || doing);
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  ask(event.target.elements.prompt.value, event.target.elements.raw.checked);
});
for (const how of ["drain", "kill"]) byId(how).addEventListener("click", () => stop(how));
