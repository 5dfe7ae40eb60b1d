// The page of `usmpool report` in Chromium: `make test-report`.

const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const fs = require("node:fs");
const os = require("node:os");
const path = require("node:path");
const { after, before, test } = require("node:test");
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

const RECORDED = path.join(__dirname, "../../../benches/traces/gnn_train.csv.xz");
const MIB = 1 << 20;
const folder = fs.mkdtempSync(path.join(os.tmpdir(), "usmpool-report-"));
let browser;

before(async () => {
  browser = await chromium.launch({ executablePath: process.env.CHROMIUM });
});
after(async () => {
  await browser?.close();
  fs.rmSync(folder, { recursive: true });
});

const usmpool = (...args) => execFileSync(process.env.USMPOOL, args, { encoding: "utf8", env: {} });
const texts = (page, selector) => page.locator(selector).allTextContents();

function traceFile(name, rows, header = "op,id,size") {
  const file = path.join(folder, name);
  fs.writeFileSync(file, [header, ...rows, ""].join("\n"));
  return file;
}

// Runs `check` on the page, which must raise no error and ask for nothing beyond its own file.
async function withReport(args, check) {
  const file = path.join(folder, "report.html");
  usmpool("report", ...args, "-o", file);
  const page = await browser.newPage({ viewport: { width: 1200, height: 900 } });
  const [url, faults] = [pathToFileURL(file).href, []];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => faults.push(message.text()));
  page.on("request", (request) => request.url() === url || faults.push(request.url()));
  await page.goto(url);
  await check(page);
  assert.doesNotMatch(await page.locator("main").innerHTML(), /NaN|undefined|Infinity/);
  assert.deepEqual(faults, []);
  await page.close();
}

async function tipAt(page, selector, across, down = 0.5) {
  const chart = page.locator(selector).first();
  const { width, height } = await chart.boundingBox();
  await chart.hover({ position: { x: width * across, y: height * down } });
  return page.locator("#tip").innerText();
}

test("each config shows the figures of its replay, and its waste adds up", () =>
  withReport([RECORDED, "--defaults", "tuned,ur"], async (page) => {
    for (const [index, defaults] of ["tuned", "ur"].entries()) {
      const replay = JSON.parse(usmpool("replay", RECORDED, "--backend", "sim", "--defaults", defaults, "--json"));
      const calls = Object.values(replay.provider_calls).reduce((sum, count) => sum + count);
      const [reserved, , shownCalls] = await texts(page, `#configs article:nth-child(${index + 1}) b`);
      assert.equal(reserved, `${Number((replay.peak_reserved_bytes / MIB).toFixed(1))} MiB`);
      assert.equal(shownCalls, calls.toLocaleString("en-US"));

      const cells = page.locator(`#waste td:nth-child(${index + 2}) .measure`);
      const titles = await cells.evaluateAll((all) => all.map((cell) => cell.title));
      const sizes = titles.map((title) => Number(title.replace(/,| bytes/g, "")));
      const [waste, live] = sizes.splice(-2);
      assert.equal(sizes.reduce((sum, size) => sum + size), waste);
      assert.equal(waste + live, replay.peak_reserved_bytes);
    }
    assert.equal(await page.locator("#maps svg").count(), 2);
    assert.match(await tipAt(page, "#timeline svg", 0.5), /live: .*\n.*tuned defaults: .*\n.*ur defaults: /);
  }));

test("the map and the histogram tell what is under the pointer", () => {
  const trace = traceFile("hole.csv", [`a,1,${MIB}`, `a,2,${MIB / 2}`, `a,3,${MIB / 2}`, "f,2,", `a,4,${2 * MIB}`]);
  return withReport([trace], async (page) => {
    assert.match(await tipAt(page, "#maps svg", 0.5, 0.05), /1 live block: 1 MiB/);
    assert.match(await tipAt(page, "#maps svg", 0.5, 0.25), /1 hole: 512 KiB/);
    assert.match(await tipAt(page, "#sizes svg", 0.2), /up to 512 KiB\n2 allocations\n512 KiB live/);
  });
});

test("markup in a trace's name stays text", () => {
  const name = `<img src=x onerror="console.log(1)"><!--<script>&amp;.csv`;
  return withReport([traceFile(name, ["a,1,1"])], async (page) => {
    assert.deepEqual(await texts(page, "h1"), [name]);
    assert.equal(await page.title(), `${name} · usmpool report`);
    assert.equal(await page.locator("img").count(), 0);
  });
});

test("a config that runs out of memory says where, even at the first event", () => {
  const trace = traceFile("large.csv", [`a,1,${4 * MIB}`, `a,2,${4 * MIB}`]);
  return withReport([trace, "--config", "limit=5M", "--config", "limit=1M"], async (page) => {
    const [second, first] = await texts(page, "#configs .failure");
    assert.match(second, /line 3/);
    assert.match(first, /line 2/);
    assert.match(await tipAt(page, "#timeline svg", 0.9), /limit=1M: out of memory/);
  });
});

test("a trace with times can be shown by its clock", () => {
  const trace = traceFile("timed.csv", ["a,1,64,5", "a,2,64,1005", "f,1,,9000000005"], "op,id,size,time_ns");
  return withReport([trace], async (page) => {
    assert.ok(!(await texts(page, "#timeline text")).includes("8 s"));
    await page.locator("#clock input").check();
    assert.ok((await texts(page, "#timeline text")).includes("8 s"));
  });
});

test("six configs fit a telephone's screen", () => {
  const configs = ["1;1M", "1;2M", "vmm=off"].flatMap((config) => ["--config", config]);
  return withReport([RECORDED, "--defaults", "tuned,ur", ...configs], async (page) => {
    await page.setViewportSize({ width: 380, height: 700 });
    await page.waitForFunction(() => document.querySelector("#timeline svg").clientWidth < 380);
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 380);
  });
});
