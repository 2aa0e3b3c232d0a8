// Draws a track for each worker, as thick as its number of streams, and an arrow wherever streams changed workers.

import {
  byId, clock, colourOf, count, counted, duration, empty, html, muted, pill, requestLink, shortId, show, svg, table,
  workerName,
} from "./dom.js";

const LEFT = 146, RIGHT = 34, AXIS = 20, LEAST_HEIGHT = 180, LEAST_ROW = 30, LABEL_WIDTH = 120;
const SPAN_STEP_S = 20;

export function showMoves(picture) {
  const { waves, tracks, causes } = picture;
  show(byId("tracks"), tracks.length > 0 && chart(picture, byId("tracks").clientWidth));
  const cells = (each) => [
    muted(clock(each.at)),
    [workerName(each.source, shortId(each.source)), muted(" → "), workerName(each.target, shortId(each.target))],
    html("span", { title: causes[each.cause] ?? "" }, pill(each.cause)),
    each.streams === 1
      ? requestLink(each.ids[0], "1")
      : html("span", { title: "Opens the first of them" }, requestLink(each.ids[0], count(each.streams))),
    duration(each.longest_pause_s),
  ];
  show(
    byId("waves"),
    waves.length
      ? table(["When", "From and to", "Cause", ">Streams", ">Longest pause"], waves.map(cells))
      : empty("No stream has moved yet. They do when a worker drains, dies or hangs."),
  );
}

function chart({ tracks, waves, read_at: now, tracked_s: longest }, width) {
  // A console that has just started uses its width for the little that it has seen.
  const seen = now - Math.min(now - 1, ...tracks.map((each) => each.loads[0]?.[0] ?? now), waves[0]?.at ?? now);
  const span = Math.min(longest, SPAN_STEP_S * Math.ceil(seen / SPAN_STEP_S));
  const row = Math.max(LEAST_ROW, LEAST_HEIGHT / tracks.length), height = row * tracks.length;
  const x = (at) => LEFT + (width - LEFT - RIGHT) * Math.min(1, Math.max(0, 1 - (now - at) / span));
  const middles = new Map(tracks.map((each, index) => [each.worker, row * (index + 0.5)]));
  const most = Math.max(3, ...tracks.flatMap((each) => each.loads.map(([, running]) => running)));
  const half = (running) => running && 1.5 + (Math.min(11, row / 2 - 4) - 1.5) * (running / most);
  const shown = waves.filter((each) => each.at > now - span && middles.has(each.source) && middles.has(each.target));

  const ticks = (width - LEFT < 300 ? [0, 0.5, 1] : [0, 0.25, 0.5, 0.75, 1]).map((part) => {
    const at = x(now - part * span);
    return [
      svg("line", { class: "grid", x1: at, x2: at, y1: 0, y2: height }),
      svg("text", { class: "tick", x: at, y: height + 14 }, part ? `−${part * span} s` : "now"),
    ];
  });

  const track = ({ worker, state, loads }) => {
    const y = middles.get(worker);
    // A worker that has gone was last asked up to a round before its streams left.
    const left = state === "gone" && shown.find((each) => each.source === worker);
    const points = left && loads.length ? [...loads, [Math.max(left.at, loads.at(-1)[0]), loads.at(-1)[1]]] : loads;
    const edge = (side) => points.map(([at, running]) => `${x(at).toFixed(1)},${(y + side * half(running)).toFixed(1)}`);
    return svg(
      "g",
      { style: colourOf(worker), class: `track ${state}` },
      svg("text", { x: 0, y: y + 4, class: "label" }, shortId(worker), svg("title", {}, worker)),
      points.length > 0 && svg("line", { x1: x(points[0][0]), x2: x(points.at(-1)[0]), y1: y, y2: y }),
      svg("polygon", { points: [...edge(-1), ...edge(1).reverse()].join(" ") }),
      state !== "gone" && svg("text", { x: width - RIGHT + 8, y: y + 4, class: "load" }, count(loads.at(-1)?.[1])),
    );
  };

  const labelled = [];
  const arrow = (wave) => {
    const [from, to, end] = [middles.get(wave.source), middles.get(wave.target), x(wave.at)];
    const down = to >= from ? 1 : -1, tip = to - down * 3, start = Math.max(LEFT, end - 8);
    // The label goes between two tracks that the arrow crosses, wherever no other label is near.
    const gaps = Array.from({ length: Math.round(Math.abs(to - from) / row) || 1 }, (_, n) => from + down * row * (n + 0.5));
    const between = gaps.find((gap) => !labelled.some(([at, y]) => Math.abs(y - gap) < 1 && Math.abs(at - end) < LABEL_WIDTH));
    const free = between != null;
    if (free) labelled.push([end, between]);
    const text = wave.longest_pause_s == null ? wave.cause : `${wave.cause} · ${duration(wave.longest_pause_s)}`;
    const onRight = end - LEFT < LABEL_WIDTH || width - end > LABEL_WIDTH;
    return svg(
      "g",
      { class: "move", "data-tone": wave.cause },
      svg("title", {}, `${counted(wave.streams, "stream")}: ${text}`),
      svg("path", { d: `M${start},${from} Q${end},${from} ${end},${from + down * 10} V${tip - down * 6}` }),
      svg("circle", { cx: start, cy: from, r: 4 }),
      svg("polygon", { points: `${end},${tip} ${end - 5},${tip - down * 9} ${end + 5},${tip - down * 9}` }),
      free && svg("text", { x: end + (onRight ? 8 : -8), y: between + 4, "text-anchor": onRight ? "start" : "end" }, text),
    );
  };

  const size = { width, height: height + AXIS, role: "img", "aria-label": "Each worker's streams over the last minute" };
  return svg("svg", size, svg("g", {}, ticks), svg("g", {}, tracks.map(track)), svg("g", {}, shown.toReversed().map(arrow)));
}
