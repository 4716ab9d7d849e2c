"""The PromQL of the dashboards, about the run that the variable `run` names."""

from otel_train.base.phases import STEP_PHASES, WORK_PHASES

RECENT = "$__rate_interval"
SHOWN = "$__range"
"""The whole of the time that the dashboard shows."""


def series(metric: str, *matchers: str) -> str:
    return metric + "{" + ", ".join(["train_run_id=`${run:raw}`", *matchers]) + "}"


def latest(metric: str, *matchers: str) -> str:
    """A gauge, of the ranks that still report: a bare selector would keep the dead for 5 min."""
    return f"last_over_time({series(metric, *matchers)}[{RECENT}])"


def rate(metric: str, *matchers: str, by: str = "", window: str = RECENT) -> str:
    total = f"sum by ({by}) " if by else "sum"
    return f"{total}(rate({series(metric, *matchers)}[{window}]))"


def phase_rate(phases: tuple[str, ...], *, by: str, window: str = RECENT) -> str:
    matcher = f'train_phase=~"{"|".join(phases)}"'
    return rate("train_phase_time_seconds_total", matcher, by=by, window=window)


def step_rate(*, by: str = "", window: str = RECENT) -> str:
    """A divisor: absent where no step ended, so that a pause is a gap and not infinity."""
    return f"({rate('train_iteration_duration_seconds_count', by=by, window=window)} > 0)"


def step_time() -> str:
    return f"{rate('train_iteration_duration_seconds_sum')} / {step_rate()}"


def step_time_quantile(quantile: float) -> str:
    buckets = rate("train_iteration_duration_seconds_bucket", by="le")
    return f"histogram_quantile({quantile}, {buckets}) >= 0"


def step_time_by_phase() -> str:
    return f"{phase_rate(STEP_PHASES, by='train_phase')} / on () group_left () {step_rate()}"


def per_step(phases: tuple[str, ...], *, by: str = "train_rank", window: str = RECENT) -> str:
    return f"{phase_rate(phases, by=by, window=window)} / {step_rate(by=by, window=window)}"


def slowest_ranks() -> str:
    """By own work, without the phases in which any rank's waits are unseen."""
    ranks = "train_rank, host_name"
    phases = phase_rate(WORK_PHASES, by=f"{ranks}, train_phase", window=SHOWN)
    hidden = f"last_over_time({series('train_phase_hidden_waits')}[{SHOWN}])"
    work = f"sum by ({ranks}) ({phases} unless on (train_phase) {hidden})"
    return f"sort_desc(topk(10, {work} / {step_rate(by=ranks, window=SHOWN)}))"


def culprits() -> str:
    labels = "train_culprit_rank, train_culprit_host, train_culprit_kind"
    return f"max by ({labels}) (last_over_time({series('train_hang_culprit')}[{SHOWN}]))"


def silent_ranks() -> str:
    """Those whose last word was that they train, and that were not waiting in a hang."""
    training = f"last_over_time({series('train_running')}[{SHOWN}]) == 1"
    hung = f"last_over_time({series('train_hung')}[{SHOWN}]) == 1"
    silent = f"{training} unless {latest('train_running')} unless {hung}"
    return f"max by (train_rank, host_name) ({silent})"


def throughput(metric: str) -> str:
    """The run's rate. The ranks of a replica share one batch, so each replica counts once."""
    return f"sum(max by (train_replica) ({rate(metric, by='train_replica, train_rank')}))"


def share_of_time(phases: tuple[str, ...]) -> str:
    """The share of the wall clock, on the rank where it is largest: often one rank saves."""
    return f"max by (train_phase) ({phase_rate(phases, by='train_phase, train_rank')})"


def by_rank(metric: str, *matchers: str) -> str:
    return f"max by (train_rank) ({latest(metric, *matchers)})"
