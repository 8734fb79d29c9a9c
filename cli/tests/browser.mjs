// Opens pages from `replay --report` in Chromium. Run .ci/rigs/browser first.
//
//   node cli/tests/browser.mjs COMMAND [FOLDER]     FOLDER, if given, keeps the pages and pictures

import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import { mkdtempSync, rmSync, statSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";
import { fileURLToPath, pathToFileURL } from "node:url";

const root = (path) => fileURLToPath(new URL(`../../${path}`, import.meta.url));
const [command, kept] = process.argv.slice(2);
const folder = kept ?? mkdtempSync(join(tmpdir(), "streampool-"));
const { chromium } = createRequire(root(".rigs/browser/"))("playwright-core");
const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
const browser = await chromium.launch({ executablePath, args: ["--disable-background-networking"] });
after(async () => {
  await browser.close();
  if (!kept) rmSync(folder, { recursive: true });
});

function trace(name, rows) {
  writeFileSync(join(folder, name), ["op,id,bytes,stream,pool", ...rows, ""].join("\n"));
  return join(folder, name);
}

function report(name, flags, status = 0) {
  const path = join(folder, `${name}.html`);
  const run = spawnSync(command, ["replay", ...flags, "--backend", "sim", "--report", path], { encoding: "utf8" });
  assert.equal(run.status, status, run.stderr);
  return path;
}

// Runs `body` on a page, which must load nothing, raise nothing and fit its window.
async function visit(path, body, { width = 1200, colorScheme = "light" } = {}) {
  const page = await browser.newPage({ viewport: { width, height: 900 }, colorScheme });
  const [url, troubles] = [pathToFileURL(path).href, []];
  page.on("request", (request) => request.url() === url || troubles.push(request.url()));
  for (const event of ["pageerror", "console", "dialog"]) page.on(event, (it) => troubles.push(`${event}: ${it.text?.() ?? it}`));
  await page.goto(url);
  await page.waitForSelector("#calls svg");
  if (kept) await page.screenshot({ path: path.replace(".html", `-${width}-${colorScheme}.png`), fullPage: true });
  await body(page, async (selector) => (await page.locator(selector).innerText()).replaceAll("\u00a0", " "));
  assert.doesNotMatch(await page.locator("main").innerHTML(), /NaN|undefined|Infinity|null/);
  assert.doesNotMatch(await page.locator("main").textContent(), /\d ([KMGTPE]iB|B\b|ns\b|times|block|operation)/);
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), "it scrolls sideways");
  assert.deepEqual(troubles, []);
  await page.close();
}

const MIB = 2 ** 20;
const small = trace("small.csv", [
  `alloc,1,${8 * MIB},0,`, `free,1,,0,`, `alloc,2,${8 * MIB},5,`, `alloc,3,${8 * MIB},5,`,
  `alloc,4,${4 * MIB},0,`, `free,3,,5,`,
]);

test("the figures are the trace's", () =>
  visit(report("small", [small]), async (page, text) => {
    assert.match(await text("#headline"), /after operation 5, 20 MiB was live in 3 blocks/);
    assert.match(await text("#top-sizes"), /8 MiB\s+2\s+16 MiB\s+80%\s+stream 5\s+3\s+never/);
    assert.match(await text("#sizes"), /4 MiB\s+1\s+4 MiB\s+16 MiB\s+3\s+16 MiB/);
    assert.match(await text("#reuse"), /stream 5\s+50% of 16 MiB from others/);
    assert.equal(await page.locator("#lives rect").count(), 3);
    assert.ok(await page.locator("#failure").isHidden());
  }));

test("running out of memory shows that moment", () =>
  visit(report("failure", [small, "--limit", "18MiB"], 1), async (_, text) => {
    assert.match(await text("#failure"), /^Operation 5 failed: out of memory: asked for 4.0 MiB/);
    assert.match(await text("#headline"), /At the failure, after operation 4, 16 MiB was live in 2 blocks/);
  }));

test("a failure early in a long trace fills the charts, and can be zoomed to", () => {
  const rising = Array.from({ length: 40 }, (_, id) => `alloc,${id},${2 * MIB},0,`);
  const path = trace("early.csv", [...rising, "alloc,99,8,0,\nfree,99,,0,\n".repeat(100_000)]);
  return visit(report("early", [path, "--limit", "60MiB"], 1), async (page, text) => {
    assert.match(await text("#failure"), /^Operation 31 failed/);
    await page.locator("#memory").scrollIntoViewIfNeeded();
    const { x, y, width } = await page.locator("#memory").boundingBox();
    await page.mouse.move(x + width * 0.7, y + 100);
    await page.mouse.down();
    await page.mouse.move(x + width - 1, y + 100);
    await page.mouse.up();
    await page.mouse.move(x + width / 2, y + 100);
    const tip = await text("#memory .tip");
    const operation = Number(tip.match(/After operation (\d+)/)[1]);
    assert.ok(operation > 22 && operation < 29 && tip.endsWith(`Live ${2 * operation} MiB`), tip);
    await page.click("#whole");
    assert.ok(await page.locator("#whole").isHidden());
  });
});

test("the headline tells the pass that is drawn from the passes that the command prints", () => {
  const path = root("benches/traces/cupy-analytics.csv.gz");
  const printed = execFileSync(command, ["replay", path, "--backend", "sim"], { encoding: "utf8" });
  const [ratio] = printed.match(/[\d.]+ times peak live/);
  return visit(report("cupy", [path]), async (page, text) => {
    const drawn = await page.evaluate(() => size(served.peak_reserved).replace("\u00a0", " "));
    const headline = await text("#headline");
    assert.ok(headline.includes(`at most ${drawn} in this pass`) && headline.endsWith(`${ratio}.`), headline);
  });
});

test("a failure at once, and a trace of one empty block, still draw", async () => {
  await visit(report("at-once", [small, "--limit", "2MiB"], 1), async (_, text) =>
    assert.match(await text("#failure"), /^Operation 1 failed/));
  await visit(report("empty", [trace("empty.csv", ["alloc,1,0,none,"])]), async (_, text) =>
    assert.match(await text("#headline"), /0 B was live in 1 block /));
});

test("names stay text", () => {
  const [pool, other] = ["</script><img src=x onerror=alert(1)>{script}", "<!--<script>" + "w".repeat(200)];
  const path = trace("<b>&amp;'\".csv", [`alloc,1,900,0,${pool}`, `alloc,2,8,0,${other}`]);
  return visit(report("names", [path]), async (page, text) => {
    assert.ok((await text("#about")).startsWith(`${path} · pool ${pool} · `));
    assert.ok((await text("#others")).includes(other));
    assert.ok((await page.title()).startsWith(path));
    assert.equal(await page.locator("img, header b").count(), 0);
  }, { width: 360 });
});

test("lines and tags stay text", () => {
  const [line, path] = [`</script><img src=x>${"/w".repeat(99)}.py:7`, join(folder, "lines.csv")];
  writeFileSync(path, `op,id,bytes,stream,line,tag\nalloc,1,${3 * MIB},0,${line},<b>kv\nalloc,2,${MIB},0,,\n`);
  return visit(report("lines", [path]), async (page, text) => {
    assert.ok((await text("#lines")).includes(line));
    assert.match(await text("#tags"), /<b>kv\s+3 MiB\s+75%\s+no tag\s+1 MiB/);
    assert.equal(await page.locator("img, #holders b").count(), 0);
  }, { width: 360 });
});

test("a real trace can be read and zoomed, light and dark, wide and narrow", async () => {
  const [path, backgrounds] = [report("bert", [root("benches/traces/bert-serve.csv.gz")]), new Set()];
  for (const [width, colorScheme] of [[1200, "light"], [1200, "dark"], [360, "light"], [360, "dark"]]) {
    await visit(path, async (page, text) => {
      backgrounds.add(await page.evaluate(() => getComputedStyle(document.body).backgroundColor));
      await page.locator("#memory").scrollIntoViewIfNeeded();
      const { x, y, width } = await page.locator("#memory").boundingBox();
      const axis = () => page.locator("#calls > svg").textContent();
      const whole = await axis();
      await page.mouse.move(x + width / 2, y + 100);
      assert.match(await text("#memory .tip"), /After operation [\d,]+\nReserved [\d.]+ GiB/);
      await page.mouse.down();
      await page.mouse.move(x + width * 0.7, y + 100);
      await page.mouse.up();
      assert.notEqual(await axis(), whole);
      await page.click("#whole");
      assert.equal(await axis(), whole);
    }, { width, colorScheme });
  }
  assert.equal(backgrounds.size, 2);
});

test("a million operations on a hundred streams make a small page", () => {
  const bytes = (id) => 256 + ((id * 7919) % 65536) + (id % 5000 ? 0 : 64 * MIB);
  const rows = Array.from({ length: 600_000 }, (_, id) =>
    `alloc,${id},${bytes(id)},${id % 100},` + (id < 200_000 ? "" : `\nfree,${id - 200_000},,${id % 100},`));
  const path = report("million", [trace("million.csv", rows)]);
  assert.ok(statSync(path).size < MIB);
  return visit(path, async (page, text) => {
    assert.match(await text("#about"), /1,000,000 operations · 100 streams/);
    assert.match(await text("#headline"), /live in 200,001 blocks/);
    assert.ok((await page.locator("*").count()) < 3000);
  });
});
