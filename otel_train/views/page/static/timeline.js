// What the charts over the steps share, and the first two: the phases and the heat map.

const timelineCharts = () =>
  ["phases", "heatmap", "loss", "throughput", "memory"].map(element).filter(Boolean);
const DOUBLE_CLICK_MS = 500;

const ofLaunch = (launch) => (data.resumed ? ` of launch ${launch}` : "");
const stepRange = (first, last) => (first === last ? `step ${first}` : `steps ${first} to ${last}`);
const stepsOf = ({ first, last, launch }) => stepRange(first, last) + ofLaunch(launch);
const visibleColumns = () => selection.zoom ?? [0, data.steps.columns.length - 1];

function stepAxis() {
  const { columns } = data.steps;
  const [from, to] = visibleColumns();
  const labelPx = 24 + 8 * String(columns[to].first).length;
  const every = stride(to - from + 1, Math.max(2, Math.min(14, (plotWidth() - MARGIN.l - MARGIN.r) / labelPx)));
  const single = columns.every(({ first, last }) => first === last);
  const visible = columns.map((_, x) => x).slice(from, to + 1);
  const round = visible.filter((x) => (single ? columns[x].first : x - from) % every === 0);
  // Steps can jump or go back, and then round numbers may be missing or side by side.
  const apart = round.filter((x, at) => !at || x - round[at - 1] >= every * 0.7);
  const tickvals = apart.length ? apart : visible.filter((x) => (x - from) % every === 0);
  return axis({
    tickvals,
    ticktext: tickvals.map((x) => String(columns[x].first)),
    tickangle: 0,
    range: [from - 0.5, to + 0.5],
    title: { text: "step", standoff: 4 },
    showgrid: false,
  });
}

// The first visible column of each launch.
function launchStarts() {
  const { columns } = data.steps;
  const [from, to] = visibleColumns();
  const starts = (x) => x >= from && x <= to && (x === from || columns[x].launch !== columns[x - 1].launch);
  return data.resumed ? columns.map((_, x) => x).filter(starts) : [];
}

// A step that was set aside lies between two columns.
function stepEdges({ column, step }) {
  return step > data.steps.columns[column].last ? [column + 0.5, column + 0.5] : [column - 0.5, column + 0.5];
}

function timelineShapes() {
  if (selection.waterfall.column === null) return markLines();
  const [x0, x1] = stepEdges(selection.waterfall);
  const line = { color: themed("faint"), width: 1 };
  return [...markLines(), { type: x0 === x1 ? "line" : "rect", yref: "paper", y0: 0, y1: 1, x0, x1, line }];
}

// Of labels that would overlap, keeps the earlier in the list.
function spacedOut(labels, leastPx) {
  const [from, to] = visibleColumns();
  const least = (leastPx * (to - from + 1)) / (plotWidth() - MARGIN.l - MARGIN.r);
  const kept = [];
  for (const label of labels) {
    if (kept.every(({ x }) => Math.abs(x - label.x) >= least)) kept.push(label);
  }
  return kept;
}

function launchLabels() {
  const [from, to] = visibleColumns();
  const lastFit = to + 0.5 - (54 * (to - from + 1)) / (plotWidth() - MARGIN.l - MARGIN.r);
  const labels = launchStarts().map((x) => ({
    text: `launch ${data.steps.columns[x].launch}`,
    x: Math.min(x - 0.5, lastFit),
    xanchor: "left",
    yref: "paper",
    y: 1,
    yanchor: "bottom",
    showarrow: false,
  }));
  return spacedOut(labels.reverse(), 54).reverse();
}

// The marks get a strip of their own above the plot.
function plotOverSteps(id, traces, legend, height, { yaxis, annotations = [], ...more }) {
  const marks = markTraces(id);
  const stripPx = marks.length ? STRIP_PX : 0;
  const split = 1 - stripPx / (height + stripPx - MARGIN.t - MARGIN.b);
  const shared = {
    xaxis: stepAxis(),
    yaxis: axis({ fixedrange: true, ticklabelstandoff: 4, domain: [0, split], ...yaxis }),
    ...(stripPx && { yaxis2: { domain: [split, 1], range: [-1, 1], fixedrange: true, visible: false } }),
    shapes: timelineShapes(),
    annotations: [...launchLabels(), ...annotations],
  };
  const symbols = marks.map(({ name, marker }) => ({ name, colour: marker.color, shape: marker.symbol }));
  drawLegend(id, [...legend, ...symbols]);
  return Plotly.react(id, [...traces, ...marks], layout(height + stripPx, { ...shared, ...more }), CONFIG);
}

// Named stalls, which a column's mean can hide, and the columns that are cut off at the top.
function peaks(totals, top) {
  const { columns, waterfalls } = data.steps;
  const found = new Map();
  for (const { step, ms } of data.stalls) {
    const its = longest(waterfalls.filter((each) => each.step === step && each.column !== null));
    if (its && !found.has(its.column)) {
      const tip = `step ${step}${ofLaunch(its.launch)}<br>a stall of ${duration(ms)}`;
      found.set(its.column, { x: its.column, text: `+${duration(ms)}`, tip });
    }
  }
  totals.forEach((ms, x) => {
    if (ms > top && !found.has(x)) {
      found.set(x, { x, text: duration(ms), tip: `${stepsOf(columns[x])}<br>${duration(ms)}` });
    }
  });
  const [from, to] = visibleColumns();
  return [...found.values()].filter(({ x }) => x >= from && x <= to);
}

function drawPhases() {
  const { columns, phases, stepMs } = data.steps;
  const totals = columns.map((column) => sum(column.phases));
  const [from, to] = visibleColumns();
  const sorted = totals.slice(from, to + 1).sort((a, b) => b - a);
  const baselineMs = data.baseline ? sum(Object.values(data.baseline)) : 0;
  // One long stall would flatten every other step.
  const highest = Math.min(sorted[0], 3 * sorted[Math.min(sorted.length - 1, Math.ceil(sorted.length / 10))]);
  const top = 1.08 * Math.max(highest, baselineMs) || 1;
  const { size, suffix } = timeUnit(top);
  const traces = phases
    .map((name, at) => ({
      type: "bar",
      name,
      y: columns.map((column) => column.phases[at] / size),
      hovertext: columns.map((c) => `${stepsOf(c)}<br>${name}: ${duration(c.phases[at] ?? 0)}`),
      hoverinfo: "text",
      marker: { color: COLOURS.get(name), line: { width: 0 } },
    }))
    .filter((trace) => trace.y.some((value) => value * size > stepMs / 200));
  const legend = legendOf(traces);

  if (baselineMs) {
    const y = baselineMs / size;
    const line = { color: themed("text"), width: 2, dash: "dot" };
    traces.push({ name: "baseline", x: [-0.5, columns.length - 0.5], y: [y, y], mode: "lines", line, hoverinfo: "skip" });
    legend.push({ name: `baseline's mean step, ${duration(baselineMs)}`, colour: line.color, shape: "dashed" });
  }
  const marks = peaks(totals, top);
  const color = themed("grave");
  if (marks.length) {
    traces.push({
      name: "peaks",
      x: marks.map(({ x }) => x),
      y: marks.map(() => (0.97 * top) / size),
      mode: "markers",
      marker: { symbol: "triangle-up", size: 12, color, line: { color: themed("paper"), width: 1 } },
      cliponaxis: false,
      hovertext: marks.map(({ tip }) => tip),
      hoverinfo: "text",
    });
    legend.push({ name: "a stall, or longer than the axis", colour: color, shape: "peak" });
  }
  const annotations = spacedOut(marks, 130).map(({ x, text }) => {
    const side = x > (from + to) / 2 ? { xanchor: "right", xshift: -8 } : { xanchor: "left", xshift: 8 };
    const look = { showarrow: false, font: { color }, bgcolor: themed("paper") };
    return { x, text, yref: "y domain", y: 1, yanchor: "top", ...side, ...look };
  });
  const yaxis = { range: [0, top / size], ticksuffix: suffix };
  return plotOverSteps("phases", traces, legend, 240, { barmode: "stack", bargap: 0, yaxis, annotations });
}

// Hatches the cells that lack a rank's data, as an empty cell would look like a healthy one.
function absentTrace(rows) {
  const { columns } = data.steps;
  const bars = { base: [], x: [], y: [] };
  for (const row of rows) {
    const lacks = (x) => columns[x] && (columns[x].heat[row] === null || columns[x].absent?.[row] > 0);
    columns.forEach((_, x) => {
      if (lacks(x) && lacks(x - 1)) bars.x[bars.x.length - 1] += 1;
      else if (lacks(x)) Object.entries({ base: x - 0.5, x: 1, y: row }).forEach(([key, value]) => bars[key].push(value));
    });
  }
  const pattern = { shape: "/", size: 6, solidity: 0.35, fgcolor: themed("faint"), fgopacity: 1, bgcolor: "rgba(0,0,0,0)" };
  const marker = { pattern, line: { width: 0 } };
  return { type: "bar", orientation: "h", name: "no data", width: 1, marker, hoverinfo: "skip", ...bars };
}

function drawHeatmap() {
  const { columns, ranks, ranksPerRow, stepMs } = data.steps;
  const rows = columns[0].heat.map((_, row) => row);
  const values = columns.flatMap((column) => column.heat).filter((ms) => ms !== null);
  values.sort((a, b) => b - a);
  // One spike must not wash out a rank that is slow throughout, nor noise look like a finding.
  const top = Math.max(values[Math.floor(columns.length / 4)] ?? 0, stepMs / 4);
  const trace = {
    type: "heatmap",
    z: rows.map((row) => columns.map((column) => column.heat[row])),
    text: rows.map((row) =>
      columns.map((column) => {
        const ms = column.heat[row];
        const value = ms === null ? "no data" : `${ms < 0 ? "" : "+"}${duration(ms)}`;
        const absent = ms !== null && column.absent?.[row] ? `<br>no data of ${column.absent[row]} of this row's ranks` : "";
        return `rank ${column.who[row]}, ${stepsOf(column)}<br>${value}${absent}`;
      }),
    ),
    hoverinfo: "text",
    zmin: 0,
    zmax: top,
    colorscale: [0, 0.3, 0.65, 1].map((at, n) => [at, themed(`heat-${n}`)]),
    showscale: false,
    ygap: rows.length <= 32 ? 1 : 0,
  };
  const plotPx = Math.min(400, Math.max(72, 24 * rows.length));
  const annotations = [];
  const isFree = (y) => annotations.every((label) => (Math.abs(label.y - y) * plotPx) / rows.length >= 13);
  for (const rank of data.stragglers) {
    const y = Math.floor(ranks.indexOf(rank) / ranksPerRow);
    const font = { color: themed("grave"), size: 11, weight: 700 };
    const place = { xref: "paper", x: 0, xanchor: "right", y, showarrow: false };
    if (isFree(y)) annotations.push({ text: `rank ${rank}`, font, ...place });
  }
  const every = stride(rows.length, 16);
  const tickvals = rows.filter((row) => row % every === 0 && isFree(row));
  const yaxis = {
    tickvals,
    ticktext: tickvals.map((row) => `rank ${ranks[row * ranksPerRow]}`),
    tickfont: { size: 11 },
    range: [rows.length - 0.5, -0.5],
    showgrid: false,
  };
  const absent = [absentTrace(rows)].filter(({ x }) => x.length);
  const legend = [
    { name: `0 to ${duration(top)} or more`, shape: "heat" },
    ...absent.map(({ name }) => ({ name, colour: themed("faint"), shape: "hatched" })),
  ];
  return plotOverSteps("heatmap", [trace, ...absent], legend, MARGIN.t + MARGIN.b + plotPx, { yaxis, annotations });
}

function drawTimeline() {
  for (const button of document.querySelectorAll("h2 .unzoom")) button.disabled = selection.zoom === null;
  const curves = Object.entries(data.steps.curves).map(([chart, lines]) => drawCurves(chart, lines));
  return Promise.all([drawPhases(), data.alone || drawHeatmap(), ...curves]);
}

const markOpenStep = () =>
  Promise.all(timelineCharts().map((chart) => Plotly.relayout(chart, { shapes: timelineShapes() })));

// Returns the columns of a range on the axis, or null for all of them.
function columnsOf(range) {
  const last = data.steps.columns.length - 1;
  const zoom = range?.map((x) => Math.max(0, Math.min(last, Math.round(x))));
  return zoom && (zoom[0] > 0 || zoom[1] < last) ? zoom : null;
}

// `open` gets the step that was clicked and, from the heat map, the rank.
function listenToTimeline(open) {
  let pending;
  let isDouble = false;
  for (const chart of timelineCharts()) {
    const pressed = ({ detail }) => {
      clearTimeout(pending);
      isDouble = detail > 1;
    };
    chart.addEventListener("mousedown", pressed, { capture: true });
    chart.on("plotly_click", ({ points: [{ x, y, data: trace, customdata }] }) => {
      if (isDouble) return;
      const column = Math.min(data.steps.columns.length - 1, Math.round(x));
      const rank = trace.type === "heatmap" ? data.steps.columns[column].who[Math.round(y)] : undefined;
      const waterfall = data.steps.waterfalls[customdata] ?? openedBy(column);
      // While zoomed in, a click may be the first of the two that zoom out.
      pending = setTimeout(() => open(waterfall, rank), selection.zoom ? DOUBLE_CLICK_MS : 0);
    });
    listenToZoom(chart, (range) => select({ zoom: columnsOf(range), view: selection.view }));
  }
  for (const button of document.querySelectorAll("h2 .unzoom")) {
    button.onclick = () => select({ zoom: null, view: selection.view });
  }
}
