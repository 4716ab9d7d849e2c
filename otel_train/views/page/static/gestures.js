// Zooming a chart with the mouse or a finger.

const LEAST_DRAG_PX = 24;

// `zoom` gets the range on the x axis, or null after a double click.
function listenToZoom(chart, zoom) {
  chart.classList.add("zoomable");
  chart.on("plotly_relayout", (changes) => {
    if ("xaxis.range[0]" in changes) zoom([changes["xaxis.range[0]"], changes["xaxis.range[1]"]]);
  });
  chart.addEventListener("mousedown", ({ detail }) => detail > 1 && setTimeout(() => zoom(null)), { capture: true });

  // Plotly takes a short scroll for a click. The browser knows better, and sends a real tap as a click.
  chart.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  const band = make("div", { className: "band" });
  let startX = null;
  const endDrag = () => {
    startX = null;
    band.remove();
  };
  chart.onpointercancel = endDrag;
  chart.onpointerdown = ({ pointerType, isPrimary, clientX }) => {
    startX = pointerType === "touch" && isPrimary ? clientX : null;
  };
  chart.onpointermove = ({ clientX }) => {
    if (startX === null) return;
    const left = Math.min(startX, clientX) - chart.getBoundingClientRect().left;
    Object.assign(band.style, { left: `${left}px`, width: `${Math.abs(clientX - startX)}px` });
    chart.append(band);
  };
  chart.onpointerup = ({ clientX }) => {
    const ends = startX === null ? [0, 0] : [startX, clientX].sort((a, b) => a - b);
    endDrag();
    if (ends[1] - ends[0] < LEAST_DRAG_PX) return;
    const { left, width } = chart.querySelector(".nsewdrag").getBoundingClientRect();
    const [from, to] = chart.layout.xaxis.range;
    const range = ends.map((x) => from + (to - from) * Math.max(0, Math.min(1, (x - left) / width)));
    if (range[0] < range[1]) zoom(range);
  };
}
