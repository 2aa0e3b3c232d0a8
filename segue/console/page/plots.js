// The plots of the last minutes. A point is [time, tokens a second, and the mean and p95 of each latency].

import { byId, clock, count, duration } from "./dom.js";

const HEIGHT = 132, LEAST_SPAN_S = 60;
const PLOTS = [
  { id: "tokens", format: count, least: 10, series: [[1, "All workers"]] },
  { id: "first-token", format: duration, least: 0.02, series: [[2, "Mean"], [3, "p95"]] },
  { id: "inter-token", format: duration, least: 0.02, series: [[4, "Mean"], [5, "p95"]] },
];
const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(name);
let range = [0, 1];

function create({ id, format, least, series }) {
  const axis = { stroke: colour("--muted"), font: "11px Inter, system-ui, sans-serif", ticks: { show: false } };
  const line = ([, label], index) => ({
    label,
    stroke: colour(index ? "--muted" : "--accent"),
    fill: index ? undefined : colour("--accent-wash"),
    width: index ? 1 : 1.75,
    dash: index ? [4, 3] : undefined,
    points: { show: false },
    value: (plot, value, column, at) => format(at == null ? plot.data[column]?.at(-1) : value),
  });
  const options = {
    width: byId(id).clientWidth,
    height: HEIGHT,
    padding: [8, 22, 0, 0],
    cursor: { y: false, drag: { x: false } },
    scales: { x: { range: () => range }, y: { range: (plot, low, high) => [0, Math.max(least, 1.15 * high || 0)] } },
    axes: [
      { ...axis, size: 24, space: 80, grid: { show: false }, values: (plot, times) => times.map(clock) },
      { ...axis, size: 56, space: 28, grid: { stroke: colour("--line"), width: 1 }, values: (plot, ticks) => ticks.map(format) },
    ],
    series: [{ label: "", value: (plot, at) => (at == null ? "now" : clock(at)) }, ...series.map(line)],
  };
  return new uPlot(options, [[], ...series.map(() => [])], byId(id));
}

export function showPlots({ points, read_at: now }) {
  range = [Math.min(points[0][0], now - LEAST_SPAN_S), now];
  for (const each of PLOTS) {
    const plot = (each.plot ??= create(each)), width = byId(each.id).clientWidth;
    if (plot.width !== width) plot.setSize({ width, height: HEIGHT });
    plot.setData([0, ...each.series.map(([column]) => column)].map((column) => points.map((point) => point[column])));
    plot.setLegend({ idx: plot.cursor.idx ?? null });
  }
}
