// The curves over the steps: loss, throughput and memory.

const MOST_MARKERS = 40;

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

const knownColumns = (values) => values.flatMap((value, x) => (value === null ? [] : [x]));

// Returns the columns to draw, with null where the line breaks: between launches, and where values
// are missing. A `sampled` line is read only now and then, so its gaps are not missing values.
function pointsOf(values, sampled) {
  const { columns } = data.steps;
  const breaks = (before, x) => columns[before].launch !== columns[x].launch || (!sampled && x - before > 1);
  return knownColumns(values).flatMap((x, at, all) => (at && breaks(all[at - 1], x) ? [null, x] : [x]));
}

// The axis fits what is in sight. Only the whole run's rates and sizes are shown from zero.
function curveRange(traces, fromZero) {
  const [from, to] = visibleColumns();
  const within = (first, last) => traces.flatMap(({ x, y }) => y.filter((_, at) => x[at] !== null && x[at] >= first && x[at] <= last));
  const values = [within(from, to), within(0, Infinity), [0, 1]].find((each) => each.length);
  const [low, high] = [fromZero ? 0 : Math.min(...values), Math.max(...values)];
  const room = Math.max(0.08 * (high - low), 0.002 * Math.abs(high)) || 1;
  return [fromZero ? 0 : low - room, high + room];
}

// Returns what to say of a loss that is known too rarely for a line, or else "".
function describeSparse({ values, sampled }) {
  const { columns, logsLoss } = data.steps;
  const missing = columns.filter(({ nonfinite }, x) => values[x] === null && !nonfinite).length;
  if (sampled || missing <= columns.length / 10) return "";
  const advice = logsLoss ? "" : " For a whole curve, call ot.log(loss=...).";
  return `The loss is known at only ${knownColumns(values).length} of the chart's ${columns.length} points.${advice}`;
}

function drawCurves(chart, lines) {
  const { columns } = data.steps;
  const { size, suffix, tip } = curveUnit(chart, lines);
  const sparse = chart === "loss" ? describeSparse(lines[0]) : "";
  const trace = (name, values, sampled, color, dash) => {
    const x = pointsOf(values, sampled);
    const dots = sparse && !sampled && !dash;
    const few = dots || x.length <= MOST_MARKERS;
    const isAlone = (at) => (x[at - 1] ?? null) === null && (x[at + 1] ?? null) === null;
    return {
      name,
      x,
      y: x.map((at) => (at === null ? null : values[at] / size)),
      mode: dots ? "markers" : few || x.some((_, at) => isAlone(at)) ? "lines+markers" : "lines",
      line: { color, dash, width: dash ? 1.5 : 2 },
      marker: { color, opacity: 1, line: { width: 0 }, size: x.map((_, at) => (few || isAlone(at) ? (dash ? 3 : 6) : 0)) },
      hovertext: x.map((at) => (at === null ? "" : `${stepsOf(columns[at])}<br>${name}: ${tip(values[at])}`)),
      hoverinfo: "text",
    };
  };
  const traces = lines.flatMap(({ name, values, baseline, sampled }, at) => {
    const color = themed(`line-${at}`);
    const before = baseline && trace(`baseline's ${name}`, baseline, sampled, lines.length > 1 ? color : themed("faint"), "dot");
    return [trace(name, values, sampled, color), before].filter(Boolean);
  });
  const legend = traces.map(({ name, line, mode }) => ({
    name,
    colour: line.color,
    shape: line.dash ? "dashed" : mode === "markers" ? "circle" : "line",
  }));
  const range = curveRange(traces, chart !== "loss" && !selection.zoom);
  const bad = columns.map((_, x) => x).filter((x) => chart === "loss" && columns[x].nonfinite);
  if (bad.length) {
    const marker = { symbol: "triangle-up", size: 9, color: themed("grave") };
    const y = bad.map(() => range[1] - 0.07 * (range[1] - range[0]));
    const hovertext = bad.map((x) => `${stepsOf(columns[x])}<br>NaN or infinite`);
    traces.push({ name: "nonfinite", x: bad, y, mode: "markers", marker, hovertext, hoverinfo: "text" });
    legend.push({ name: "NaN or infinite", colour: marker.color, shape: "peak" });
  }
  if (chart === "loss") element("loss-hint").textContent = sparse;
  const numbers = chart === "loss" ? { exponentformat: "e" } : { ticksuffix: suffix, exponentformat: suffix ? "none" : "SI", minexponent: 5 };
  // Reversed, so that the baseline lies under this run where the two agree.
  return plotOverSteps(chart, traces.reverse(), legend, 180, { yaxis: { range, ...numbers }, hoverdistance: 40 });
}
