"""The Fleet dashboard: all runs, and the hosts that their live diagnoses blame."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dashboards.panels import bars, blank, lines, number, run_link
from dashboards.queries import RECENT, SHOWN
from otel_train.diagnose.failures.blame import SILENT, STUCK
from otel_train.export.otlp.metrics import _MOST_CULPRITS

RUN = "job, train_run_id"
RUN_LEGEND = "{{job}}: {{train_run_id}}"
_HOST_LEGEND = "{{host_name}}"


def _latest(metric: str) -> str:
    return f"last_over_time({metric}[{RECENT}])"


def _runs_with(metric: str) -> str:
    return f"max by ({RUN}) ({_latest(metric)}) == 1"


def _step_time() -> str:
    seconds, steps = (
        f"sum by ({RUN}) (rate(train_iteration_duration_seconds_{part}[{SHOWN}]))"
        for part in ("sum", "count")
    )
    return f"{seconds} / ({steps} > 0)"


def _straggling() -> str:
    """A series for each run and host that has had the run's straggler in the time shown.

    Rank 0 sends the straggler's rank as a value, and the host is a label of that rank's own series.
    They are matched within a launch, as the rank may be on another host in the next one.
    """

    def by_launch(query: str) -> str:
        # An instance is `<launch id>-<rank>`.
        return f'label_replace({query}, "launch", "$1", "instance", "(.*)-[0-9]+")'

    rank = by_launch(_latest("train_straggler_rank"))
    named = f'count_values by ({RUN}, launch) ("train_rank", {rank})'
    ever = f"max_over_time(({named})[{SHOWN}:{RECENT}]) or {named}"
    ranks = by_launch(f"last_over_time(train_running[{SHOWN}])")
    return f"group by ({RUN}, host_name) ({ranks} and on ({RUN}, launch, train_rank) ({ever}))"


def _stuck() -> str:
    """The same for the culprits of hangs.

    A mismatch names a rank of each side, and a busy rank may only be slow. If all ranks are stuck,
    none stands out, and a job that names as many as it can send may have more.
    """
    stuck, silent = (
        f'last_over_time(train_hang_culprit{{train_culprit_kind="{kind}", train_culprit_host!=""}}'
        f"[{SHOWN}])"
        for kind in (STUCK, SILENT)
    )
    blamed = f"count by ({RUN}) (group by ({RUN}, train_culprit_rank) ({stuck}))"
    ranks = f"group by ({RUN}, train_rank) (last_over_time(train_running[{SHOWN}]))"
    few = f"{blamed} < clamp_max(count by ({RUN}) ({ranks}), {_MOST_CULPRITS})"
    culprits = f"{silent} or ({stuck} and on ({RUN}) ({few}))"
    hosts = f'label_replace({culprits}, "host_name", "$1", "train_culprit_host", "(.*)")'
    return f"group by ({RUN}, host_name) ({hosts})"


def _linkable(query: str) -> str:
    """Add the labels for `run_link`. A backtick would end a string in the Run dashboard."""
    for label, source in (("name", "job"), ("run", "train_run_id")):
        query = f'label_replace({query}, "{label}", "$1", "{source}", "(?s)(.*)")'
        query = f'label_replace({query}, "{label}", "(has a backtick)", "{source}", "(?s).*`.*")'
    return query


def _by_host(runs: str) -> str:
    return f"sort_desc(count by (host_name) ({runs}))"


def build() -> Dashboard:
    training = f"{_latest('train_running')} == 1"
    # A launch that still reports comes before the run's earlier ones.
    goodput = " or ".join(
        f"max by ({RUN}) (last_over_time(train_goodput_ratio[{window}]))"
        for window in (RECENT, SHOWN)
    )
    counts = {
        "Runs training": ("Runs with a rank inside a training loop.", _runs_with("train_running")),
        "Runs hung": ("Runs whose watchdog reports a hang.", _runs_with("train_hung")),
        "Runs with a straggler": (
            "Runs whose live diagnosis names one now.",
            f"group by ({RUN}) ({_latest('train_straggler_rank')})",
        ),
        "Hosts training": (
            "Hosts with a rank inside a training loop.",
            f"group by (host_name) ({training})",
        ),
    }
    runs = [
        bars(
            "Step time of each run",
            "The mean over the time shown. Click a run for its own dashboard.",
            "s",
            RUN_LEGEND,
            f"sort_desc({_linkable(_step_time())})",
        ),
        bars(
            "Goodput of each run",
            "The share of the time that went into useful training, as last reported.",
            "percentunit",
            RUN_LEGEND,
            f"sort({_linkable(goodput)})",
        ).max(1),
        bars(
            "Hung runs",
            "How many of a run's ranks report a hang now, including those that only wait.",
            "none",
            RUN_LEGEND,
            _linkable(f"sum by ({RUN}) ({_latest('train_hung')}) > 0"),
        ),
        bars(
            "Findings of each run",
            "What each run's live diagnosis finds now. `otel-train report` has the evidence.",
            "none",
            RUN_LEGEND + ": {{train_finding_kind}}",
            _linkable(f"max by ({RUN}, train_finding_kind) ({_latest('train_finding')}) == 1"),
        ),
    ]
    hosts = [
        bars(
            "Hosts of stragglers",
            "In how many runs the live diagnosis named a rank of this host, in the time shown.",
            "none",
            _HOST_LEGEND,
            _by_host(_straggling()),
        ),
        bars(
            "Hosts of stuck ranks",
            "In how many runs a rank of this host held the job up in a hang, in the time shown. "
            "For first failures, run `otel-train runs --hosts`.",
            "none",
            _HOST_LEGEND,
            _by_host(_stuck()),
        ),
        lines(
            "Ranks on each host",
            "Ranks that are inside a training loop, of all runs.",
            "none",
            {_HOST_LEGEND: f"count by (host_name) ({training})"},
        ).min(0),
        lines(
            "Hottest GPU of each host",
            "From NVML.",
            "celsius",
            {_HOST_LEGEND: f"max by (host_name) ({_latest('hw_temperature_celsius')})"},
        ),
    ]

    board = blank("otel-train-fleet", "Fleet").refresh("1m").time("now-6h", "now")
    for title, (about, query) in counts.items():
        board.with_panel(number(title, about, "none", f"count({query})", now=True).span(6))
    board.with_row(Row("Runs"))
    for panel in runs:
        board.with_panel(panel.data_links([run_link()]))
    board.with_row(Row("Hosts"))
    for each in hosts:
        board.with_panel(each)
    return board
