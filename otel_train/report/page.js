// Draws the charts of page.html from the data that charts.py prepared.
"use strict";

const element = (id) => document.getElementById(id);
const data = JSON.parse(element("data").textContent);

const COLOURS = data.colours;
const USER_SPAN = "your spans";
// The browser takes many seconds to draw the bars of a thousand ranks at once.
const RANKS_PER_PAGE = 32;
const CONFIG = { responsive: true, displayModeBar: false };

// Plotly reads a few HTML tags in its labels.
const asText = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const duration = (ms) =>
  Math.abs(ms) >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${+ms.toPrecision(3)} ms`;
const unpack = (text, Type) =>
  new Type(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer);

function layout(height, more) {
  return {
    height,
    margin: { l: 76, r: 180, t: 10, b: 40, autoexpand: false },
    font: { family: "system-ui, sans-serif", size: 12, color: "#1f2933" },
    legend: { x: 1.01, y: 1, yanchor: "top", traceorder: "normal" },
    ...more,
  };
}

function ticks(labels, most) {
  const power = 10 ** Math.max(0, Math.floor(Math.log10(labels.length / most)));
  const every = [1, 2, 5, 10].map((n) => n * power).find((n) => n * most >= labels.length);
  const tickvals = labels.map((_, index) => index).filter((index) => index % every === 0);
  return { tickvals, ticktext: tickvals.map((index) => labels[index]), zeroline: false };
}

function stepsOf(column) {
  const steps =
    column.first === column.last ? `step ${column.first}` : `steps ${column.first}-${column.last}`;
  return column.launch ? `${steps} of launch ${column.launch}` : steps;
}

function stepAxis({ columns }) {
  return {
    ...ticks(columns.map((column) => String(column.first)), 12),
    range: [-0.5, columns.length - 0.5],
    title: { text: "step", standoff: 4 },
    showgrid: false,
  };
}

function launchLines({ columns }) {
  return columns.flatMap((column, x) =>
    x && column.launch !== columns[x - 1].launch
      ? [{ type: "line", x0: x - 0.5, x1: x - 0.5, yref: "paper", y0: 0, y1: 1, line: { dash: "dot" } }]
      : [],
  );
}

function drawPhases(steps) {
  const traces = steps.phases
    .map((name, index) => ({
      type: "bar",
      name,
      y: steps.columns.map((column) => column.phases[index]),
      hovertext: steps.columns.map((c) => `${stepsOf(c)}<br>${name}: ${duration(c.phases[index])}`),
      hoverinfo: "text",
      marker: { color: COLOURS[name] },
    }))
    .filter((trace) => trace.y.some((ms) => ms > steps.stepMs / 50));
  const totals = steps.columns.map((column) => column.phases.reduce((sum, ms) => sum + ms));
  totals.sort((a, b) => b - a);
  // One long stall would flatten every other step.
  const top = 1.05 * Math.min(totals[0], 3 * totals[Math.floor(totals.length / 10)]);
  const more = {
    barmode: "stack",
    bargap: 0,
    showlegend: true,
    xaxis: stepAxis(steps),
    yaxis: { title: { text: "ms" }, range: [0, top], fixedrange: true },
    shapes: launchLines(steps),
  };
  return Plotly.newPlot("phases", traces, layout(230, more), CONFIG);
}

function drawHeatmap(steps) {
  const { columns, ranks, ranksPerRow } = steps;
  const rows = columns[0].heat.map((_, row) => row);
  const values = columns.flatMap((column) => column.heat).filter((ms) => ms !== null);
  values.sort((a, b) => b - a);
  // One spike must not wash out a rank that is slow throughout, nor noise look like a finding.
  const top = Math.max(values[Math.floor(columns.length / 4)] ?? 0, steps.stepMs / 4);
  const trace = {
    type: "heatmap",
    z: rows.map((row) => columns.map((column) => column.heat[row])),
    text: rows.map((row) =>
      columns.map((column) => {
        const ms = column.heat[row];
        const value = ms === null ? "no data" : `${ms < 0 ? "" : "+"}${duration(ms)}`;
        return `rank ${column.who[row]}, ${stepsOf(column)}<br>${value}`;
      }),
    ),
    hoverinfo: "text",
    zmin: 0,
    zmax: top,
    colorscale: [[0, "#eef2f6"], [0.3, "#fdd9a0"], [0.65, "#ef7548"], [1, "#a50f15"]],
    colorbar: { title: { text: "ms" }, thickness: 12, x: 1.09, outlinewidth: 0, ypad: 0 },
    ygap: rows.length <= 32 ? 1 : 0,
  };
  const more = {
    xaxis: stepAxis(steps),
    yaxis: {
      ...ticks(rows.map((row) => String(ranks[row * ranksPerRow])), 16),
      title: { text: "rank" },
      autorange: "reversed",
      showgrid: false,
    },
    shapes: launchLines(steps),
    annotations: stragglerLabels(steps),
  };
  const height = 50 + Math.min(400, Math.max(90, 24 * rows.length));
  return Plotly.newPlot("heatmap", [trace], layout(height, more), CONFIG);
}

function stragglerLabels({ ranks, ranksPerRow }) {
  const labels = [];
  const apart = Math.ceil(ranks.length / ranksPerRow) / 32;
  for (const { rank } of data.stragglers) {
    const y = Math.floor(ranks.indexOf(rank) / ranksPerRow);
    if (labels.every((label) => Math.abs(label.y - y) > apart)) {
      const font = { color: "#c62828" };
      labels.push({ text: `rank ${rank}`, xref: "paper", x: 1, xanchor: "left", y, showarrow: false, font });
    }
  }
  return labels;
}

function waterfallTraces(waterfall, spanNames, ranks, rows) {
  const counts = unpack(waterfall.counts, Uint16Array);
  const codes = unpack(waterfall.codes, Uint8Array);
  const starts = unpack(waterfall.starts, Uint16Array);
  const lengths = unpack(waterfall.lengths, Uint16Array);
  const traces = new Map(
    [...Object.keys(COLOURS), USER_SPAN].map((name) => [
      name,
      {
        type: "bar",
        orientation: "h",
        name,
        base: [],
        x: [],
        y: [],
        hovertext: [],
        hoverinfo: "text",
        width: name === USER_SPAN ? 0.25 : 0.8,
        marker: { color: COLOURS[name] ?? "#1f2933" },
      },
    ]),
  );
  const places = new Map(rows.map((row, place) => [row, place]));
  let bar = 0;
  counts.forEach((count, row) => {
    for (const end = bar + count; bar < end; bar++) {
      if (!places.has(row)) continue;
      const name = spanNames[codes[bar]];
      const trace = traces.get(name === "iteration" ? "other" : name) ?? traces.get(USER_SPAN);
      const ms = lengths[bar] * waterfall.tickMs;
      trace.base.push(starts[bar] * waterfall.tickMs);
      trace.x.push(ms);
      trace.y.push(places.get(row));
      trace.hovertext.push(`rank ${ranks[row]}<br>${asText(name)}: ${duration(ms)}`);
    }
  });
  return [...traces.values()].filter((trace) => trace.x.length);
}

function offerPages(ranks, chosen) {
  const options = Array.from({ length: Math.ceil(ranks / RANKS_PER_PAGE) }, (_, page) => {
    const [first, last] = [page * RANKS_PER_PAGE + 1, Math.min(ranks, (page + 1) * RANKS_PER_PAGE)];
    return new Option(`slowest ${first} to ${last} of ${ranks}`, page, false, page === chosen);
  });
  element("page").replaceChildren(...options);
  element("page").hidden = options.length < 2;
}

let opened = 0;

function openStep(steps, index, page = 0) {
  opened = Math.max(0, Math.min(steps.columns.length - 1, index));
  const column = steps.columns[opened];
  const { waterfall } = column;
  const ranks = steps.launchRanks[(column.launch ?? 1) - 1];
  const many = ranks.length > RANKS_PER_PAGE;
  const order = many ? [...unpack(waterfall.order, Uint32Array)] : ranks.map((_, row) => row);
  const rows = order.slice(page * RANKS_PER_PAGE, (page + 1) * RANKS_PER_PAGE);

  offerPages(ranks.length, page);
  element("waterfall-title").textContent = `Step ${waterfall.step}${data.alone ? "" : ", all ranks"}`;
  element("waterfall-hint").textContent = [
    "Each rank from the start of its own iteration.",
    many ? "The slowest come first." : "",
    column.first === column.last ? "" : `This is ${waterfall.pooled ? "one" : "the most uneven"} of ${stepsOf(column)}.`,
    waterfall.fromTable ? "Where its spans were not kept, the phases are laid end to end." : "",
    waterfall.shortened ? "The shortest spans are left out." : "",
  ].join(" ");
  const marker = { type: "rect", x0: opened - 0.5, x1: opened + 0.5, yref: "paper", y0: 0, y1: 1 };
  Plotly.relayout("heatmap", { shapes: [...launchLines(steps), { ...marker, line: { width: 1 } }] });

  const height = 36 + Math.max(130, rows.length * (rows.length > 16 ? 14 : 22));
  const more = {
    barmode: "overlay",
    hovermode: "closest",
    showlegend: true,
    margin: { l: 76, r: 180, t: 26, b: 10, autoexpand: false },
    xaxis: { side: "top", ticksuffix: " ms", rangemode: "tozero" },
    yaxis: {
      ...ticks(rows.map((row) => `rank ${ranks[row]}`), rows.length),
      range: [rows.length - 0.5, -0.5],
      ticklabelstandoff: 4,
      fixedrange: true,
      showgrid: false,
      tickfont: { size: rows.length > 16 ? 10 : 12 },
    },
  };
  element("waterfall").style.height = `${height}px`;
  const traces = waterfallTraces(waterfall, steps.spanNames, ranks, rows);
  return Plotly.react("waterfall", traces, layout(height, more), CONFIG);
}

// A typical step of the worst straggler; without one, the most uneven step.
function firstToOpen({ columns }) {
  const [worst] = data.stragglers;
  const peaks = columns.map((column) => Math.max(...column.heat));
  const byPeak = columns.map((_, index) => index).sort((a, b) => peaks[a] - peaks[b]);
  const blamed = byPeak.filter((index) => {
    const { who, heat, first, last } = columns[index];
    const during = worst && last >= worst.first_step && first <= worst.last_step;
    const marked = during && peaks[index] > 500 * worst.excess_seconds_per_step;
    return marked && who[heat.indexOf(peaks[index])] === worst.rank;
  });
  return blamed[blamed.length >> 1] ?? byPeak.at(-1);
}

function drawGoodput(parts) {
  const trace = {
    type: "bar",
    orientation: "h",
    y: parts.map((part) => part.label),
    x: parts.map((part) => part.seconds),
    text: parts.map((part) => part.text),
    textposition: "outside",
    cliponaxis: false,
    hoverinfo: "skip",
    marker: { color: parts.map((part) => (part.cause === "useful" ? "#2e7d32" : "#c0654e")) },
  };
  const more = {
    margin: { l: 160, r: 180, t: 6, b: 6 },
    xaxis: { visible: false, fixedrange: true },
    yaxis: { autorange: "reversed", fixedrange: true, ticksuffix: " " },
  };
  return Plotly.newPlot("goodput", [trace], layout(12 + 24 * parts.length, more), CONFIG);
}

async function draw() {
  const { steps, goodput } = data;
  if (steps) {
    for (const chart of [await drawPhases(steps), await drawHeatmap(steps)]) {
      chart.on("plotly_click", async ({ points }) => {
        await openStep(steps, Math.round(points[0].x));
        element("waterfall").scrollIntoView({ block: "nearest", behavior: "smooth" });
      });
    }
    element("earlier").onclick = () => openStep(steps, opened - 1);
    element("later").onclick = () => openStep(steps, opened + 1);
    element("page").onchange = ({ target }) => openStep(steps, opened, +target.value);
    await openStep(steps, firstToOpen(steps));
  }
  if (goodput.length) await drawGoodput(goodput);
  document.body.dataset.drawn = "true";
}

draw();
