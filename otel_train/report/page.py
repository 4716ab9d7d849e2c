"""The report as one HTML file that needs no network."""

from dataclasses import asdict
from importlib import resources
from typing import Any

from otel_train import schema
from otel_train.diagnose.diagnosis import MOST_OF_A_KIND
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.goodput import Goodput
from otel_train.report import charts, tables, verdict
from otel_train.report.baseline import Comparison
from otel_train.report.summary import RunReport

MOST_ROWS = 32
LONGEST_STACK = 20_000


def render(summary: RunReport, comparison: Comparison | None) -> str:
    # Imported here, as they would double the time of a small report in the terminal.
    import jinja2
    from plotly.offline import get_plotlyjs

    files = resources.files(__package__)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    goodput = summary.goodput
    return environment.from_string((files / "page.html").read_text("utf-8")).render(
        title=verdict.title(summary),
        statements=verdict.statements(summary),
        innermost_frames=verdict.innermost_frames,
        longest_stack=LONGEST_STACK,
        ranks=tables.phases_by_rank(summary, MOST_ROWS) if summary.table.rows else None,
        overview=tables.overview_lines(summary.overview),
        spans=tables.own_spans(summary),
        code=tables.code(summary),
        pauses=tables.pause_lines(summary),
        goodput=tables.goodput_line(goodput) if goodput else None,
        comparison=comparison,
        changes=tables.changes(comparison) if comparison else None,
        notes=verdict.shortened_notes(summary.run.notes),
        data=_data(summary),
        plotly=get_plotlyjs(),
        script=(files / "page.js").read_text("utf-8"),
    )


def _data(summary: RunReport) -> dict[str, Any]:
    blamed = {each.phase for each in summary.diagnosis.found if not isinstance(each, Finding)}
    # In the order of drawing: a phase that can lie inside another comes after it.
    drawn = (*schema.WORK_PHASES[::-1], *schema.PAUSES, *schema.WAIT_PHASES, *schema.INTERRUPTIONS)
    return {
        "alone": len(summary.table.rows) == summary.world_size == 1,
        "steps": charts.chart_data(summary.run, blamed - set(schema.WAIT_PHASES)),
        "colours": {name: schema.PHASES[name].colour for name in drawn},
        "stragglers": [asdict(each) for each in summary.diagnosis.stragglers[:MOST_OF_A_KIND]],
        "goodput": _goodput_bars(summary.goodput) if summary.goodput else [],
    }


def _goodput_bars(goodput: Goodput) -> list[dict[str, Any]]:
    parts = zip(
        tables.goodput_seconds(goodput).items(), tables.goodput_parts(goodput).rows, strict=True
    )
    return [
        {"cause": cause, "label": label, "text": f"{time}, {share}", "seconds": seconds}
        for (cause, seconds), (label, time, share) in parts
    ]
