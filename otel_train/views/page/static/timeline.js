// The charts over the steps: phases, heat map, loss, throughput and memory. They zoom together.

const timeline = { zoom: null, marked: null };
const timelineCharts = () =>
  ["phases", "heatmap", "loss", "throughput", "memory"].map(element).filter(Boolean);
// A double click is ours to handle, as it must not also count as a click.
const TIMELINE_CONFIG = { ...CONFIG, doubleClick: false, showAxisDragHandles: false };
const DOUBLE_CLICK_MS = 500;

const ofLaunch = (launch) => (data.resumed ? ` of launch ${launch}` : "");
const stepRange = (first, last) => (first === last ? `step ${first}` : `steps ${first} to ${last}`);
const stepsOf = ({ first, last, launch }) => stepRange(first, last) + ofLaunch(launch);
const visibleColumns = () => timeline.zoom ?? [0, data.steps.columns.length - 1];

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

function timelineShapes() {
  const tall = { yref: "paper", y0: 0, y1: 1 };
  const color = themed("text");
  const lines = launchStarts()
    .slice(1)
    .map((x) => ({ ...tall, type: "line", x0: x - 0.5, x1: x - 0.5, line: { color, dash: "dot" } }));
  const x = timeline.marked;
  const box = { ...tall, type: "rect", x0: x - 0.5, x1: x + 0.5, line: { color: themed("faint"), width: 1 } };
  return x === null ? lines : [...lines, box];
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

function plotOverSteps(id, traces, height, { yaxis, annotations = [], ...more }) {
  const shared = {
    xaxis: stepAxis(),
    yaxis: axis({ fixedrange: true, ticklabelstandoff: 4, ...yaxis }),
    shapes: timelineShapes(),
    annotations: [...launchLabels(), ...annotations],
  };
  return Plotly.react(id, traces, layout(height, { ...shared, ...more }), TIMELINE_CONFIG);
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
    return { x, text, yref: "paper", y: 1, yanchor: "top", ...side, ...look };
  });
  drawLegend("phases", legend);
  const yaxis = { range: [0, top / size], ticksuffix: suffix };
  return plotOverSteps("phases", traces, 240, { barmode: "stack", bargap: 0, yaxis, annotations });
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
        return `rank ${column.who[row]}, ${stepsOf(column)}<br>${value}`;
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
  for (const { rank } of data.stragglers) {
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
  drawLegend("heatmap", [{ name: `0 to ${duration(top)} or more`, shape: "heat" }]);
  return plotOverSteps("heatmap", [trace], MARGIN.t + MARGIN.b + plotPx, { yaxis, annotations });
}

function curveUnit(chart, lines) {
  if (chart === "loss") return { size: 1, suffix: "", tip: (value) => String(+value.toPrecision(4)) };
  if (chart === "throughput") {
    const digits = (value) => (value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
    return { size: 1, suffix: "", tip: (value) => value.toLocaleString("en", digits(value)) };
  }
  const most = Math.max(...lines.flatMap((line) => line.values));
  const [size, suffix] = most >= 1e9 ? [1e9, " GB"] : [1e6, " MB"];
  return { size, suffix, tip: (value) => `${+(value / size).toPrecision(3)}${suffix}` };
}

function drawCurves(chart, lines) {
  const { columns } = data.steps;
  const { size, suffix, tip } = curveUnit(chart, lines);
  const trace = (name, values, color, dash) => {
    const x = values.map((_, at) => at).filter((at) => values[at] !== null);
    return {
      name,
      x,
      y: x.map((at) => values[at] / size),
      mode: x.length > 40 ? "lines" : "lines+markers",
      line: { color, dash, width: dash ? 1.5 : 2 },
      marker: { color, size: dash ? 3 : 5 },
      hovertext: x.map((at) => `${stepsOf(columns[at])}<br>${name}: ${tip(values[at])}`),
      hoverinfo: "text",
    };
  };
  const traces = lines.flatMap(({ name, values, baseline }, at) => {
    const color = themed(`line-${at}`);
    const before = baseline && trace(`baseline's ${name}`, baseline, lines.length > 1 ? color : themed("faint"), "dot");
    return [trace(name, values, color), before].filter(Boolean);
  });
  const legend = traces.map(({ name, line }) => ({ name, colour: line.color, shape: line.dash ? "dashed" : "line" }));
  const bad = columns.map((_, x) => x).filter((x) => chart === "loss" && columns[x].nonfinite);
  if (bad.length) {
    const marker = { symbol: "triangle-up", size: 9, color: themed("grave") };
    const highest = Math.max(...traces[0].y);
    const hovertext = bad.map((x) => `${stepsOf(columns[x])}<br>NaN or infinite`);
    traces.push({ name: "nonfinite", x: bad, y: bad.map(() => highest), mode: "markers", marker, hovertext, hoverinfo: "text" });
    legend.push({ name: "NaN or infinite", colour: marker.color, shape: "peak" });
  }
  drawLegend(chart, legend);
  const yaxis =
    chart === "loss"
      ? { exponentformat: "e" }
      : { ticksuffix: suffix, rangemode: "tozero", exponentformat: suffix ? "none" : "SI", minexponent: 5 };
  // Reversed, so that the baseline lies under this run where the two agree.
  return plotOverSteps(chart, traces.reverse(), 180, { yaxis, hoverdistance: 40 });
}

function drawTimeline() {
  element("unzoom").disabled = timeline.zoom === null;
  const curves = Object.entries(data.steps.curves).map(([chart, lines]) => drawCurves(chart, lines));
  return Promise.all([drawPhases(), data.alone || drawHeatmap(), ...curves]);
}

function markColumn(column) {
  if (column === timeline.marked) return;
  timeline.marked = column;
  for (const chart of timelineCharts()) Plotly.relayout(chart, { shapes: timelineShapes() });
}

function zoomTimeline(range) {
  const last = data.steps.columns.length - 1;
  const zoom = range?.map((x) => Math.max(0, Math.min(last, Math.round(x))));
  timeline.zoom = zoom && (zoom[0] > 0 || zoom[1] < last) ? zoom : null;
  return drawTimeline();
}

// `open` gets the column that was clicked and, from the heat map, the rank.
function listenToTimeline(open) {
  let pending;
  let isDouble = false;
  for (const chart of timelineCharts()) {
    const pressed = ({ detail }) => {
      clearTimeout(pending);
      isDouble = detail > 1;
      if (isDouble && timeline.zoom) setTimeout(() => zoomTimeline(null));
    };
    chart.addEventListener("mousedown", pressed, { capture: true });
    chart.on("plotly_click", ({ points: [{ x, y }] }) => {
      if (isDouble) return;
      const column = Math.round(x);
      const rank = chart.id === "heatmap" ? data.steps.columns[column].who[Math.round(y)] : undefined;
      // While zoomed in, a click may be the first of the two that zoom out.
      pending = setTimeout(() => open(column, rank), timeline.zoom ? DOUBLE_CLICK_MS : 0);
    });
    chart.on("plotly_relayout", (changes) => {
      if ("xaxis.range[0]" in changes) zoomTimeline([changes["xaxis.range[0]"], changes["xaxis.range[1]"]]);
    });
  }
  element("unzoom").onclick = () => zoomTimeline(null);
}
