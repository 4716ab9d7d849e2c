// The modules of one rank in an inspected step, each below the one that called it.

const CALL_ROW_PX = 20;
const LETTER_PX = 6.6;

// Gives each span its depth, and its name without its caller's.
function nestedCalls(spans) {
  const open = [];
  // Times are rounded, so a callee can be as long as its caller. The caller's name is shorter.
  const sorted = [...spans].sort((a, b) => a.start - b.start || b.end - a.end || a.name.length - b.name.length);
  return sorted.map((span) => {
    while (open.length && open.at(-1).end <= span.start) open.pop();
    const caller = `${open.at(-1)?.name}.`;
    const short = span.name.startsWith(caller) ? span.name.slice(caller.length) : span.name.replace(/^module /, "");
    open.push(span);
    return { ...span, short, depth: open.length - 1 };
  });
}

// The time axis is the waterfall's: `size` is its unit in ms, and `range` its part in sight.
function drawModules(spans, rank, size, range, margin) {
  const calls = nestedCalls(spans);
  const depth = Math.max(1, ...calls.map((call) => call.depth + 1));
  // Cut to the part in sight, so that a label stays in sight too.
  const [starts, ends] = ["start", "end"].map((key) => calls.map((call) => Math.max(range[0], Math.min(range[1], call[key] / size))));
  const lengths = ends.map((end, at) => end - starts[at]);
  const label = ({ short, start, end }, at) => {
    const room = Math.floor(((lengths[at] / (range[1] - range[0])) * (plotWidth() - margin.l - margin.r) - 6) / LETTER_PX);
    const shortened = room >= 5 ? `…${short.slice(1 - room)}` : "";
    return asText([`${short}: ${duration(end - start)}`, short].find((text) => text.length <= room) ?? shortened);
  };
  const trace = {
    type: "bar",
    orientation: "h",
    name: MODULES,
    base: starts,
    x: lengths,
    y: calls.map((call) => call.depth),
    width: 1,
    text: calls.map(label),
    textposition: "inside",
    insidetextanchor: "start",
    constraintext: "none",
    textangle: 0,
    textfont: { size: 11, color: "#14181d" },
    marker: { color: themed("module"), line: { width: 1, color: themed("paper") } },
    hovertext: calls.map(({ name, start, end }) => `${asText(name)}: ${duration(end - start)}`),
    hoverinfo: "text",
  };
  const whose = data.alone ? "The longest modules" : `The longest modules of rank ${rank}`;
  element("calls").hidden = !calls.length;
  element("calls-hint").textContent = calls.length ? `${whose}, each below its caller. Drag sideways to zoom in.` : "";
  const more = {
    barmode: "overlay",
    margin: { ...margin, t: 4, b: 4 },
    xaxis: { range: [...range], visible: false },
    yaxis: { range: [depth - 0.5, -0.5], visible: false, fixedrange: true },
  };
  return Plotly.react("calls", [trace], layout(8 + CALL_ROW_PX * depth, more), CONFIG);
}
