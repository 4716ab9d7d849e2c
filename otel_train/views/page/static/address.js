// The address, such as "#step=7&rank=2&zoom=5-20". It has the whole selection, so Back and reloading work.

// An end of the zoom is a step. If several launches ran it, ".1" means the second of them.
function zoomEnd(x, end) {
  const step = data.steps.columns[x][end];
  const repeat = columnsWith(step).indexOf(x);
  return repeat > 0 ? `${step}.${repeat}` : step;
}

const columnsWith = (step) => data.steps.columns.flatMap(({ first, last }, x) => (first <= step && step <= last ? [x] : []));

function columnAt(end) {
  const [step, repeat = 0] = end.split(".").map(Number);
  const distances = data.steps.columns.map(({ first, last }) => Math.max(first - step, step - last));
  return columnsWith(step)[repeat] ?? distances.indexOf(Math.min(...distances));
}

function addressOf({ waterfall, rank, page, zoom, ms, view }) {
  const runs = runsOf(waterfall);
  const fields = {
    step: waterfall.step,
    rank,
    launch: data.resumed ? waterfall.launch : null,
    repeat: runs.length > 1 ? runs.indexOf(waterfall) : null,
    page: page ? page + 1 : null,
    zoom: zoom && `${zoomEnd(zoom[0], "first")}-${zoomEnd(zoom[1], "last")}`,
    ms: ms && ms.join("-"),
    view,
  };
  return `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value !== null))}`;
}

// Returns the selection that an address names, and the step that it asks for.
// An address that names no step is about that of the gravest finding.
function chosenBy(hash) {
  const query = new URLSearchParams((hash || data.opening).slice(1));
  const [step, rank, launch, repeat, page] = ["step", "rank", "launch", "repeat", "page"].map((key) =>
    wholeNumber(query.get(key)),
  );
  const range = (key, read) => {
    const ends = query.get(key)?.match(/^(\d+(?:\.\d+)?)-(\d+(?:\.\d+)?)$/)?.slice(1).map(read);
    return ends?.sort((a, b) => a - b) ?? null;
  };
  const among = inLaunch(launch).length ? inLaunch(launch) : undefined;
  const nearest = step !== null ? nearestStep(step, launch, among) : hash ? chosenBy("")[0].waterfall : mostUnevenStep();
  const ms = range("ms", Number);
  const chosen = {
    waterfall: runsOf(nearest)[repeat] ?? nearest,
    rank: data.alone ? null : rank,
    page: Math.max(0, page - 1),
    zoom: columnsOf(range("zoom", columnAt)),
    ms: ms && ms[0] < ms[1] ? ms : null,
    view: timelineCharts().find(({ id }) => hash && id === query.get("view"))?.id ?? null,
  };
  return [chosen, step];
}

function saveInAddress(replace) {
  // The address without a "#" already means the opening view.
  if (replace && !location.hash) return;
  try {
    history[replace ? "replaceState" : "pushState"]({ visited: true }, "", addressOf(selection));
  } catch (error) {
    // A sandboxed frame, as in a notebook, has no address of its own.
    if (error.name !== "SecurityError") throw error;
  }
}

function listenToAddress() {
  for (const link of document.querySelectorAll("#verdict a")) {
    link.onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      // In a notebook's frame the browser would load the notebook's own address.
      event.preventDefault();
      select(...chosenBy(link.getAttribute("href"))).then(scrollToView);
    };
  }
  addEventListener("hashchange", async () => {
    // After Back or Forward, the browser scrolls to where the reader was.
    const typed = location.hash && !history.state?.visited;
    await select(...chosenBy(location.hash), { replace: true });
    if (typed) scrollToView();
  });
}
