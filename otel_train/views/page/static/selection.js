// Which step and rank are open, and the ways to choose them: the address, links, fields and arrows.

// The browser takes many seconds to draw the bars of a thousand ranks at once.
const RANKS_PER_PAGE = 32;
const selection = { waterfall: null, rank: null, page: 0 };

const wholeNumber = (text) => (/^\d[\d,]*$/.test(text?.trim()) ? +text.replaceAll(",", "") : null);
// More than one if the steps went back within a launch.
const runsOf = ({ step, launch }) =>
  data.steps.waterfalls.filter((each) => each.step === step && each.launch === launch);
const openedBy = (column) =>
  data.steps.waterfalls.find((each) => each.column === column && each.step === data.steps.columns[column].opens);

// A typical step of the worst straggler; without one, the longest stall or the most uneven step.
function firstToOpen() {
  const { columns, waterfalls } = data.steps;
  const [worst] = data.stragglers;
  const tops = columns.map((column) => Math.max(...column.heat));
  const byTop = columns.map((_, index) => index).sort((a, b) => tops[a] - tops[b]);
  const blamed = byTop.filter((index) => {
    const { who, heat, first, last } = columns[index];
    const during = worst && last >= worst.first_step && first <= worst.last_step;
    const marked = during && tops[index] > 500 * worst.excess_seconds_per_step;
    return marked && who[heat.indexOf(tops[index])] === worst.rank;
  });
  if (blamed.length) return openedBy(blamed[blamed.length >> 1]);
  return longest(waterfalls.filter(({ step }) => step === data.stalls[0]?.step)) ?? openedBy(byTop.at(-1));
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
  const standsFor = column && column.first !== column.last && column.opens === waterfall.step;
  const { unfinished, meansOf } = waterfall;
  const who = data.alone ? "The process" : unfinished === ranks.length ? "The ranks" : `${unfinished} of the ranks`;
  return [
    data.alone ? "" : "Each rank from the start of its own iteration.",
    ranks.length > RANKS_PER_PAGE ? `The slowest come first${selection.rank === null ? "" : ", after the chosen rank"}.` : "",
    standsFor ? `This step stands for ${stepRange(column.first, column.last)}.` : "",
    waterfall.fromTable ? "Where its spans were not kept, the phases are laid end to end." : "",
    meansOf ? `Those are the means of ${stepRange(...meansOf)}.` : "",
    unfinished ? `${who} did not record the end of this step; the spans that were written are shown.` : "",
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
  markColumn(waterfall.column);
  drawFlame(rank);
  return drawWaterfall(waterfall, ranks, rows, rank);
}

function saveInAddress() {
  const { waterfall, rank, page } = selection;
  const runs = runsOf(waterfall);
  const fields = {
    step: waterfall.step,
    rank,
    launch: data.resumed ? waterfall.launch : null,
    repeat: runs.length > 1 ? runs.indexOf(waterfall) : null,
    page: page ? page + 1 : null,
  };
  const query = new URLSearchParams(Object.entries(fields).filter(([, value]) => value !== null));
  try {
    history.replaceState(null, "", `#${query}`);
  } catch (error) {
    // A sandboxed frame, as in a notebook, has no address of its own.
    if (error.name !== "SecurityError") throw error;
  }
}

// `step` is the one that was asked for, if any.
function select(changes, step = null) {
  Object.assign(selection, changes);
  const { waterfall, rank } = selection;
  const hasRank = rank === null || data.steps.launchRanks[waterfall.launch].includes(rank);
  element("notice").textContent = [
    step === null || step === waterfall.step ? "" : `Step ${step} is not in this page. The nearest is step ${waterfall.step}.`,
    hasRank ? "" : `There is nothing of rank ${rank}${data.resumed ? " in this launch" : ""}.`,
  ].join(" ").trim();
  saveInAddress();
  return drawSelection();
}

const inLaunch = (launch) => data.steps.waterfalls.filter((each) => each.launch === launch);

// Opens what an address such as "#step=7&rank=2" names, and scrolls to it.
async function follow(hash) {
  const query = new URLSearchParams(hash.slice(1));
  const [step, rank, launch, repeat, page] = ["step", "rank", "launch", "repeat", "page"].map((key) =>
    wholeNumber(query.get(key)),
  );
  if (step === null && rank === null) return;
  const among = inLaunch(launch).length ? inLaunch(launch) : undefined;
  const nearest = step === null ? selection.waterfall : nearestStep(step, launch, among);
  const waterfall = runsOf(nearest)[repeat] ?? nearest;
  await select({ waterfall, rank: data.alone ? null : rank, page: Math.max(0, page - 1) }, step);
  element("opened").focus({ preventScroll: true });
  element("opened").scrollIntoView({ block: "nearest" });
}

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
  listenToTimeline(async (column, rank = selection.rank) => {
    await select({ waterfall: openedBy(column), rank });
    element("opened").focus({ preventScroll: true });
    element("opened").scrollIntoView({ block: "nearest" });
  });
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
  for (const link of document.querySelectorAll("#verdict a")) {
    link.onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      // In a notebook's frame the browser would load the notebook's own address.
      event.preventDefault();
      follow(link.getAttribute("href"));
    };
  }
  addEventListener("hashchange", () => follow(location.hash));
}
