"use strict";
// Adds ways to explore a page that is complete without them. Recorded text is only ever set as text.

const all = (selector, within = document) => [...within.querySelectorAll(selector)];

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Tables

const UNITS = {
  B: 1, kB: 2 ** 10, MB: 2 ** 20, GB: 2 ** 30, TB: 2 ** 40,
  k: 1e3, M: 1e6, G: 1e9,
  ms: 1e-3, s: 1, m: 60, h: 3600, d: 86400,
};
const LONG_TABLE = 15;

// The value of a figure such as "~205 MB", "2m10s" or "12k". A blank or unknown one is the least.
function figureIn(text) {
  const parts = [...text.matchAll(/(-?[\d.]+) ?([a-zA-Z]*)/g)];
  return parts.length ? parts.reduce((sum, [, number, unit]) => sum + number * (UNITS[unit] ?? 1), 0) : -Number.MAX_VALUE;
}

function sortRows(table, head) {
  const isFigure = head.classList.contains("figure");
  const isDescending = head.ariaSort ? head.ariaSort === "ascending" : isFigure;
  all("th", table).forEach((other) => (other.ariaSort = null));
  head.ariaSort = isDescending ? "descending" : "ascending";
  const text = (row) => row.cells[head.cellIndex].textContent;
  const compare = (a, b) => (isFigure ? figureIn(text(a)) - figureIn(text(b)) : text(a).localeCompare(text(b)));
  const body = table.tBodies[0];
  body.append(...[...body.rows].sort((a, b) => (isDescending ? compare(b, a) : compare(a, b))));
}

function enliven(table) {
  const body = table.tBodies[0];
  const filter = make("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter the rows" });
  const count = make("span", { role: "status" });
  const more = make("button", { className: "more" });
  let isWhole = false;
  // A link may have only the start of its statement.
  const textOf = (row) => {
    const linked = document.getElementById(row.querySelector("a")?.hash.slice(1));
    return [...row.cells, linked?.querySelector("dd")].map((cell) => cell?.textContent).join(" ").toLowerCase();
  };
  function show() {
    const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matching = [...body.rows].filter((row) => words.every((word) => textOf(row).includes(word)));
    const shown = new Set(isWhole ? matching : matching.slice(0, LONG_TABLE));
    for (const row of body.rows) row.hidden = !shown.has(row);
    count.textContent = words.length ? `${matching.length} of ${body.rows.length} rows` : "";
    more.hidden = shown.size === matching.length;
    more.textContent = `Show all ${matching.length} rows`;
  }
  for (const head of all("th", table).filter((head) => head.textContent)) {
    const onclick = () => (sortRows(table, head), show());
    head.replaceChildren(make("button", { onclick }, head.textContent));
  }
  filter.oninput = show;
  more.onclick = () => ((isWhole = true), show());
  addEventListener("beforeprint", more.onclick);
  if (body.rows.length > 5 && !table.closest("details, .linked")) table.before(make("p", { className: "controls" }, filter, count));
  table.after(more);
  show();
}

all("table:not(.tree)").filter((table) => table.tBodies[0].rows.length > 1).forEach(enliven);

// The chart

function exploreChart(chart, panel) {
  const { moments, texts, peak } = JSON.parse(panel.dataset.moments);
  const plot = chart.querySelector(".plot");
  const cursor = make("i", { className: "cursor", hidden: true });
  const hint = "Choose a moment on the chart to see who had the memory.";
  const readout = make("p", { className: "readout" }, hint);
  const slider = make("input", { type: "range", max: moments.length - 1, value: peak, ariaLabel: "Moment" });
  plot.append(cursor, slider);
  chart.append(readout);

  function point(index) {
    const { share, title, backends, statements } = moments[index];
    const [pid, size, , text] = statements[0] ?? backends[0] ?? [];
    cursor.hidden = false;
    cursor.style.left = `${share * 100}%`;
    readout.textContent = title + (pid ? `; ${size} in backend ${pid}: ${texts[text]}` : "");
  }
  function choose(index) {
    const moment = moments[index];
    point(index);
    slider.value = index;
    slider.ariaValueText = panel.querySelector("p").textContent = moment.title;
    panel.querySelector("ul").replaceChildren(...moment.events.map((text) => make("li", {}, texts[text])));
    for (const list of all("[data-list]", panel)) {
      const heads = all("th", list);
      const rows = moment[list.dataset.list].map(([pid, size, who, text, link]) => {
        const cells = [pid, size, texts[who]].map((value, at) => {
          const cell = make("td", { className: heads[at].className }, value);
          cell.dataset.title = heads[at].textContent;
          return cell;
        });
        const statement = link ? make("a", { href: `#${link}` }, texts[text]) : texts[text];
        return make("tr", {}, ...cells, make("td", { className: "rest" }, statement));
      });
      list.hidden = !rows.length;
      list.querySelector("tbody").replaceChildren(...rows);
    }
    panel.hidden = false;
  }
  function nearest({ clientX }) {
    const { left, width } = plot.getBoundingClientRect();
    const distances = moments.map(({ share }) => Math.abs(left + share * width - clientX));
    return distances.indexOf(Math.min(...distances));
  }
  plot.onpointermove = (event) => point(nearest(event));
  plot.onpointerleave = () => {
    if (!panel.hidden) return point(slider.value);
    [cursor.hidden, readout.textContent] = [true, hint];
  };
  plot.onclick = (event) => {
    if (event.target.closest("a")) return;
    const isFirst = panel.hidden;
    slider.focus({ preventScroll: true });
    choose(nearest(event));
    if (isFirst) chart.scrollIntoView();
  };
  slider.oninput = slider.onfocus = () => choose(slider.value);
}

const chart = document.getElementById("chart");
if (chart) exploreChart(chart, document.getElementById("moment"));

// The flame graph

function exploreFlame(flame) {
  const frames = all("button", flame);
  const figure = (frame, name) => Number(frame.style.getPropertyValue(`--${name}`));
  const readout = make("p", { className: "readout", role: "status" }, "Choose a bar to zoom in. Arrow keys move, and Escape zooms out.");
  flame.before(readout);
  // In the order of the page, a frame's caller is the last one before it that is less deep.
  const callerOf = (frame) => frames.slice(0, frames.indexOf(frame)).findLast((other) => figure(other, "depth") < figure(frame, "depth"));
  const isWithin = (frame, outer) => frame === outer || (frame !== undefined && isWithin(callerOf(frame), outer));

  function zoom(chosen) {
    flame.style.setProperty("--from", figure(chosen, "left"));
    flame.style.setProperty("--span", figure(chosen, "width"));
    for (const frame of frames) frame.hidden = !isWithin(frame, chosen) && !isWithin(chosen, frame);
  }
  for (const frame of frames) {
    frame.tabIndex = frame === frames[0] ? 0 : -1;
    frame.onpointerenter = frame.onfocus = () => (readout.textContent = `${frame.title}, ${(figure(frame, "width") * 100).toFixed(1)}% of all`);
    frame.onclick = () => (zoom(frame), frame.onfocus());
  }
  flame.onkeydown = (event) => {
    const frame = event.target;
    const shown = frames.filter((other) => !other.hidden);
    const row = shown.filter((other) => figure(other, "depth") === figure(frame, "depth"));
    const next = {
      ArrowUp: callerOf(frame),
      ArrowDown: shown.find((other) => callerOf(other) === frame),
      ArrowLeft: row[row.indexOf(frame) - 1],
      ArrowRight: row[row.indexOf(frame) + 1],
    };
    if (event.key === "Escape") zoom(frames[0]);
    if (event.key in next) event.preventDefault();
    next[event.key]?.focus();
  };
}

const flame = document.getElementById("flame");
if (flame) exploreFlame(flame);

// A link to an incident opens its details, and paper gets all of them.

function openTarget() {
  const details = document.querySelector(".card:target > details");
  if (details) details.open = true;
}
addEventListener("hashchange", openTarget);
addEventListener("beforeprint", () => all("details").forEach((details) => (details.open = true)));
openTarget();
