"""The report as one HTML file that needs no network."""

from importlib import resources

from otel_train.report import charts, tables, verdict
from otel_train.report.baseline import Comparison
from otel_train.report.run import Run
from otel_train.report.summary import Summary

MOST_ROWS = 32
LONGEST_NAME = 100
LONGEST_STACK = 20_000


def render(run: Run, summary: Summary, comparison: Comparison | None) -> str:
    # Imported here, as they would double the time of a small report in the terminal.
    import jinja2
    from plotly.offline import get_plotlyjs

    files = resources.files(__package__)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    goodput = summary.goodput
    blamed_phases = {s.phase for s in summary.stragglers} | {s.phase for s in summary.stalls}
    return environment.from_string((files / "page.html").read_text("utf-8")).render(
        title=verdict.title(summary),
        statements=verdict.statements(summary),
        longest_stack=LONGEST_STACK,
        ranks=tables.phases_by_rank(summary, MOST_ROWS) if summary.table.rows else None,
        pauses=tables.pause_lines(summary),
        goodput=tables.goodput_line(goodput) if goodput else None,
        comparison=comparison,
        changes=tables.changes(comparison) if comparison else None,
        notes=verdict.shortened_notes(summary.notes),
        data={
            "steps": charts.chart_data(run.launches, blamed_phases),
            "spanNames": [name[:LONGEST_NAME] for name in run.span_names],
            "stragglers": [
                {"rank": s.rank, "first": s.first_step, "last": s.last_step}
                for s in summary.stragglers[: verdict.MOST_OF_A_KIND]
            ],
            "goodput": [
                {"cause": cause, "label": label, "text": f"{time}, {share}", "seconds": seconds}
                for (cause, seconds), (label, time, share) in zip(
                    tables.goodput_seconds(goodput).items(),
                    tables.goodput_parts(goodput).rows,
                    strict=True,
                )
            ]
            if goodput
            else [],
        },
        plotly=get_plotlyjs(),
        script=(files / "page.js").read_text("utf-8"),
    )
