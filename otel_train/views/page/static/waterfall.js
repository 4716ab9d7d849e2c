// One step, with a row for each rank.

const USER_SPANS = "your spans";
const MODULES = "modules";
const HANG = "hang";
// Where a row's two lanes are, and how thick. The lower has the spans that are no phases.
const LANES = { alone: { y: 0, width: 0.8 }, upper: { y: -0.11, width: 0.58 }, lower: { y: 0.3, width: 0.2 } };

const isModule = ({ name }) => /^(module|hook) /.test(name);
const unpack = (text, Type) =>
  new Type(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer);
const longest = (waterfalls) => waterfalls.reduce((a, b) => (b.tickMs > a.tickMs ? b : a), waterfalls[0]);

// Reads a float16 that is not negative. Few browsers have Float16Array.
function half(bits) {
  const [exponent, fraction] = [bits >> 10, (bits & 1023) / 1024];
  return exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14;
}

// Returns the spans of each of `rows`, and its milliseconds by phase in the table of steps.
function unpackRows(waterfall, rows) {
  const [counts, starts, ends, seconds] = ["counts", "starts", "ends", "seconds"].map((key) =>
    unpack(waterfall[key], Uint16Array),
  );
  const codes = unpack(waterfall.codes, Uint8Array);
  const { phases, tickMs } = waterfall;
  return rows.map((row) => {
    const first = sum(counts.subarray(0, row));
    const spans = Array.from({ length: counts[row] }, (_, n) => {
      const name = data.steps.spanNames[waterfall.names[codes[first + n]]];
      const isFrame = name === "iteration";
      return { name: isFrame ? "other" : name, isFrame, start: starts[first + n] * tickMs, end: ends[first + n] * tickMs };
    });
    const table = new Map(phases.map((name, at) => [name, 1000 * half(seconds[row * phases.length + at])]));
    return { spans, table };
  });
}

// Cuts spans into pieces that do not overlap, each of the innermost span. Bars that lay on top of
// each other would leave it to chance which one the tip names.
function visiblePieces(spans) {
  const names = [...COLOURS.keys()];
  const depth = (span) => (span.isFrame ? -2 : names.indexOf(span.name));
  const sorted = [...spans].sort((a, b) => a.start - b.start || b.end - a.end || depth(a) - depth(b));
  const pieces = [];
  const open = [];
  let now = 0;
  for (const next of [...sorted, { start: Infinity }]) {
    while (open.length && now < next.start) {
      const span = open.at(-1);
      const end = Math.min(span.end, next.start);
      if (end > now) pieces.push({ span, start: now, end });
      now = Math.max(now, end);
      if (span.end <= next.start) open.pop();
    }
    now = next.start;
    open.push(next);
  }
  return pieces;
}

// A step's phase has the table's number: all of it in this step, without the phases inside it.
function tipsOf(pieces, table) {
  const drawn = new Map();
  for (const { span, start, end } of pieces) drawn.set(span.name, [...(drawn.get(span.name) ?? []), end - start]);
  const totals = new Map([...drawn].map(([name, parts]) => [name, table.get(name) || sum(parts)]));
  return pieces.map(({ span: { name, start, end }, ...piece }) => {
    if (!data.steps.phases.includes(name)) return `${asText(name)}: ${duration(end - start)}`;
    const [whole, part] = [totals.get(name), piece.end - piece.start].map(duration);
    return `${name}: ${whole}${drawn.get(name).length > 1 && part !== whole ? `<br>this part: ${part}` : ""}`;
  });
}

function waterfallTraces(unpacked, ranks, rows, size) {
  const colours = [...COLOURS, [HANG, themed("grave")], [USER_SPANS, themed("own-span")], [MODULES, themed("module")]];
  const traces = new Map(
    colours.map(([name, color]) => {
      const bars = { base: [], x: [], y: [], width: [], hovertext: [] };
      const marker = { color, line: { width: name === MODULES ? 1 : 0, color: themed("paper") } };
      return [name, { type: "bar", orientation: "h", name, hoverinfo: "text", marker, ...bars }];
    }),
  );
  const isPhase = ({ name }) => COLOURS.has(name);
  const twoLanes = unpacked.some(({ spans }) => !spans.every(isPhase));
  unpacked.forEach(({ spans, table }, place) => {
    const lanes = [
      [twoLanes ? LANES.upper : LANES.alone, spans.filter(isPhase)],
      [LANES.lower, spans.filter((span) => !isPhase(span))],
    ];
    for (const [lane, its] of lanes) {
      const pieces = visiblePieces(its);
      const tips = tipsOf(pieces, table);
      pieces.forEach(({ span, start, end }, at) => {
        const trace = traces.get(span.name) ?? traces.get(isModule(span) ? MODULES : USER_SPANS);
        trace.base.push(start / size);
        trace.x.push((end - start) / size);
        trace.y.push(place + lane.y);
        trace.width.push(lane.width);
        trace.hovertext.push((data.alone ? "" : `rank ${ranks[rows[place]]}<br>`) + tips[at]);
      });
    }
  });
  return [...traces.values()].filter((trace) => trace.x.length);
}

// `rows` are places in `ranks`. The row of `chosenRank` is marked. `ms` is the part to show, or null.
function drawWaterfall(waterfall, ranks, rows, chosenRank, ms) {
  const { size, suffix } = timeUnit(waterfall.tickMs * 65535);
  const unpacked = unpackRows(waterfall, rows);
  const traces = waterfallTraces(unpacked, ranks, rows, size);
  const range = (ms ?? [0, 1.01 * waterfall.tickMs * 65535]).map((each) => each / size);
  const empty = { text: "no data", xref: "paper", x: 0, xanchor: "left", showarrow: false, font: { color: themed("faint") } };
  const chosen = rows.findIndex((row) => ranks[row] === chosenRank);
  const color = themed("link");
  const box = { type: "rect", xref: "paper", x0: 0, x1: 1, y0: chosen - 0.5, y1: chosen + 0.5, line: { color, width: 2 } };
  const label = (row, place) =>
    place === chosen ? `<span style="color:${color};font-weight:700">rank ${ranks[row]}</span>` : `rank ${ranks[row]}`;
  const more = {
    barmode: "overlay",
    margin: { ...MARGIN, l: data.alone ? 16 : MARGIN.l, t: 26, b: 6 },
    xaxis: axis({ side: "top", ticksuffix: suffix, tickangle: 0, range, visible: traces.length > 0 }),
    yaxis: axis({
      visible: !data.alone,
      tickvals: rows.map((_, place) => place),
      ticktext: rows.map(label),
      range: [rows.length - 0.5, -0.5],
      ticklabelstandoff: 3,
      fixedrange: true,
      showgrid: false,
      tickfont: { size: 11 },
    }),
    shapes: chosen < 0 ? [] : [box],
    annotations: unpacked.flatMap(({ spans }, y) => (spans.length ? [] : [{ ...empty, y }])),
  };
  const height = 32 + Math.max(56, rows.length * (rows.length > 16 ? 15 : 26));
  drawLegend("waterfall", legendOf(traces));
  const nested = [chosen, ...rows.keys()].find((place) => unpacked[place]?.spans.some(isModule));
  return Promise.all([
    Plotly.react("waterfall", traces, layout(height, more), CONFIG),
    drawModules(unpacked[nested]?.spans.filter(isModule) ?? [], ranks[rows[nested]], size, range, more.margin),
  ]);
}
