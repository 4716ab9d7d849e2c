"""The report's tables as rows of text, shared by the terminal and the page."""

from dataclasses import dataclass, field

from otel_train.base import schema
from otel_train.base.phases import PHASES, WAIT_PHASES
from otel_train.diagnose import wording
from otel_train.diagnose.table.goodput import Goodput
from otel_train.views.comparing.baseline import Comparison
from otel_train.views.figures.overview import Memory, Overview, Throughput
from otel_train.views.figures.step_setup import NOT_SEEN
from otel_train.views.summary import RunReport

SMALLEST_SHARE = 0.005
SMALLEST_PLACE, PLACES_A_PHASE = 0.02, 3
MOST_NAMED = 2
ALIKE_STEPS = 0.95
SMALLEST_LOSS = 0.0005
"""Less would print as 0.0%."""
LABELS = {
    "useful": "useful steps",
    "startup": "start-up",
    "stragglers": "waiting for stragglers",
    "idle": "between training loops",
    "slowdowns": "slower steps",
    "repeated_steps": "repeated steps",
}


@dataclass(frozen=True, slots=True)
class Grid:
    headers: list[str]
    rows: list[list[str]]
    labels: int = 1
    """How many columns are words; the rest are numbers."""
    marked: set[tuple[int, int]] = field(default_factory=set)
    caption: str = ""
    folded: tuple[int, ...] = ()
    """The columns whose cells may take several lines in a narrow terminal."""


def phases_by_rank(summary: RunReport, most_rows: int) -> Grid:
    table = summary.table
    step_s = table.step_s
    blamed = {(straggler.rank, straggler.phase) for straggler in summary.diagnosis.stragglers}
    phases = [
        phase
        for phase in table.means
        if phase not in (schema.BETWEEN, schema.COLLECTIVE)
        or max(row.phases.get(phase, 0.0) for row in table.rows) >= SMALLEST_SHARE * step_s
    ]
    unit, scale = ("seconds", 1.0) if step_s >= 10 else ("milliseconds", 1e3)
    digits = 1 if scale > 1 and step_s >= 0.01 else 2

    def cells(means: dict[str, float]) -> list[str]:
        return [f"{means[p] * scale:,.{digits}f}" if p in means else "-" for p in phases]

    staged = any(row.pipeline_stage for row in table.rows)
    labels = ["rank", "host", *(["stage"] if staged else []), "steps"]
    named = {rank for rank, _ in blamed} | {culprit.rank for culprit in summary.culprits}
    shown = table.notable_rows(named, most_rows)
    rows = []
    for row in shown:
        stage = [str(row.pipeline_stage)] if staged else []
        rows.append([str(row.rank), row.host, *stage, f"{row.iterations:,}", *cells(row.phases)])
    blanks = [""] * (len(labels) - 1)
    if len(table.rows) > 1:
        rows.append(["all", *blanks, *cells(table.means)])
    if phases:
        rows.append(["share", *blanks, *(f"{table.means[p] / step_s:.0%}" for p in phases)])

    caption = f"Mean {unit} per step, without warm-up."
    if waits := [phase for phase in phases if phase in WAIT_PHASES]:
        caption += f" Time in {' and '.join(waits)} is spent waiting."
    if summary.overview.untimed:
        caption += " These are the host's times, not the device's."
    if min(counts := [row.iterations for row in table.rows]) < ALIKE_STEPS * max(counts) - 1:
        caption += " Ranks with fewer steps cover another part of the run, so do not compare them."
    if len(shown) < len(table.rows):
        caption += f" These are the {len(shown)} slowest of {len(table.rows):,} ranks."
    columns = list(enumerate(phases, len(labels)))
    marked = {
        (at, n) for at, row in enumerate(shown) for n, p in columns if (row.rank, p) in blamed
    }
    return Grid(labels + phases, rows, labels=2, marked=marked, caption=caption, folded=(1,))


def rates(rate: Throughput) -> list[str]:
    counts = {"samples": rate.samples_per_second, "tokens": rate.tokens_per_second}
    words = [f"{wording.number(count)} {unit}/s" for unit, count in counts.items() if count]
    return [*words, f"MFU {rate.mfu:.1%}"] if rate.mfu else words


def sizes(memory: Memory) -> list[str]:
    places = {
        "on the host": memory.host_bytes,
        "in the loader's workers": memory.workers_bytes,
        "on the GPU": memory.gpu_bytes,
    }
    return [f"{wording.size(size)} {where}" for where, size in places.items() if size]


def overview_lines(overview: Overview) -> list[str]:
    parts = {"Throughput": rates(overview.throughput)}
    if loss := overview.loss:
        parts["Loss"] = [f"{loss.first:.4g} at first, {loss.last:.4g} at the last finite step"]
    parts["Memory, at most"] = sizes(overview.memory)
    parts["Set-up"] = [
        f"{label} {text}" for label, text in overview.setup.items() if text != NOT_SEEN
    ]
    return [f"{label}: {', '.join(words)}." for label, words in parts.items() if words]


def own_spans(summary: RunReport) -> Grid | None:
    step_s = summary.table.step_s
    rows = [
        [n, wording.duration(s), f"{s / step_s:.0%}"] for n, s in summary.overview.spans.items()
    ]
    caption = "Their time is also in the phase around them."
    caption += " It is a mean over the ranks." if len(summary.table.rows) > 1 else ""
    headers = ["your span", "per step", "share"]
    return Grid(headers, rows, caption=caption, folded=(0,)) if rows else None


def code(summary: RunReport) -> Grid | None:
    """List the costliest places. A rank that the verdict names gets a column, as means hide it."""
    overview, several = summary.overview, len(summary.table.rows) > 1
    named = [each.rank for each in summary.diagnosis.stragglers]
    named += [
        each.ranks[0] for each in summary.diagnosis.findings if len(each.ranks) == 1 and each.code
    ]
    ranks = list(dict.fromkeys(named))[:MOST_NAMED] if several else []
    columns = [overview.code, *map(overview.code_on, ranks)]
    rows = []
    for phase in (name for name in PHASES if any(name in each for each in columns)):
        costs = [{str(at): at.seconds_per_step for at in each.get(phase, ())} for each in columns]
        most = {
            place: max(each.get(place, 0.0) for each in costs) for its in costs for place in its
        }
        for place in sorted(most, key=lambda place: -most[place])[:PLACES_A_PHASE]:
            if most[place] >= SMALLEST_PLACE * summary.table.step_s:
                times = (wording.duration(each[place]) if place in each else "-" for each in costs)
                rows.append([phase, place, *times])
    caption = "Time per step, from samples of the stack."
    if overview.on_gpu:
        caption += " A place is where the host was, while the GPU had no work from earlier phases."
    headers = ["phase", "where in the code", "mean of ranks" if several else "per step"]
    headers += [f"on rank {rank}" for rank in ranks]
    return Grid(headers, rows, labels=2, caption=caption, folded=(1,)) if rows else None


def pause_lines(summary: RunReport) -> list[str]:
    parts = [
        f"{wording.count(number, PHASES[name].label)} of {wording.duration(s / number)}"
        for name, (number, s) in summary.table.pauses.items()
    ]
    return [f"Outside the steps: {', '.join(parts)}."] if parts else []


def goodput_line(goodput: Goodput) -> str:
    wall = wording.duration(goodput.wall_seconds)
    return f"Goodput: {goodput.ratio:.0%} of {wall} went into useful steps."


def goodput_seconds(goodput: Goodput) -> dict[str, float]:
    """Return the useful time and then the losses, the largest first."""
    lost = sorted(goodput.lost_seconds.items(), key=lambda part: -part[1])
    lost = [part for part in lost if part[1] >= SMALLEST_LOSS * goodput.wall_seconds]
    return {"useful": goodput.useful_seconds, **dict(lost)}


def goodput_parts(goodput: Goodput) -> Grid:
    rows = [
        [LABELS.get(cause, cause), wording.duration(s), f"{s / goodput.wall_seconds:.1%}"]
        for cause, s in goodput_seconds(goodput).items()
    ]
    return Grid(["spent on", "time", "share"], rows)


def changes(summary: RunReport, comparison: Comparison) -> list[Grid]:
    """Return the tables of what has changed: the phases, the modules, the code and the set-up."""
    several = max(summary.world_size, comparison.base.world_size) > 1
    rows = []
    for phase, change in comparison.phases.items():
        times = map(wording.duration, (change.before, change.after))
        rank = ["-" if change.rank is None else str(change.rank)] if several else []
        rows.append([phase, *times, _signed(change.seconds), *rank])
    headers = ["phase", "baseline", "this run", "change", *(["on rank"] if several else [])]
    marked = {(at, 3) for at, phase in enumerate(comparison.phases) if phase in comparison.slower}
    caption = "Each phase shows its slowest rank. Waits show the rank that waits least."
    grids = [Grid(headers, rows, marked=marked, caption=caption if several else "")]
    if comparison.modules:
        rows = [
            [e.name, *map(wording.duration, (e.before, e.after)), _signed(e.after - e.before)]
            for e in comparison.modules
        ]
        grids.append(Grid(["module", "baseline", "this run", "change"], rows, folded=(0,)))
    if comparison.code:
        rows = [[str(at), _signed(at.seconds_per_step)] for at in comparison.code]
        grids.append(Grid(["where in the code", "per step"], rows, folded=(0,)))
    if comparison.setup.differences:
        rows = [[label, *pair] for label, pair in comparison.setup.differences.items()]
        grids.append(Grid(["what differs", "before", "now"], rows, labels=3, folded=(1, 2)))
    return grids


def sameness(comparison: Comparison) -> str:
    differences, same = comparison.setup
    opening = "The same in both runs" if differences else "Nothing that we record differs"
    return f"{opening}: {', '.join(same)}." if same else ""


def _signed(seconds: float) -> str:
    return f"{'-' if seconds <= -5e-6 else '+'}{wording.duration(abs(seconds))}"
