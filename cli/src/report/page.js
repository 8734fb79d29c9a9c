
// The page's sections.

const { about, picture } = JSON.parse($("data").textContent);
const { samples, peak, served, failure, operations } = picture;
const [moment, final] = [samples[picture.moment], samples.at(-1)];
const momentName = failure ? "the failure" : "the peak";
const groups = picture.groups.map((name, at) => ({ name, colour: `g${at}` }));
const several = { name: "several streams", colour: "mixed" };
const groupOf = (band) => groups[band.group] ?? several;
const freedAt = (band) => (band.to === null ? "never" : count(band.to));
const joinSizes = (text) => text.replace(/(\d) ([KMGTPE]iB|B)\b/g, (_, figure, unit) => withUnit(figure, unit));

for (const it of samples) it.cached = it.reserved - it.live - it.rounding - it.pending;
const parts = [
  ["live", "Live", "Asked for, and not yet freed."],
  ["rounding", "Rounding", "Added to live blocks by size classes and alignment."],
  ["pending", "Pending", "Freed, but not yet seen complete. Its own stream can reuse it."],
  ["cached", "Cached", "Free for any stream, and kept for the next allocation."],
].map(([colour, name, meaning]) => ({ colour, name, meaning, of: (sample) => sample[colour] }));

function answer() {
  document.title = `${about.trace}: where did the memory go?`;
  $("about").textContent = [
    about.trace,
    about.pool && `pool ${about.pool}`,
    plural(operations, "operation"),
    plural(about.streams, "stream"),
    `replayed on ${about.backend} (${about.device_name}), on ${about.backing}`,
    about.limit_bytes !== null && `limit ${size(about.limit_bytes)}`,
  ].filter(Boolean).join(" · ");
  const problem = failure ? `Operation ${count(final.operation + 1)} failed: ${failure}` : about.error;
  Object.assign($("failure"), { hidden: !problem, textContent: joinSizes(problem ?? "") });
  $("headline").append(
    `At ${momentName}, after operation ${count(moment.operation)}, `,
    html("b", {}, size(moment.live)),
    ` was live in ${plural(peak.blocks, "block")} and the pool held `,
    html("b", {}, size(moment.reserved)),
    failure ? "." : `. It held at most ${size(served.peak_reserved)} in this pass.`,
  );
  // The charts show one pass, and the command prints the peak of all its passes.
  if (about.peak_reserved_bytes && about.peak_live_bytes && !about.pytorch) {
    const times = withUnit((about.peak_reserved_bytes / about.peak_live_bytes).toFixed(3), "times");
    $("headline").append(` With the warm passes, peak reserved is ${size(about.peak_reserved_bytes)}, ${times} peak live.`);
  }
  for (const { colour, name, meaning, of } of parts) {
    $("split").append(segment(of(moment), moment.reserved, colour, name));
    const figures = [html("b", {}, size(of(moment))), ` ${percent(of(moment), moment.reserved)}`];
    const details = html("dd", {}, ...figures, html("p", {}, meaning));
    $("parts").append(html("div", {}, html("dt", {}, swatch(colour), name), details));
  }
  for (const it of document.querySelectorAll(".moment")) it.textContent = momentName;
  $("warnings").append(...about.warnings.map((it) => html("p", {}, `Warning: ${joinSizes(it)}.`)));
  if (about.pytorch) {
    $("forecast").append("PyTorch's allocator held at most ", html("b", {}, size(about.pytorch.peak_reserved_bytes)), ".");
  }
  if (about.smallest_limit_bytes) {
    $("forecast").append(" The smallest limit that fits on streampool is ", html("b", {}, size(about.smallest_limit_bytes)), ".");
  }
  const others = about.other_pools.slice(0, 10).map((it) => `${it.pool} (${size(it.peak_live_bytes)})`);
  if (others.length) {
    const more = plural(about.other_pools.length, "other pool");
    $("others").textContent = `The trace has ${more}, to choose with --pool: ${others.join(", ")}.`;
  }
}

function holders() {
  for (const [id, head, nameless] of [["lines", "Source line", "not attributed"], ["tags", "Tag", "no tag"]]) {
    const rows = picture.holders[id].map(({ name, blocks, bytes }) => [
      name === null ? html("i", {}, nameless) : html("span", { class: "name" }, name),
      size(bytes),
      share(bytes, moment.live, name === null ? "mixed" : "live"),
      count(blocks),
    ]);
    if (!rows.length) continue;
    $("holders").hidden = false;
    table(id, [head, "Live", "Of live", "Blocks"], rows, 3);
  }
}

function blocks() {
  $("peak-note").textContent =
    "Each bar is a block, from its allocation to its free, and as tall as it is large. The oldest " +
    "are at the bottom. Brief ones are widened, and neighbours too thin to see share a bar.";
  const drawn = new Set(peak.bands.map(groupOf));
  key("lives-key", [...groups, several].filter((it) => drawn.has(it)));
  const rows = peak.top_sizes.map((band) => [
    html("span", { title: `${count(band.bytes / band.blocks)} bytes` }, size(band.bytes / band.blocks)),
    count(band.blocks),
    size(band.bytes),
    share(band.bytes, moment.live, groupOf(band).colour),
    groupOf(band).name,
    count(band.from),
    freedAt(band),
  ]);
  const rest = (whole, field) => whole - sum(peak.top_sizes.map((band) => band[field]));
  const [blocks, bytes] = [rest(peak.blocks, "blocks"), rest(moment.live, "bytes")];
  if (blocks) rows.push(["other sizes", count(blocks), size(bytes), share(bytes, moment.live, "mixed"), "", "", ""]);
  const heads = ["Block size", "Blocks", "Together", "Of live", "On", "First allocated", "Last freed"];
  table("top-sizes", heads, rows, 4);
}

function sizes() {
  const most = (field) => Math.max(...picture.sizes.map((it) => it[field]));
  const rows = picture.sizes.map((it) => [
    size(it.most),
    share(it.allocs, most("allocs"), "mixed", count(it.allocs)),
    share(it.peak_bytes, most("peak_bytes"), "live", size(it.peak_bytes)),
  ]);
  table("sizes", ["Up to", "Allocations", `Live at ${momentName}`], rows);
}

function reuse() {
  const sources = [...groups, { name: "new addresses", colour: "cached" }];
  picture.reuse.forEach(({ from, fresh }, at) => {
    const [amounts, total] = [[...from, fresh], sum(from) + fresh];
    if (!total) return;
    const others = `${percent(sum(from) - from[at], total)} of ${size(total)} from others`;
    const segments = sources.map(({ name, colour }, source) =>
      segment(amounts[source], total, colour, `${name}: ${size(amounts[source])}`));
    $("reuse").append(
      html("p", {}, html("span", {}, swatch(groups[at].colour), groups[at].name), html("span", { class: "note" }, others)),
      html("div", { class: "stack" }, ...segments),
    );
  });
  key("reuse-key", sources);
  $("waits").textContent =
    `The pool added ${plural(served.inserted_waits, "wait")} between queues, and ` +
    `${count(served.host_waits)} on the host. Pages that moved to an unused address count as new.`;
}

const callKinds = [
  { name: "On pages: create, map, unmap, release", colour: "g1", of: (it) => it.page_calls },
  { name: "Others: events, slabs, queries", colour: "g2", of: (it) => it.driver_calls - it.page_calls },
];

function calls() {
  const warm = about.warm_driver_calls;
  $("calls-note").textContent =
    `${plural(final.driver_calls, "call")} in this pass, ${count(final.page_calls)} of them on pages.` +
    (warm === undefined ? "" : ` Once warm, a pass makes ${count(warm)}, and takes ${withUnit(count(about.warm_ns_per_op), "ns")} an operation.`);
  key("calls-key", callKinds);
  const ways = [
    ["The stream's own buckets", served.bucket_hits, "live"],
    ["Its own free ranges", served.own_range_hits, "live"],
    ["Frees that were complete or waited for", served.completed_hits, "live"],
    ["Moving pages", served.moves, "g1"],
    ["Growing the pool", served.growths, "g1"],
  ];
  const rows = ways.map(([name, allocs, colour]) => [name, count(allocs), share(allocs, served.allocs, colour)]);
  table("served", ["Served by", "Allocations", "Share"], rows);
}

// The charts share the span of operations that they show. Nothing was played after a failure.
const end = failure ? Math.min(Math.ceil((final.operation + 1) * 1.02), operations) : operations;
let span = [0, end];

function zoom(to) {
  span = to;
  $("whole").hidden = to[1] - to[0] >= end;
  charts();
}

// The index of the last sample at or before an operation.
const sampleAt = (operation) => Math.max(samples.findLastIndex((it) => it.operation <= operation), 0);

function marker({ x, y, text }) {
  const [at, early] = [x(moment.operation), moment.operation < (span[0] + span[1]) / 2];
  return [
    svg("line", { class: "mark", x1: at, x2: at, y1: 2, y2: y(0) }),
    text(at + (early ? 5 : -5), 11, early ? "start" : "end", momentName),
  ];
}

function memoryChart() {
  const shown = samples.slice(sampleAt(span[0]), sampleAt(span[1]) + 2);
  const most = Math.max(...shown.map((it) => it.reserved));
  const limit = about.limit_bytes <= 2 * most ? about.limit_bytes : null;
  const draw = (scales) => {
    const { x, y, text } = scales;
    const line = (of) => shown.map((it) => `${x(it.operation).toFixed(1)},${y(of(it)).toFixed(1)}`).join(" ");
    const ground = `${x(shown.at(-1).operation)},${y(0)} ${x(shown[0].operation)},${y(0)}`;
    const upTo = (last) => (sample) => sum(parts.slice(0, last + 1).map((part) => part.of(sample)));
    const area = ({ colour }, at) => svg("polygon", { points: `${line(upTo(at))} ${ground}`, fill: `var(--${colour})` });
    const shapes = [...parts.map(area).reverse(), svg("polyline", { class: "edge", points: line((it) => it.reserved) })];
    if (limit) {
      const [x1, x2] = span.map(x);
      shapes.push(svg("line", { class: "limit", x1, x2, y1: y(limit), y2: y(limit) }), text(x1 + 4, y(limit) + 13, "start", "limit"));
    }
    return [...shapes, ...marker(scales)];
  };
  const explain = (operation) => {
    const sample = samples[sampleAt(Math.round(operation))];
    const lines = parts.map(({ name, of }) => `${name} ${size(of(sample))}`).reverse();
    return [`After operation ${count(sample.operation)}`, `Reserved ${size(sample.reserved)}`, ...lines].join("\n");
  };
  const label = "Live, pending and reserved bytes over the trace's operations";
  chart("memory", { label, height: 320, span, top: Math.max(most, limit), bytes: true, draw, explain, zoom });
}

function livesChart() {
  let stacked = 0;
  const bands = peak.bands.map((band) => ({ ...band, top: (stacked += band.bytes) }));
  const draw = (scales) => {
    const { x, y } = scales;
    const [least, most] = [x(moment.operation) - 9, x(moment.operation) + 9];
    const bars = bands.map((band, at) => svg("rect", {
      x: Math.min(x(band.from), least),
      y: y(band.top),
      width: Math.max(x(band.to ?? operations), most) - Math.min(x(band.from), least),
      height: y(band.top - band.bytes) - y(band.top),
      fill: `var(--${groupOf(band).colour})`,
      opacity: at % 2 ? 0.8 : 1,
    }));
    return [...marker(scales), ...bars];
  };
  const explain = (_, bytes) => {
    const band = bytes >= 0 && bands.find((it) => it.top >= bytes);
    if (!band) return null;
    const what = `${size(band.bytes)} in ${plural(band.blocks, "block")}, on ${groupOf(band).name}`;
    return `${what}\nAllocated: ${count(band.from)}\nFreed: ${freedAt(band)}`;
  };
  const label = `The lifetime and size of each block that is alive at ${momentName}`;
  chart("lives", { label, height: 280, span, top: moment.live, bytes: true, draw, explain, zoom });
}

function callsChart() {
  const step = Math.ceil((span[1] - span[0]) / Math.max($("calls").clientWidth / 10, 1));
  const bins = [];
  for (let from = span[0]; from < span[1]; from += step) {
    const to = Math.min(from + step, span[1]);
    const [before, after] = [samples[sampleAt(from)], samples[sampleAt(to)]];
    bins.push({ from, to, calls: callKinds.map(({ of }) => of(after) - of(before)) });
  }
  const draw = ({ x, y }) =>
    bins.flatMap(({ from, to, calls }) => calls.map((amount, kind) => svg("rect", {
      x: x(from),
      y: y(sum(calls.slice(0, kind + 1))),
      width: Math.max(x(to) - x(from) - 1, 0),
      height: y(0) - y(amount),
      fill: `var(--${callKinds[kind].colour})`,
    })));
  const explain = (operation) => {
    const { from, to, calls } = bins.findLast((bin) => bin.from <= operation) ?? bins[0];
    return `Operations ${count(from + 1)} to ${count(to)}\nOn pages ${count(calls[0])}\nOthers ${count(calls[1])}`;
  };
  const top = Math.max(...bins.map((bin) => sum(bin.calls)));
  chart("calls", { label: "Driver calls over the trace's operations", height: 180, span, top, draw, explain, zoom });
}

function charts() {
  memoryChart();
  livesChart();
  callsChart();
}

answer();
key("memory-key", [...parts, { name: "Reserved", colour: "text" }]);
holders();
blocks();
sizes();
reuse();
calls();
$("whole").onclick = () => zoom([0, end]);
new ResizeObserver(charts).observe(document.querySelector("header"));
