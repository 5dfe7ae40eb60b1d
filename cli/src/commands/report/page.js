// The sections of the page.

const data = JSON.parse(byId("data").textContent);

const STATES = {
  live: { name: "live", piece: "live block" },
  slab_free: { name: "partial slabs", piece: "free block", why: "free blocks beside live ones" },
  hole: { name: "holes", piece: "hole", why: "gaps between large blocks" },
  cached: { name: "thread caches", piece: "cached block", why: "small blocks kept at hand" },
  idle: { name: "idle", piece: "idle range", why: "wholly free, kept for reuse" },
  pending: { name: "pending", piece: "pending block", why: "freed, waiting for a stream" },
  padding: { name: "padding", piece: "unusable piece", why: "alignment, ends of slabs" },
};
const CAUSES = { rounding: { name: "rounding", why: "blocks larger than asked for" }, ...STATES };
delete CAUSES.live;
const CALLS = {
  alloc: "allocate", free: "free", reserve: "reserve addresses", unreserve: "give addresses back",
  create: "create a granule", map: "map a granule", unmap: "unmap a granule", release: "release a granule",
};
const MAP_ROWS = 10;
const MAP_ROW_HEIGHT = 17;

const colourOf = (state) => `var(--${state})`;
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

const configs = data.configs.map((config, index) => {
  const cells = [];
  const totals = Object.fromEntries(Object.keys(STATES).map((state) => [state, 0]));
  let held = 0;
  for (const pool of config.peak.pools) {
    for (const parts of pool.cells) {
      const size = sum(parts.map(([, part]) => part));
      cells.push({ pool: pool.name, parts, start: held, size });
      held += size;
      for (const [state, part] of parts) totals[state] += part;
    }
  }
  totals.rounding = totals.live - config.peak.live;
  const samples = config.samples.map(([events, time, live, reserved, calls]) => ({ events, time, live, reserved, calls }));
  return { ...config, colour: `var(--config-${index})`, cells, totals, held, samples };
});
const titleOf = (config) => keyed(config.colour, config.name);
// Live bytes are the same under every config, as far as it came.
const course = configs.map((it) => it.samples).reduce((one, other) => (other.length > one.length ? other : one));
const clock = byId("clock").querySelector("input");

function writeHeader() {
  document.title = `${data.trace} · usmpool report`;
  byId("trace").textContent = data.trace;
  byId("facts").textContent = [
    counted(data.events, "event"),
    counted(sum(data.sizes.map(([, allocations]) => allocations)), "allocation"),
    `peak live ${bytes(data.peak_live)}`,
    `replayed on ${data.device}`,
    data.skipped && `left out: ${data.skipped}`,
  ].filter(Boolean).join(" · ");
  byId("about").textContent =
    `Written by usmpool ${data.version}. Each point of a curve is the highest of its stretch of events. ` +
    "Sizes are binned by powers of two. Driver time comes from a model of a GPU driver, not from a measurement.";
  byId("clock").hidden = !course.at(-1).time;
  byId("lines").append(keyed(colourOf("live"), "live"), ...configs.map((it) => keyed(it.colour, `reserved: ${it.name}`)), note("○ peak"));
  const shown = Object.entries(STATES).filter(([state]) => configs.some((it) => it.totals[state] > 0));
  byId("states").append(...shown.map(([state, { name }]) => keyed(colourOf(state), name)));
}

function writeCards() {
  const figure = (value, label) => html("div", {}, html("b", {}, value), note(label));
  const card = (config) =>
    html("article", {},
      html("h3", {}, titleOf(config)),
      html("div", { class: "figures" },
        figure(bytes(config.peak_reserved), "peak reserved"),
        config.failure
          ? figure(percent(config.peak.events, data.events), "of the trace ran")
          : figure(`${(config.peak_reserved / data.peak_live).toFixed(3)}×`, "the live peak"),
        figure(count(config.total_calls), "driver calls")),
      config.failure && html("p", { class: "failure" }, `Ran out of memory at ${config.failure}`),
      html("details", {}, html("summary", {}, "All settings"), html("code", {}, config.string)));
  document.body.dataset.configs = configs.length;
  byId("configs").append(...configs.map(card));
}

function writeWaste() {
  const largest = most(configs.flatMap((config) => Object.keys(CAUSES).map((cause) => config.totals[cause])));
  const measure = (config, size, colour) =>
    html("div", { class: "measure", title: `${count(size)} bytes` },
      html("span", {}, bytes(size)),
      note(percent(size, config.held)),
      html("i", { style: colour ? `background:${colour};width:${percent(size, largest)}` : "" }));
  const row = (label, size, colour) => [label, ...configs.map((config) => measure(config, size(config), colour))];
  const causes = Object.entries(CAUSES).map(([cause, { name, why }]) =>
    row([keyed(colourOf(cause), name), note(why)], (config) => config.totals[cause], colourOf(cause)));
  table(byId("waste"), ["", ...configs.map(titleOf)], causes, [
    row("all waste", (config) => config.held - config.peak.live),
    row("live, as asked for", (config) => config.peak.live),
  ]);
  byId("waste").style.minWidth = `${340 + 190 * configs.length}px`;
}

function writeCalls() {
  const row = (label, cell) => [label, ...configs.map(cell)];
  const made = Object.entries(CALLS).filter(([call]) => configs.some((config) => config.calls[call] > 0));
  table(byId("calls"), ["", ...configs.map(titleOf)], made.map(([call, name]) => row(name, (it) => count(it.calls[call]))), [
    row("all calls", (config) => count(config.total_calls)),
    row("modelled time", (config) => duration(config.modelled_time_us * 1000)),
  ]);
}

// A line for each config through `field` of its samples, over events or over time.
function drawHistory(id, height, title, field, up, format) {
  const at = (sample) => (clock.checked ? (sample.time ?? 0) : sample.events);
  const tickCount = Math.max(2, Math.floor(byId(id).clientWidth / 110));
  const across = clock.checked
    ? linearAxis(course.at(-1).time, duration, tickCount)
    : linearAxis(data.events, (tick) => (tick ? roughCount(tick) : "event 0"), tickCount);
  const plot = chart(byId(id), height, title, across, up);
  const path = (samples, key) => steps(plot, samples.map((sample) => [at(sample), sample[key]]));
  const holding = (samples, events) => samples.find((sample) => sample.events >= events);
  if (field === "reserved") {
    plot.root.append(svg("path", { d: `${path(course, "live")}V${plot.y(0)}Z`, fill: colourOf("live"), opacity: 0.75 }));
  }
  // The first config is drawn last, so that it lies on top.
  for (const config of [...configs].reverse()) {
    plot.root.append(svg("path", { class: "line", d: path(config.samples, field), stroke: config.colour }));
    if (field === "reserved") {
      const [cx, cy] = [plot.x(at(holding(config.samples, config.peak.events))), plot.y(config.held)];
      plot.root.append(svg("circle", { cx, cy, r: 4, fill: "var(--card)", stroke: config.colour, "stroke-width": 2 }));
    }
  }
  const cursor = svg("line", { class: "cursor", y1: plot.y(0), y2: plot.y(up.top), visibility: "hidden" });
  plot.root.append(cursor);
  plot.root.addEventListener("pointerleave", () => cursor.setAttribute("visibility", "hidden"));
  explain(plot.root, (pixel) => {
    const here = course.find((sample) => at(sample) >= plot.valueAt(pixel)) ?? course.at(-1);
    filled(cursor, { x1: plot.x(at(here)), x2: plot.x(at(here)), visibility: "visible" }, []);
    const reading = (config) => {
      const sample = holding(config.samples, here.events);
      return keyed(config.colour, `${config.name}: ${sample ? format(sample[field]) : "out of memory"}`);
    };
    return [
      note(`up to event ${count(here.events)}${here.time === null ? "" : `, at ${duration(here.time)}`}`),
      ...(field === "reserved" ? [keyed(colourOf("live"), `live: ${bytes(here.live)}`)] : []),
      ...configs.map(reading),
    ];
  });
}

// Memory runs through the rows like text. A cell that merges small pieces stacks its states.
function drawMap(parent, config, rowBytes) {
  const [width, thickness] = [parent.clientWidth, MAP_ROW_HEIGHT - 2];
  const paths = Object.fromEntries(Object.keys(STATES).map((state) => [state, ""]));
  const pixels = (size) => (size / rowBytes) * width;
  const corner = (offset, down) =>
    `M${pixels(offset % rowBytes).toFixed(2)} ${(Math.floor(offset / rowBytes) * MAP_ROW_HEIGHT + down).toFixed(2)}`;
  let seams = "";
  for (const { parts, start, size } of config.cells) {
    let down = 0;
    for (const [state, part] of parts) {
      const height = (part / size) * thickness;
      for (let from = start; from < start + size; ) {
        const length = Math.min(start + size - from, rowBytes - (from % rowBytes));
        const across = pixels(length).toFixed(2);
        paths[state] += `${corner(from, down)}h${across}v${height.toFixed(2)}h-${across}z`;
        from += length;
      }
      down += height;
    }
    const pieces = parts.length === 1 && pixels(size / parts[0][2]) >= 4 ? parts[0][2] : 0;
    for (let piece = 0; piece < pieces; piece++) seams += `${corner(start + (size / pieces) * piece, 0)}v${thickness}`;
  }
  const label = `Memory at the peak with ${config.name}`;
  const root = svg("svg", { width, height: MAP_ROWS * MAP_ROW_HEIGHT, role: "img", "aria-label": label },
    Object.entries(paths).map(([state, d]) => svg("path", { d, fill: colourOf(state) })),
    svg("path", { class: "seams", d: seams }));
  explain(root, (x, y) => {
    const offset = (Math.floor(y / MAP_ROW_HEIGHT) + x / width) * rowBytes;
    const cell = config.cells.find(({ start, size }) => offset >= start && offset < start + size);
    const line = ([state, size, pieces]) => keyed(colourOf(state), `${counted(pieces, STATES[state].piece)}: ${bytes(size)}`);
    return cell ? [note(cell.pool), ...cell.parts.map(line)] : null;
  });
  parent.append(root);
}

function drawMaps() {
  // All maps have one scale, so that their lengths can be compared.
  const rowBytes = Math.max(1, Math.ceil(most(configs.map((config) => config.held)) / MAP_ROWS));
  const caption = ({ held, peak, failure }) =>
    `${bytes(held)} ${failure ? "when memory ran out, " : ""}after event ${count(peak.events)} · ${bytes(rowBytes)} a row`;
  const frames = configs.map((it) => html("div", {}, html("h3", {}, titleOf(it)), html("p", { class: "note" }, caption(it))));
  byId("maps").replaceChildren(...frames);
  configs.forEach((config, index) => drawMap(frames[index], config, rowBytes));
}

function drawSizes() {
  const bins = (column) => data.sizes.map((bin) => {
    const [upTo, allocations, atPeak] = bin;
    const range = note(`above ${bytes(Math.floor(upTo / 2))}, up to ${bytes(upTo)}`);
    const lines = [range, counted(allocations, "allocation"), `${bytes(atPeak)} live at the peak`];
    return { label: bytes(upTo), value: bin[column], lines };
  });
  histogram(byId("sizes"), "Allocations by size", bins(1), roughCount);
  histogram(byId("peak-sizes"), "Bytes by size at the peak", bins(2), bytes);
}

function draw() {
  const reserved = linearAxis(most(configs.map((config) => config.peak_reserved)) * 1.03, bytes);
  drawHistory("timeline", 240, "Live and reserved bytes", "reserved", reserved, bytes);
  const calls = logAxis(most(configs.map((config) => config.total_calls)));
  drawHistory("call-history", 220, "Driver calls so far", "calls", calls, (it) => `${counted(it, "call")} so far`);
  drawMaps();
  drawSizes();
}

writeHeader();
writeCards();
writeWaste();
writeCalls();
draw();
clock.addEventListener("change", draw);
// The first drawing may itself bring up a scroll bar, which narrows the page.
let drawnWidth = byId("timeline").firstChild.width.baseVal.value;
new ResizeObserver(() => {
  if (byId("timeline").clientWidth === drawnWidth) return;
  drawnWidth = byId("timeline").clientWidth;
  requestAnimationFrame(draw);
}).observe(byId("timeline"));
