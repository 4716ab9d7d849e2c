// The charts of the whole run: the mean step beside the baseline's, and the goodput.

function drawComparison() {
  const runs = [["baseline", data.baseline], ["this run", data.meanStep]];
  const { size, suffix } = timeUnit(Math.max(...runs.map(([, step]) => sum(Object.values(step)))));
  const traces = [...COLOURS]
    .filter(([name]) => runs.some(([, step]) => step[name]))
    .map(([name, color]) => ({
      type: "bar",
      orientation: "h",
      name,
      y: runs.map(([label]) => label),
      x: runs.map(([, step]) => (step[name] ?? 0) / size),
      hovertext: runs.map(([label, step]) => `${label}<br>${name}: ${duration(step[name] ?? 0)}`),
      hoverinfo: "text",
      marker: { color, line: { width: 0 } },
    }));
  const more = {
    barmode: "stack",
    margin: { ...MARGIN, t: 6, b: 24 },
    xaxis: axis({ ticksuffix: suffix, tickangle: 0, fixedrange: true }),
    yaxis: axis({ autorange: "reversed", fixedrange: true, ticklabelstandoff: 4 }),
  };
  drawLegend("compared", legendOf(traces));
  return Plotly.react("compared", traces, layout(96, more), CONFIG);
}

function drawGoodput() {
  const most = Math.max(...data.goodput.map((part) => part.seconds));
  const cells = data.goodput.flatMap(({ cause, label, text, seconds }) => [
    make("span", { textContent: label }),
    make("i", { className: cause === "useful" ? "useful" : "" }, { width: `${(100 * seconds) / most}%` }),
    make("span", { textContent: text, className: "amount" }),
  ]);
  element("goodput").replaceChildren(...cells);
}
