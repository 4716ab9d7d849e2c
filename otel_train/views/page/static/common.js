// What all the charts share: the data, numbers as text, the theme, and legends.

const element = (id) => document.getElementById(id);
const data = JSON.parse(element("data").textContent);

// Every legend lists the phases in this order.
const COLOURS = new Map(data.colours);
// A double click is ours to handle, as it must not also count as a click.
const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false, showAxisDragHandles: false };
const MARGIN = { l: 70, r: 10, t: 20, b: 38, autoexpand: false };

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);
const plotWidth = () => document.body.querySelector("h1").clientWidth;

// Plotly reads a few HTML tags in its labels.
const asText = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

function make(tag, properties, style = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.style, style);
  return made;
}

// The same as wording.duration, so that tips agree with the verdict and the tables.
function duration(ms) {
  const size = Math.abs(ms);
  if (size >= 7200e3) return `${(ms / 3600e3).toFixed(1)} h`;
  if (size >= 120e3) return `${(ms / 60e3).toFixed(1)} min`;
  if (size >= 999.5) return `${(ms / 1e3).toFixed(size >= 10e3 ? 1 : 2)} s`;
  return `${ms.toFixed(size >= 99.95 || size === 0 ? 0 : size >= 1 ? 1 : 2)} ms`;
}

// The unit of an axis that reaches to `ms`.
function timeUnit(ms) {
  if (ms >= 600e3) return { suffix: " min", size: 60e3 };
  return ms >= 1000 ? { suffix: " s", size: 1000 } : { suffix: " ms", size: 1 };
}

function axis(more) {
  const colours = { gridcolor: themed("rule"), linecolor: themed("rule") };
  return { ...colours, ticks: "", zeroline: false, exponentformat: "none", separatethousands: true, ...more };
}

function layout(height, more) {
  const font = { family: "system-ui, sans-serif", size: 12, color: themed("text") };
  return {
    height,
    width: plotWidth(),
    margin: MARGIN,
    font,
    paper_bgcolor: themed("paper"),
    plot_bgcolor: themed("paper"),
    hovermode: "closest",
    hoverlabel: { bgcolor: themed("panel"), bordercolor: themed("faint"), font, align: "left" },
    showlegend: false,
    ...more,
  };
}

// Plotly's own legend takes room from the plot, and is cut off when it is taller than that.
function drawLegend(chart, entries) {
  const items = entries.map(({ name, colour, shape = "block" }) => {
    const item = make("li", { textContent: name });
    item.prepend(make("i", { className: shape }, { color: colour }));
    return item;
  });
  element(`${chart}-legend`).replaceChildren(...items);
}

const legendOf = (traces) => traces.map(({ name, marker }) => ({ name, colour: marker.color }));

// Returns every how many of `count` labels to show, if there is room for `most`.
function stride(count, most) {
  const power = 10 ** Math.max(0, Math.floor(Math.log10(count / most)));
  return [1, 2, 5, 10].map((n) => n * power).find((n) => n * most >= count);
}
