// Builds and updates elements. Strings only ever become text nodes or attribute values, so no name can become markup.

export const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") element.style.cssText = value; // The page's policy forbids the attribute itself.
    else element.setAttribute(name, value);
  }
  element.append(...nodesIn(children));
  return element;
}

const nodesIn = (children) =>
  children
    .flat(Infinity)
    .filter((each) => each != null && each !== false && each !== "")
    .map((each) => (each instanceof Node ? each : document.createTextNode(each)));

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Changes only what differs, so that a selection, the focus and a scroll position survive each refresh. */
export function show(parent, ...children) {
  const wanted = nodesIn(children);
  const present = [...parent.childNodes];
  present.slice(wanted.length).forEach((each) => each.remove());
  wanted.forEach((node, index) => (present[index] ? update(present[index], node) : parent.append(node)));
}

function update(old, node) {
  if (old.isEqualNode(node)) return;
  if (old.nodeName !== node.nodeName) return old.replaceWith(node);
  if (old instanceof Text) return void (old.data = node.data);
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) fill(old, { [name]: value }, []);
  show(old, [...node.childNodes]);
}

export const empty = (...text) => html("p", { class: "empty" }, text);
export const name = (text) => html("bdi", { class: "name", title: text }, text);
export const muted = (...text) => html("span", { class: "muted" }, text);
export const pill = (text, tone = text) => html("span", { class: "pill", "data-tone": tone }, text);
export const requestLink = (id, text = name(id)) => html("a", { href: `#${new URLSearchParams({ request: id })}` }, text);
export const meter = (share) =>
  html("span", { class: "meter" }, html("i", { style: `width: ${Math.min(100, 100 * share || 0)}%` }));

/** A heading that begins with ">" is that of a column of numbers. */
export function table(headings, rows) {
  const look = (index) => (headings[index].startsWith(">") ? { class: "number" } : {});
  return html(
    "table",
    {},
    html("thead", {}, html("tr", {}, headings.map((each, index) => html("th", look(index), each.replace(">", ""))))),
    html("tbody", {}, rows.map((row) => html("tr", {}, row.map((cell, index) => html("td", look(index), cell))))),
  );
}

const numbers = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
export const count = (value) => (value == null ? "–" : numbers.format(value));
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => (share == null ? "–" : `${Math.round(100 * share)}%`);
export const clock = (at) => new Date(1000 * at).toLocaleTimeString("en-GB");

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 0.9995) return `${+(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 60) return `${+seconds.toFixed(1)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
}

const COLOURS = 6;
const colours = new Map();

/** A worker keeps its colour wherever it appears, as long as it is among the last 1,000 that the page has seen. */
export function colourOf(worker) {
  if (colours.size > 1000) colours.clear();
  if (!colours.has(worker)) colours.set(worker, colours.size % COLOURS);
  return `--colour: var(--worker-${colours.get(worker)})`;
}

/** The end of an id is what tells two workers of one host apart. */
export const shortId = (id) => (id.length > 18 ? `…${id.slice(-15)}` : id);
export const workerName = (id, text = id) =>
  html("bdi", { class: "worker name", style: colourOf(id), title: id }, text);

/** Gives the JSON of an answer, or throws the server's reason. */
export async function call(path, options = {}) {
  const response = await fetch(path, { signal: AbortSignal.timeout(15000), ...options });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}
