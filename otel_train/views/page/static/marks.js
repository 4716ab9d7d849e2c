// The marks on the charts over the steps: pauses, restarts, hangs, failures and inspected steps.

const STRIP_PX = 32;
// With more of one kind in sight, their lines would hide the chart.
const MOST_LINES = 25;
const INSPECTED = "inspected step";

// `y` is the height in the strip, from -1 to 1, so that marks in one place do not hide each other.
function markLooks() {
  const symbols = ["diamond", "square", "triangle-down"];
  const pause = ([kind, color], at) => [kind, { color, symbol: symbols[at % 3], y: at ? 0 : 0.65, dash: "dot" }];
  return new Map([
    [INSPECTED, { color: themed("module"), symbol: "circle", y: -0.65 }],
    ...data.pauses.map(pause),
    ["restart", { color: themed("text"), symbol: "triangle-right", y: -0.65, dash: "dash" }],
    ["hang", { color: themed("grave"), symbol: "hourglass", y: 0, dash: "solid" }],
    ["failure", { color: themed("grave"), symbol: "x", y: 0.65, dash: "solid" }],
  ]);
}

function visibleMarks(kind) {
  const { marks, waterfalls } = data.steps;
  const inspected = (each, index) =>
    each.inspected && each.column !== null
      ? [{ x: sum(stepEdges(each)) / 2, tip: `step ${each.step} was inspected: click to see its modules`, index }]
      : [];
  const all = kind === INSPECTED ? waterfalls.flatMap(inspected) : marks.filter((mark) => mark.kind === kind);
  const [from, to] = visibleColumns();
  return all.filter(({ x }) => x >= from - 0.5 && x <= to + 0.5);
}

function markTraces(chart) {
  const [from, to] = visibleColumns();
  // Plotly has no tip for a point on the very edge.
  const inset = (5 * (to - from + 1)) / (plotWidth() - MARGIN.l - MARGIN.r);
  return [...markLooks()].flatMap(([name, { color, symbol, y }]) => {
    const marks = name === INSPECTED && chart !== "phases" ? [] : visibleMarks(name);
    const trace = {
      name,
      yaxis: "y2",
      x: marks.map(({ x }) => Math.max(from - 0.5 + inset, Math.min(to + 0.5 - inset, x))),
      y: marks.map(() => y),
      customdata: marks.map(({ index }) => index ?? -1),
      mode: "markers",
      marker: { color, symbol, size: color === themed("grave") ? 11 : 8 },
      cliponaxis: false,
      hovertext: marks.map(({ tip }) => tip),
      hoverinfo: "text",
    };
    return marks.length ? [trace] : [];
  });
}

function markLines() {
  return [...markLooks()].flatMap(([kind, { color, dash }]) => {
    const marks = dash ? visibleMarks(kind) : [];
    const line = ({ x }) => ({ type: "line", yref: "y domain", y0: 0, y1: 1, x0: x, x1: x, line: { color, dash, width: 1.5 } });
    return marks.length <= MOST_LINES ? marks.map(line) : [];
  });
}
