// Which step and rank are open, and the ways to choose them: charts, fields and arrows.

// The browser takes many seconds to draw the bars of a thousand ranks at once.
const RANKS_PER_PAGE = 32;
// `zoom` is a range of columns, `ms` a part of the open step, and `view` the chart that a link led to.
const NOTHING_CHOSEN = { waterfall: null, rank: null, page: 0, zoom: null, ms: null, view: null };
const selection = { ...NOTHING_CHOSEN };

const wholeNumber = (text) => (/^\d[\d,]*$/.test(text?.trim()) ? +text.replaceAll(",", "") : null);
// More than one if the steps went back within a launch.
const runsOf = ({ step, launch }) =>
  data.steps.waterfalls.filter((each) => each.step === step && each.launch === launch);
const openedBy = (column) =>
  data.steps.waterfalls.find((each) => each.column === column && each.step === data.steps.columns[column].opens);

function mostUnevenStep() {
  const tops = data.steps.columns.map((column) => Math.max(...column.heat));
  return openedBy(tops.indexOf(Math.max(...tops)));
}

// Returns that step, or else the nearest that the page has. `launch` decides between equals.
function nearestStep(step, launch, waterfalls = data.steps.waterfalls) {
  const distance = (each) => {
    const column = data.steps.columns[each.column];
    const covers = column && column.first <= step && step <= column.last;
    return [each.step !== step, !covers, Math.abs(each.step - step), each.launch !== launch, -each.tickMs];
  };
  const compare = (a, b) => a.map((value, at) => value - b[at]).find(Boolean) ?? 0;
  return [...waterfalls].sort((a, b) => compare(distance(a), distance(b)))[0];
}

function describe(waterfall, ranks) {
  const column = data.steps.columns[waterfall.column];
  const isWorst = column && column.first !== column.last && column.opens === waterfall.step;
  const { unfinished, meansOf, setAside, inspected } = waterfall;
  const absent = data.steps.absentRanks[waterfall.launch];
  const who = data.alone ? "The process" : unfinished === ranks.length ? "The ranks" : `${unfinished} of the ranks`;
  return [
    data.alone ? "" : "Each rank from the start of its own iteration.",
    ranks.length > RANKS_PER_PAGE ? `The slowest come first${selection.rank === null ? "" : ", after the chosen rank"}.` : "",
    isWorst ? `Of ${stepRange(column.first, column.last)}, this one is most out of line.` : "",
    setAside ? `${inspected ? "This step was inspected, which takes a little longer" : "This step was not timed"}, so the charts leave it out.` : "",
    waterfall.fromTable ? "Where its spans were not kept, the phases are laid end to end." : "",
    meansOf ? `Those are the means of ${stepRange(...meansOf)}.` : "",
    unfinished && setAside ? "Not all of its spans were kept." : "",
    unfinished && !setAside ? `${who} did not record the end of this step; the spans that were written are shown.` : "",
    absent ? `There is no data of ${absent}.` : "",
    waterfall.shortened ? "The shortest spans are left out." : "",
  ].join(" ");
}

function offer(id, options, chosen) {
  element(id).replaceChildren(...options.map(([value, text]) => new Option(text, value, false, value === chosen)));
  element(id).hidden = options.length < 2;
}

function drawSelection() {
  const { waterfall, rank } = selection;
  const { launchRanks } = data.steps;
  const ranks = launchRanks[waterfall.launch];
  const pages = Math.ceil(ranks.length / RANKS_PER_PAGE);
  const page = Math.min(selection.page, pages - 1);
  let rows = ranks.map((_, row) => row);
  if (pages > 1) {
    const slowest = [...unpack(waterfall.order, Uint32Array)].slice(page * RANKS_PER_PAGE, (page + 1) * RANKS_PER_PAGE);
    rows = [...new Set([...rows.filter((row) => ranks[row] === rank), ...slowest])];
  }

  const pageName = (n) =>
    `slowest ${n * RANKS_PER_PAGE + 1} to ${Math.min(ranks.length, (n + 1) * RANKS_PER_PAGE)} of ${ranks.length}`;
  offer("page", Array.from({ length: pages }, (_, n) => [n, pageName(n)]), page);
  offer("launch", Object.keys(launchRanks).map((n) => [+n, `launch ${n}`]), waterfall.launch);
  element("step").value = waterfall.step;
  element("rank").value = rank ?? "";
  element("waterfall-title").textContent =
    `Step ${waterfall.step}${ofLaunch(waterfall.launch)}${data.alone ? "" : ", all ranks"}`;
  element("waterfall-hint").textContent = describe(waterfall, ranks);
  element("unzoom-step").disabled = selection.ms === null;
  drawFlame(rank);
  return drawWaterfall(waterfall, ranks, rows, rank, selection.ms);
}

// `step` is the one that was asked for, if any.
function setSelection(changes, step = null) {
  const sameStep = (changes.waterfall ?? selection.waterfall) === selection.waterfall;
  Object.assign(selection, { view: null }, sameStep ? {} : { ms: null }, changes);
  const { waterfall, rank } = selection;
  const hasRank = rank === null || data.steps.launchRanks[waterfall.launch].includes(rank);
  element("notice").textContent = [
    step === null || step === waterfall.step ? "" : `Step ${step} is not in this page. The nearest is step ${waterfall.step}.`,
    hasRank ? "" : `There is nothing of rank ${rank}${data.resumed ? " in this launch" : ""}.`,
  ].join(" ").trim();
}

// Every change of the view comes through here, so that the address always has it.
function select(changes, step = null, { replace = false } = {}) {
  const before = { ...selection };
  setSelection(changes, step);
  if (replace || addressOf(before) !== addressOf(selection)) saveInAddress(replace);
  // A drag leaves Plotly's own range behind, even if it ends in the same columns.
  const zoomed = "zoom" in changes && (before.zoom || selection.zoom || !("waterfall" in changes));
  const moved = before.waterfall !== selection.waterfall;
  return Promise.all([zoomed ? drawTimeline() : moved && markOpenStep(), drawSelection()]);
}

function scrollToView() {
  const chart = selection.view && element(selection.view);
  element("opened").focus({ preventScroll: true });
  if (chart) chart.parentElement.scrollIntoView({ block: "start" });
  else element("opened").scrollIntoView({ block: "nearest" });
}

const inLaunch = (launch) => data.steps.waterfalls.filter((each) => each.launch === launch);

function move(by) {
  const { waterfalls } = data.steps;
  return select({ waterfall: waterfalls[waterfalls.indexOf(selection.waterfall) + by] ?? selection.waterfall });
}

function onTyped(id, accept) {
  element(id).onchange = ({ target: { value } }) => {
    if (value.trim() && wholeNumber(value) === null) element("notice").textContent = `A ${id} is a whole number.`;
    else accept(wholeNumber(value));
  };
}

function listenToSelection() {
  listenToTimeline((waterfall, rank = selection.rank) => select({ waterfall, rank }).then(scrollToView));
  const zoomStep = (range) => {
    const { size } = timeUnit(selection.waterfall.tickMs * 65535);
    return select({ ms: range && range.map((value) => +Math.max(0, value * size).toPrecision(7)) });
  };
  for (const id of ["waterfall", "calls"]) listenToZoom(element(id), zoomStep);
  element("unzoom-step").onclick = () => zoomStep(null);
  element("earlier").onclick = () => move(-1);
  element("later").onclick = () => move(1);
  element("opened").onkeydown = ({ key, target, altKey, metaKey }) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (by && !altKey && !metaKey && !target.matches("input, select")) move(by);
  };
  onTyped("step", (step) =>
    select(step === null ? {} : { waterfall: nearestStep(step, selection.waterfall.launch) }, step),
  );
  onTyped("rank", (rank) => select({ rank }));
  element("page").onchange = ({ target }) => select({ page: +target.value });
  element("launch").onchange = ({ target }) =>
    select({ waterfall: nearestStep(selection.waterfall.step, +target.value, inLaunch(+target.value)) });
}
