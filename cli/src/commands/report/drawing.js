"use strict";
// Elements, numbers and charts. Text only ever becomes text nodes, never markup.

const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const most = (values) => values.reduce((top, value) => Math.max(top, value), 0);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child !== null));
  return element;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const swatch = (colour) => html("i", { class: "swatch", style: `background:${colour}` });
const keyed = (colour, text) => html("span", {}, swatch(colour), text);
const note = (text) => html("span", { class: "note" }, text);

function inUnits(value, base, units) {
  let power = 0;
  while (power < units.length - 1 && value >= base ** (power + 1)) power++;
  const scaled = value / base ** power;
  return `${Number(scaled.toFixed(scaled < 100 ? 2 : 1))}${units[power]}`;
}
const bytes = (value) => inUnits(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"]);
const duration = (nanoseconds) => inUnits(nanoseconds, 1000, [" ns", " µs", " ms", " s"]);
const roughCount = (value) => inUnits(value, 1000, ["", "k", "M", "G"]);
const count = (value) => value.toLocaleString("en-US");
const percent = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;

// An axis has a `top`, its `ticks`, a `label` for each, and `place`, which maps a value to 0..1.
function linearAxis(highest, label, tickCount = 5) {
  const top = Math.max(highest, 1);
  const unit = label === bytes ? 1024 ** Math.floor(Math.log2(top) / 10) : 1;
  const decade = unit * 10 ** Math.floor(Math.log10(top / unit / tickCount));
  const step = Math.max(1, [1, 2, 5, 10].map((n) => n * decade).find((it) => top / it <= tickCount));
  const ticks = Array.from({ length: Math.floor(top / step) + 1 }, (_, n) => n * step);
  return { top, ticks, label, place: (value) => value / top };
}

function logAxis(highest) {
  const decades = Math.max(1, Math.ceil(Math.log10(highest + 1)));
  const ticks = Array.from({ length: decades + 1 }, (_, n) => 10 ** n);
  const place = (value) => Math.log10(Math.max(value, 1)) / decades;
  return { top: 10 ** decades, ticks, label: roughCount, place };
}

// `describe` gets a point of the element, and returns the lines of the tip, or null for none.
function explain(element, describe) {
  const tip = byId("tip");
  element.addEventListener("pointerleave", () => (tip.hidden = true));
  element.addEventListener("pointermove", ({ clientX, clientY }) => {
    const box = element.getBoundingClientRect();
    const lines = describe(clientX - box.left, clientY - box.top);
    tip.hidden = lines === null;
    tip.replaceChildren(...(lines ?? []).map((line) => html("div", {}, line)));
    tip.style.left = "0";
    const beside = (at, size, room) => `${Math.max(0, at + 16 + size < room ? at + 16 : at - 16 - size)}px`;
    tip.style.top = beside(clientY, tip.offsetHeight, innerHeight);
    tip.style.left = beside(clientX, tip.offsetWidth, document.documentElement.clientWidth);
  });
}

// Fills `parent` with an empty chart. `x` and `y` map values to pixels, and `valueAt` undoes `x`.
function chart(parent, height, title, across, up) {
  const [width, left, right, top, bottom] = [parent.clientWidth, 62, 28, 8, 22];
  const x = (value) => left + across.place(value) * (width - left - right);
  const y = (value) => height - bottom - up.place(value) * (height - top - bottom);
  const root = svg("svg", { width, height, role: "img", "aria-label": title });
  for (const tick of up.ticks) {
    root.append(
      svg("line", { class: "grid", x1: left, x2: width - right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, up.label(tick)),
    );
  }
  for (const tick of across.ticks) {
    root.append(svg("text", { x: x(tick), y: height - 6, "text-anchor": "middle" }, across.label(tick)));
  }
  parent.replaceChildren(root);
  return { root, x, y, valueAt: (pixel) => ((pixel - left) / (width - left - right)) * across.top };
}

// A path that holds each point's value from the point before it.
function steps(plot, points) {
  const moves = points.map(([at, value]) => `V${plot.y(value).toFixed(1)}H${plot.x(at).toFixed(1)}`);
  return `M${plot.x(0)} ${plot.y(0)}${moves.join("")}`;
}

// Draws `bins`, each with a `label` for its right edge, a `value` and the `lines` of its tip.
function histogram(parent, title, bins, label) {
  const every = Math.ceil((bins.length * 62) / Math.max(parent.clientWidth - 90, 62));
  const across = {
    top: bins.length,
    ticks: bins.map((_, index) => index + 1).filter((edge) => (bins.length - edge) % every === 0),
    label: (edge) => bins[edge - 1].label,
    place: (edge) => edge / bins.length,
  };
  const plot = chart(parent, 180, title, across, linearAxis(most(bins.map((bin) => bin.value)), label));
  bins.forEach(({ value }, index) => {
    const height = value ? Math.max(plot.y(0) - plot.y(value), 1) : 0;
    const width = Math.max(plot.x(1) - plot.x(0) - 2, 1);
    plot.root.append(svg("rect", { x: plot.x(index) + 1, y: plot.y(0) - height, width, height, fill: "var(--rounding)" }));
  });
  explain(plot.root, (pixel) => bins[Math.floor(plot.valueAt(pixel))]?.lines ?? null);
}

function table(element, head, body, foot) {
  const rows = (tag, list) => list.map((cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell))));
  element.replaceChildren(
    html("thead", {}, rows("th", [head])),
    html("tbody", {}, rows("td", body)),
    html("tfoot", {}, rows("td", foot)),
  );
}

