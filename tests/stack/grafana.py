"""Asks Prometheus what Grafana would ask it for the committed dashboards."""

import json
import re
import time
from urllib.parse import quote

from tests.stack.compose import ROOT
from tests.stack.stacks import http

BOARDS = {
    path.stem: json.loads(path.read_text()) for path in (ROOT / "dashboards/json").glob("*.json")
}
PANELS = {
    panel["title"]: panel
    for board in BOARDS.values()
    for panel in board["panels"]
    if panel["type"] != "row"
}
FLEET = [panel["title"] for panel in BOARDS["fleet"]["panels"] if panel["type"] != "row"]
FORMATS = {
    "": str,
    "raw": str,
    "percentencode": lambda value: quote(value, safe=""),
}


def fill(text, variables):
    """Replace `$name`, `${name}` and `${name:format}`. The `$1` of PromQL is no variable."""
    return re.sub(
        r"\$(?:([^\W\d]\w*)|\{([\w.]+):?(\w*)\})",
        lambda found: FORMATS[found[3] or ""](variables[found[1] or found[2]]),
        text,
    )


def prometheus(stack, path, **query):
    response = http("GET", f"{stack.url('PROMETHEUS_PORT')}/api/v1/{path}", params=query)
    assert response.status_code == 200, response.text
    return response.json()["data"]


def choices(stack, variable, variables):
    """The values that a `label_values` variable offers."""
    series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    values = prometheus(stack, f"label/{label}/values", **{"match[]": fill(series, variables)})
    return [value for value in values if re.search(variable["regex"].strip("/"), value)]


def ask(stack, target, variables, at=None):
    """The last value of each series of a panel's query, by its legend."""
    end = at or time.time()
    # The data source's timeInterval of 10 s makes Grafana's rate interval 40 s.
    query = fill(target["expr"], {"__rate_interval": "40s", "__range": "1800s", **variables})
    if target["instant"]:
        result = prometheus(stack, "query", query=query, time=end)["result"]
    else:
        window = {"start": end - 1800, "end": end, "step": 10}
        result = prometheus(stack, "query_range", query=query, **window)["result"]
    values = {}
    for series in result:
        legend = target["legendFormat"]
        for label, value in series["metric"].items():
            legend = legend.replace("{{" + label + "}}", value)
        assert "{{" not in legend and legend not in values, legend
        values[legend] = float((series.get("value") or series["values"][-1])[1])
    return values


def shown(stack, title, variables, at=None):
    """What a panel shows, by legend."""
    targets = PANELS[title]["targets"]
    return {key: v for target in targets for key, v in ask(stack, target, variables, at).items()}
