// Numbers, elements and charts. Strings only ever become text nodes.
"use strict";

const $ = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const count = (n) => Math.round(n).toLocaleString("en-US");
// A no-break space keeps a figure and its unit on one line.
const withUnit = (figure, unit) => `${figure}\u00a0${unit}`;
const plural = (n, noun) => withUnit(count(n), n === 1 ? noun : `${noun}s`);
const brief = (n) => n.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 6 });

function size(bytes) {
  const power = Math.min(Math.max(Math.floor(Math.log2(bytes) / 10), 0), 6);
  const value = bytes / 1024 ** power;
  const unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power];
  return withUnit(Number(value.toFixed(value < 10 ? 2 : value < 100 ? 1 : 0)), unit);
}

function percent(part, whole) {
  const share = whole ? (100 * part) / whole : 0;
  return share > 0 && share < 0.1 ? "<0.1%" : `${Number(share.toFixed(1))}%`;
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const swatch = (colour) => html("span", { class: "swatch", style: `background: var(--${colour})` });
const key = (id, entries) =>
  $(id).append(...entries.map(({ name, colour }) => html("li", {}, swatch(colour), name)));
const segment = (part, whole, colour, title = "") =>
  html("span", { style: `width: ${(100 * part) / (whole || 1)}%; background: var(--${colour})`, title });
const share = (part, whole, colour, label = percent(part, whole)) =>
  html("div", { class: "share" }, label, html("div", { class: "stack" }, segment(part, whole, colour)));

// Columns from `firstWide` on are left out on a narrow screen.
function table(id, heads, rows, firstWide = Infinity) {
  const row = (tag, cells) =>
    html("tr", {}, ...cells.map((cell, at) => html(tag, at >= firstWide ? { class: "wide" } : {}, cell)));
  const head = row("th", heads);
  rows[0]?.forEach((cell, at) => head.cells[at].classList.toggle("over-bars", cell.className === "share"));
  $(id).append(html("thead", {}, head), html("tbody", {}, ...rows.map((it) => row("td", it))));
}

// Round values from `low` to `high`, at most `most` steps apart.
function ticks(low, high, most, binary) {
  const least = Math.max((high - low) / most, 1);
  const step = binary
    ? 2 ** Math.ceil(Math.log2(least))
    : [1, 2, 5, 10].map((it) => it * 10 ** Math.floor(Math.log10(least))).find((it) => it >= least);
  const values = [];
  for (let at = Math.ceil(low / step) * step; at <= high; at += step) values.push(at);
  return values;
}

// Draws a chart over the operations in `span`. `draw` gets the scales and returns the shapes.
// `explain` gives the text for a point, and `zoom` is told of a dragged span.
function chart(id, { label, height, span: [first, last], top, bytes, draw, explain, zoom }) {
  const [box, left, above] = [$(id), 58, 18];
  const [width, floor, ceiling] = [Math.max(box.clientWidth, 200), height - 34, Math.max(top, 1) * 1.03];
  const across = width - left - 8;
  const x = (operation) => left + (across * (operation - first)) / (last - first);
  const y = (value) => floor - ((floor - above) * value) / ceiling;
  const text = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);
  const plot = svg("svg", { x: left, width: across, height, viewBox: `${left} 0 ${across} ${height}` });
  plot.append(...draw({ x, y, text }));
  const picture = svg("svg", { width, height, role: "img", "aria-label": label });
  for (const value of ticks(0, ceiling, height / 45, bytes)) {
    picture.append(
      svg("line", { class: "grid", x1: left, x2: left + across, y1: y(value), y2: y(value) }),
      text(left - 6, y(value) + 4, "end", bytes ? size(value) : brief(value)),
    );
  }
  for (const at of ticks(first, last, across / 70)) {
    picture.append(text(x(at), floor + 15, x(at) > width - 25 ? "end" : "middle", brief(at)));
  }
  picture.append(plot, text(left + across / 2, height - 3, "middle", "operations"));
  const tip = html("div", { class: "tip", hidden: "" });
  const cursor = html("div", { class: "cursor", hidden: "", style: `top: ${above}px; height: ${floor - above}px` });
  box.replaceChildren(picture, cursor, tip);

  let dragged = null;
  const along = (event) =>
    Math.min(Math.max(event.clientX - box.getBoundingClientRect().left, left), left + across);
  const operationAt = (pixel) => first + ((pixel - left) * (last - first)) / across;
  box.onpointermove = (event) => {
    const [pixel, down] = [along(event), event.clientY - box.getBoundingClientRect().top];
    tip.textContent = explain(operationAt(pixel), ((floor - down) * ceiling) / (floor - above)) ?? "";
    [tip.hidden, cursor.hidden] = [!tip.textContent, false];
    const beside = pixel > width / 2 ? pixel - tip.offsetWidth - 12 : pixel + 12;
    tip.style.left = `${Math.max(Math.min(beside, width - tip.offsetWidth), 0)}px`;
    cursor.style.left = `${Math.min(pixel, dragged ?? pixel)}px`;
    cursor.style.width = `${Math.abs(pixel - (dragged ?? pixel))}px`;
  };
  box.onpointerdown = (event) => {
    dragged = along(event);
    box.setPointerCapture(event.pointerId);
    box.onpointermove(event);
  };
  box.onpointerup = (event) => {
    const [from, to] = [dragged ?? along(event), along(event)].sort((a, b) => a - b);
    dragged = null;
    if (to - from > 8) zoom([Math.floor(operationAt(from)), Math.ceil(operationAt(to))]);
  };
  // A finger leaves as soon as it is lifted, which is when its tip is read.
  box.onpointerleave = box.onpointercancel = (event) => {
    dragged = null;
    if (event.type === "pointercancel" || event.pointerType !== "touch") tip.hidden = cursor.hidden = true;
  };
}
