// Starts the page. The charts and their controls are in static/.

// Plotly needs its width and colours as numbers, so a change of either means drawing again.
async function drawPlots() {
  if (element("compared")) await drawComparison();
  if (data.steps) {
    await drawTimeline();
    await drawSelection();
  }
  Object.assign(document.body.dataset, { width: plotWidth(), paper: themed("paper") });
}

async function start() {
  drawFlame(null);
  if (data.goodput.length) drawGoodput();
  if (data.steps) {
    setSelection(...chosenBy(location.hash));
  }
  await drawPlots();
  if (data.steps) {
    listenToSelection();
    listenToAddress();
    if (location.hash) {
      saveInAddress(true);
      scrollToView();
    }
  }
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawPlots);
  new ResizeObserver(() => {
    if (plotWidth() && plotWidth() !== +document.body.dataset.width) requestAnimationFrame(drawPlots);
  }).observe(document.querySelector("h1"));
  document.body.dataset.drawn = "true";
}

start();
