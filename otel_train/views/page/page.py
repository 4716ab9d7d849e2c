"""The report as one HTML file that needs no network."""

from dataclasses import dataclass
from datetime import datetime, timezone
from importlib import resources
from typing import Any

from otel_train.base.phases import PAUSES, PHASES, WAIT_PHASES
from otel_train.diagnose import wording
from otel_train.diagnose.diagnosis import MOST_OF_A_KIND
from otel_train.diagnose.failures import stacks
from otel_train.diagnose.findings import Finding, Statement, Straggler
from otel_train.diagnose.table.code import CodePlace
from otel_train.diagnose.table.goodput import Goodput
from otel_train.views import verdict
from otel_train.views.comparing.baseline import Comparison
from otel_train.views.grids import module_tables, profile_tables, tables
from otel_train.views.grids.tables import Grid
from otel_train.views.page import charts, flame
from otel_train.views.page.links import Link, Links
from otel_train.views.summary import RunReport

MOST_ROWS = 32
LONGEST_STACK = 20_000
SCRIPTS = (
    *("common", "gestures", "timeline", "marks", "curves", "waterfall", "modules"),
    *("selection", "address", "flame", "totals"),
)
"""In `static/`. They share one scope with `page.js`, which comes last."""


@dataclass(frozen=True, slots=True)
class Card:
    """A statement, with what only the page has room for."""

    statement: Statement
    links: list[Link]
    saving: str
    places: Grid | None


def render(summary: RunReport, comparison: Comparison | None) -> str:
    # Imported here, as they would double the time of a small report in the terminal.
    import jinja2
    from plotly.offline import get_plotlyjs

    files = resources.files(__package__)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    scripts = [*(files / "static" / f"{name}.js" for name in SCRIPTS), files / "page.js"]
    links, profiles = Links(summary), summary.profiles
    goodput = summary.goodput if summary.has_telling_goodput else None
    cards = [_card(said, links) for said in verdict.statements(summary, comparison)]
    inspected = links.to_modules()
    opening = next((card.links[0].href for card in cards if card.links), "")
    return environment.from_string((files / "page.html").read_text("utf-8")).render(
        title=verdict.title(summary),
        cards=cards,
        stragglers=_stragglers(summary),
        innermost_frames=stacks.innermost,
        longest_stack=LONGEST_STACK,
        launches=_launches(summary),
        ranks=tables.phases_by_rank(summary, MOST_ROWS) if summary.table.rows else None,
        overview=tables.overview_lines(summary.overview),
        spans=tables.own_spans(summary),
        code=tables.code(summary),
        pauses=tables.pause_lines(summary),
        goodput=tables.goodput_line(goodput) if goodput else None,
        comparison=comparison,
        changes=tables.changes(summary, comparison) if comparison else [],
        sameness=tables.sameness(comparison) if comparison else "",
        costs=summary.costs,
        inspected=inspected,
        modules=module_tables.modules(summary.costs, MOST_ROWS // 2),
        coverage=summary.diagnosis.coverage(),
        profiles=profiles,
        profile_cards=[_card(said, None) for said in profiles.statements()] if profiles else [],
        profile_bars=profile_tables.bars(profiles) if profiles else [],
        profile_grids=profile_tables.grids(profiles, MOST_ROWS // 2, 160) if profiles else [],
        notes=verdict.shortened_notes(summary.run.notes),
        data=_data(summary, comparison, links, goodput) | {"opening": opening},
        plotly=get_plotlyjs(),
        style=(files / "static" / "page.css").read_text("utf-8"),
        script="\n".join(each.read_text("utf-8") for each in scripts),
    )


def _card(said: Statement, links: Links | None) -> Card:
    own = links.of(said) if links else []
    if said.found is None:
        return Card(said, own, "", None)
    return Card(said, own, _saving(said.found), _places(said.found.code))


def _saving(found: Finding | Straggler) -> str:
    amounts = ((found.seconds_per_step, "a step"), (found.cost_seconds, "in this run"))
    parts = [f"{wording.duration(seconds)} {per}" for seconds, per in amounts if seconds]
    return f"A fix would save {', and '.join(parts)}." if parts else ""


def _places(places: list[CodePlace]) -> Grid | None:
    """List the places if there are several. The statement itself names the first."""
    rows = [[str(each), wording.duration(each.seconds_per_step)] for each in places]
    return Grid(["where in the code", "per step"], rows) if len(rows) > 1 else None


def _stragglers(summary: RunReport) -> Grid | None:
    """List all stragglers, if the verdict has no room for them."""
    if len(slow := summary.diagnosis.stragglers) <= MOST_OF_A_KIND:
        return None
    headers = ["rank", "host", "phase", "where in the code", "steps", "per step", "in this run"]
    rows = [
        [
            *(str(each.rank), each.host, each.phase, str(each.code[0]) if each.code else "-"),
            f"{each.first_step} to {each.last_step}",
            *map(wording.duration, (each.seconds_per_step, each.cost_seconds)),
        ]
        for each in slow
    ]
    return Grid(headers, rows, labels=4, caption="The times are what a fix would save.")


def _launches(summary: RunReport) -> Grid | None:
    if len(launches := summary.run.launches) < 2:
        return None
    rows = []
    for number, (launch, ending) in enumerate(zip(launches, summary.endings[::-1], strict=True), 1):
        table, start_s = launch.table, launch.time.start_s
        began = datetime.fromtimestamp(start_s, timezone.utc) if 0 <= start_s < 1e11 else None
        steps = f"{table.first.first_steps[0]} to {table.last_step}" if table.steps else "none"
        words = [str(number), launch.id, f"{began:%Y-%m-%d %H:%M:%S}" if began else "-"]
        rows.append([*words, ending.state, f"{launch.world_size:,}", steps])
    return Grid(["launch", "id", "start (UTC)", "state", "ranks", "steps"], rows, labels=4)


def _data(
    summary: RunReport, comparison: Comparison | None, links: Links, goodput: Goodput | None
) -> dict[str, Any]:
    diagnosis, base = summary.diagnosis, comparison.base if comparison else None
    blamed = {each.phase for each in diagnosis.found if not isinstance(each, Finding)}
    blamed -= set(WAIT_PHASES)
    return {
        "alone": len(summary.table.rows) == summary.world_size == 1,
        "resumed": len(summary.run.launches) > 1,
        "steps": charts.chart_data(summary, blamed, links.steps, base.run if base else None),
        "colours": [[name, row.colour] for name, row in PHASES.items()],
        "pauses": [[PHASES[name].label, PHASES[name].colour] for name in PAUSES],
        "stragglers": [each.rank for each in diagnosis.stragglers[:MOST_OF_A_KIND]],
        "stalls": [{"step": each.step, "ms": each.seconds * 1e3} for each in diagnosis.stalls],
        "meanStep": _mean_step(summary),
        "baseline": _mean_step(base) if base else None,
        "flame": flame.flame_data(summary.run),
        "goodput": _goodput_bars(goodput) if goodput else [],
    }


def _mean_step(summary: RunReport) -> dict[str, float] | None:
    return {phase: seconds * 1e3 for phase, seconds in summary.table.means.items()} or None


def _goodput_bars(goodput: Goodput) -> list[dict[str, Any]]:
    parts = zip(
        tables.goodput_seconds(goodput).items(), tables.goodput_parts(goodput).rows, strict=True
    )
    return [
        {"cause": cause, "label": label, "text": f"{time}, {share}", "seconds": seconds}
        for (cause, seconds), (label, time, share) in parts
    ]
