// Polls status.json, and draws it. Whatever the daemon says is set as text, never as markup.

const POLL_MILLISECONDS = 1000;
const SHORTEST_SECONDS = 30;
const LONGEST_SECONDS = 300;
const ROWS = 20;
const COLOURS = 6;
const LISTS = ["devices", "models", "tenants", "clients", "queues"];
const RISING = ["finished", "failed", "timed", "busy_seconds", "wait_seconds", "queue_seconds",
  "execute_seconds"];
const STAGES = ["wait", "queue", "execute"];

const byId = (id) => document.getElementById(id);
const sum = (rows, of) => rows.reduce((total, row) => total + of(row), 0);
const capital = (word) => word[0].toUpperCase() + word.slice(1);

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function makeShape(tag, attributes, ...children) {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.append(...children);
  return shape;
}

// Figures

// `units` are pairs of a size and a name, the smallest first.
const inUnits = (...units) => (value) => {
  if (!Number.isFinite(value)) return "\u2013";
  const [size, name] = units.findLast(([least]) => value >= least) ?? units[0];
  const scaled = value / size;
  return Number(scaled.toFixed(Math.abs(scaled) < 10 ? 1 : 0)) + name;
};
const count = inUnits([1, ""], [1e3, "k"], [1e6, "M"]);
const percent = inUnits([0.01, "%"]);
const time = inUnits([1e-6, " \u00b5s"], [1e-3, " ms"], [1, " s"], [60, " min"], [3600, " h"],
  [86400, " d"]);
const bytes = inUnits([1, " B"], [2 ** 10, " KiB"], [2 ** 20, " MiB"], [2 ** 30, " GiB"],
  [2 ** 40, " TiB"]);
const watts = inUnits([1, " W"]);
const celsius = inUnits([1, " \u00b0C"]);

// Gives each row the `rise` and the `rate` of its counts. They are NaN where the rise is not known.
function compare(before, now) {
  const seconds = before ? now.uptime_seconds - before.uptime_seconds : NaN;
  for (const list of LISTS) {
    const earlier = new Map(before?.[list].map((row) => [row.id, row]));
    // A row that was absent is new, unless it may have been left out.
    const absent = before && !before.left_out[list] ? 0 : NaN;
    for (const row of now[list]) {
      row.rise = {};
      row.rate = {};
      for (const key of RISING) {
        const was = earlier.get(row.id)?.[key] ?? absent;
        // A count falls when one of the workers that it sums is replaced.
        row.rise[key] = row[key] < was ? NaN : row[key] - was;
        row.rate[key] = row.rise[key] / seconds;
      }
    }
  }
}

const mean = (rows, stage) =>
  sum(rows, (row) => row.rise[`${stage}_seconds`]) / sum(rows, (row) => row.rise.timed);
const busy = (row) => Math.min(row.rate.busy_seconds, 1);
const memoryShare = (row) => row.memory_bytes / row.memory_limit_bytes;

// Charts

const each = (rows, of) => new Map(rows.map((row) => [row.id, of(row)]));
const hasCard = (row) => Number.isFinite(row.gpu_watts);

// `read` gives each line's latest value, by its name, from the devices.
const CHARTS = [
  {title: "Work per second", show: count, read: (rows) => new Map([
    ["done", sum(rows, (row) => row.rate.finished)],
    ["failed", sum(rows, (row) => row.rate.failed)]])},
  {title: "Mean time", show: time,
    read: (rows) => new Map(STAGES.map((stage) => [stage, mean(rows, stage)]))},
  {title: "Busy", show: percent, top: 1, read: (rows) => each(rows, busy)},
  {title: "Memory", show: bytes, binary: true, read: (rows) => each(rows, (row) => row.memory_bytes)},
  {title: "Power", show: watts, read: (rows) => each(rows.filter(hasCard), (row) => row.gpu_watts)},
];

function roundUp(value, binary) {
  if (!(value > 0)) return 1;
  if (binary) return 2 ** Math.ceil(Math.log2(value * 1.05));
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1.5, 2, 3, 5, 10].find((step) => step * power >= value);
}

// Each of `samples` has a `time`, and `values` for each chart.
function drawChart(chart, index, samples) {
  const latest = samples.at(-1);
  const names = [...latest.values[index].keys()];
  if (names.length === 0) return [];
  const seconds = Math.max(SHORTEST_SECONDS, latest.time - samples[0].time);
  const all = samples.flatMap((sample) => [...sample.values[index].values()]);
  const top = chart.top ?? roundUp(Math.max(...all.filter(Number.isFinite)), chart.binary);
  const lines = names.map((name, at) => {
    let path = "";
    let joined = false;
    for (const sample of samples) {
      const value = sample.values[index].get(name);
      const x = 100 - 100 * (latest.time - sample.time) / seconds;
      // The h0 lets a point with no neighbours show.
      if (Number.isFinite(value)) path += `${joined ? "L" : "M"}${x},${99 - 98 * value / top}h0`;
      joined = Number.isFinite(value);
    }
    return makeShape("path", {d: path, class: `series-${at % COLOURS}`, "stroke-linecap": "round"});
  });
  const legend = names.map((name, at) => make("span", `series-${at % COLOURS}`, name,
    make("b", "", chart.show(latest.values[index].get(name)))));
  return [make("section", "", make("h2", "", chart.title),
    make("div", "scale", make("span", "", chart.show(top)), make("span", "", `last ${time(seconds)}`)),
    makeShape("svg",
      {viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": chart.title},
      makeShape("path", {d: "M0,1H100M0,50H100", class: "rule"}), ...lines),
    make("div", "legend", ...legend))];
}

// Tables

function bar(share, label = percent(share)) {
  const filled = make("span", "");
  filled.style.width = `${100 * (share || 0)}%`;
  return make("span", "", make("span", "bar", filled), label);
}

const alarm = (words) => make("span", "bad", words);
const text = (title, cell) => ({title, cell, className: "text"});
const figure = (title, cell) => ({title, cell, className: ""});
const RATES = [
  figure("Done/s", (row) => count(row.rate.finished)),
  figure("Failed/s", (row) => (row.rate.failed > 0 ? alarm : String)(count(row.rate.failed))),
];
const WORK = [...RATES, figure("Pending", (row) => count(row.pending)),
  ...STAGES.map((stage) => figure(capital(stage), (row) => time(mean([row], stage))))];
const MEMORY = figure("Memory", (row) => bytes(row.memory_bytes));
const byRate = (row) => row.rate.finished || 0;

const TABLES = {
  devices: {rank: () => 0, most: Infinity, columns: [
    text("Device", (row) => row.id), text("Kind", (row) => row.description),
    text("Busy", (row) => row.ready ? bar(busy(row)) : alarm("No worker")), ...WORK,
    text("Memory", (row) =>
      bar(memoryShare(row), `${bytes(row.memory_bytes)} of ${bytes(row.memory_limit_bytes)}`)),
    {...figure("GPU", (row) => "gpu_watts" in row ?
      `${percent(row.gpu_utilization)}, ${watts(row.gpu_watts)}, ${celsius(row.gpu_celsius)}` : ""),
    needs: (row) => "gpu_watts" in row},
    figure("Restarts", (row) => count(row.restarts))]},
  models: {rank: byRate, columns: [
    text("Model", (row) => row.name + (row.published ? "" : " (unpublished)")),
    text("Devices", (row) => row.quarantined ? alarm("Quarantined") : row.devices.join(", ")),
    ...WORK, figure("Size", (row) => bytes(row.size_bytes))]},
  tenants: {rank: byRate, columns: [
    text("Tenant", (row) => row.id),
    text("Device time", (row) => bar(busy(row), percent(row.rate.busy_seconds))), ...WORK, MEMORY]},
  clients: {rank: byRate, columns: [
    text("Client", (row) => row.name), text("Tenant", (row) => row.tenant),
    text("Link", (row) => row.local ? "local" : "gRPC"), ...RATES, MEMORY]},
  queues: {rank: (row) => row.depth, columns: [
    text("Client", (row) => row.client), text("Device", (row) => row.device),
    figure("Priority", (row) => String(row.priority ?? "\u2013")), figure("Depth", (row) => count(row.depth)),
    text("State", (row) => [row.state, row.head].filter(Boolean).join(": ")),
    figure("Age", (row) => time(row.age_seconds))]},
};

function drawTable(list, overview) {
  const {rank, most = ROWS} = TABLES[list];
  const rows = overview[list].toSorted((one, other) => rank(other) - rank(one)).slice(0, most);
  const columns = TABLES[list].columns.filter(({needs}) => !needs || rows.some(needs));
  const all = overview[list].length + (overview.left_out[list] ?? 0);
  const note = rows.length < all ? `the busiest ${rows.length} of ${all}` : String(all || "none");
  const section = make("section", "", make("h2", "", `${capital(list)} `, make("span", "note", note)));
  section.id = list;
  if (rows.length === 0) return section;
  const drawCell = (row, {cell, className}) => {
    const element = make("td", className, cell(row));
    if (className === "text") element.title = element.textContent;
    return element;
  };
  section.append(make("table", "",
    make("thead", "", make("tr", "", ...columns.map((one) => make("th", one.className, one.title)))),
    make("tbody", "", ...rows.map((row) => make("tr", "", ...columns.map((one) => drawCell(row, one)))))));
  return section;
}

// The page

const main = document.querySelector("main");
// It lasts only as long as the page.
let token = "";
let last = null;
let samples = [];

function showState(words, well) {
  byId("state").textContent = words;
  byId("state").className = well ? "" : "bad";
}

function show(overview) {
  if (last?.uptime_seconds === overview.uptime_seconds) return;
  if (last?.uptime_seconds > overview.uptime_seconds) [last, samples] = [null, []];
  compare(last, overview);
  last = overview;
  const now = overview.uptime_seconds;
  samples = samples.filter((sample) => now - sample.time < LONGEST_SECONDS);
  samples.push({time: now, values: CHARTS.map((chart) => chart.read(overview.devices))});

  const stalled = overview.stalled_waits;
  showState((overview.ready ? "Ready" : "Not ready") + (stalled ? `; stalled waits: ${stalled}` : ""),
    overview.ready && !stalled);
  byId("about").textContent = (overview.domain && `domain ${overview.domain}, `) + `up ${time(now)}`;
  byId("charts").replaceChildren(...CHARTS.flatMap((chart, at) => drawChart(chart, at, samples)));
  // A redraw would take away what the reader is about to copy.
  if (!getSelection().isCollapsed) return;
  const scrolled = LISTS.map((list) => byId(list)?.scrollLeft ?? 0);
  byId("tables").replaceChildren(...LISTS.map((list) => drawTable(list, overview)));
  LISTS.forEach((list, at) => byId(list).scrollLeft = scrolled[at]);
}

function askForToken(refusal) {
  [last, samples] = [null, []];
  main.hidden = true;
  showState("Needs a token", false);
  byId("about").textContent = "";
  byId("refusal").textContent = refusal;
  byId("sign-in").hidden = false;
  byId("token").focus();
}

async function poll() {
  try {
    const headers = token ? {Authorization: `Bearer ${token}`} : {};
    const response = await fetch("status.json", {headers, signal: AbortSignal.timeout(10000)});
    const body = await response.json();
    if (response.status === 401 || response.status === 403) {
      return askForToken(token || response.status === 403 ? body.error : "");
    }
    if (!response.ok) throw new Error(body.error);
    if (body.version !== 1) throw new Error("the daemon has changed; reload this page");
    main.hidden = false;
    main.classList.remove("stale");
    show(body);
  } catch (error) {
    showState(`No answer: ${error.message}`, false);
    main.classList.add("stale");
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  token = byId("token").value.trim();
  byId("token").value = "";
  byId("sign-in").hidden = true;
  poll();
});
poll();
