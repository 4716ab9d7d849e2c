"""Shows the data mix in wandb as a table, and now and then as a bar chart."""

import html
from typing import Any

from otel_train.export.metrics.rows import Row

_COLUMNS = (
    "Dataset",
    "Accumulated frequency",
    "Current frequency",
    "Accumulated Count",
    "Current Count",
)
_BY_DATASET = ("data_stats_count_", "data_stats_avg_")


def is_hidden(key: str, row: Row) -> bool:
    """Say whether wandb's default view is better without a chart of this key."""
    return key.startswith("host/") or (key.startswith(_BY_DATASET) and len(row.mix) < 2)


def media(row: Row, wandb: Any) -> dict[str, Any]:
    if len(row.mix) < 2:
        return {}
    result = {"table_data_stats/html": wandb.Html(table(row.mix))}
    if row.bar_chart_at is not None:
        data = [[name, float(total)] for name, (total, _) in _largest_first(row.mix)]
        counts = wandb.Table(data=data, columns=["dataset", "count"])
        title = f"Batches by dataset at iteration {row.iteration}"
        chart = wandb.plot.bar(counts, "dataset", "count", title=title)
        result[f"data_counts_bar_{row.bar_chart_at:09d}"] = chart
    return result


def table(mix: dict[str, tuple[float, float]]) -> str:
    all_total = sum(total for total, _ in mix.values())
    all_current = sum(current for _, current in mix.values())
    lines = ["<tr>" + "".join(f"<th>{column}</th>" for column in _COLUMNS) + "</tr>"]
    for name, (total, current) in [*_largest_first(mix), ("Total", (all_total, all_current))]:
        cells = (
            html.escape(name),
            f"{total / all_total:.2%}",
            f"{current / (all_current or 1):.2%}",
            f"{round(total, 2):.12g}",
            f"{round(current, 2):.12g}",
        )
        lines.append("<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>")
    # ASCII with character references reads the same in whatever encoding wandb stores it.
    return f"<table>{''.join(lines)}</table>".encode("ascii", "xmlcharrefreplace").decode()


def _largest_first(mix: dict[str, tuple[float, float]]) -> list[tuple[str, tuple[float, float]]]:
    return sorted(mix.items(), key=lambda item: (-item[1][0], item[0]))
