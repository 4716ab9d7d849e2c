"""The check for ranks, threads and loader workers that wait for a core."""

from collections.abc import Iterator

import numpy as np

from otel_train.base import schema
from otel_train.diagnose import robust, wording
from otel_train.diagnose.checks.resources import INPUT_BOUND_SHARE
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.robust import Flags
from otel_train.diagnose.stragglers import cores
from otel_train.diagnose.table.rows import CAUGHT_UP
from otel_train.diagnose.table.timings import Timings

MIN_COST_SHARE = 0.1


def cpu_oversubscribed(evidence: Evidence) -> Iterator[Finding]:
    timings, step_s = evidence.timings, evidence.mean_step_s
    # A host that waits while its GPU has work costs nothing.
    on_gpu = timings.recorded(tuple(CAUGHT_UP.values()))
    exposed_s = robust.row_means(timings.total(tuple(CAUGHT_UP.values()))) if on_gpu else step_s
    loading_s = robust.row_means(timings[schema.DATALOADING])
    loading_s = np.where(loading_s >= INPUT_BOUND_SHARE * step_s, loading_s, 0)
    for column, who, affected_s, phase in (
        (schema.HOST_CPU_WAIT, "The training thread waits", exposed_s, None),
        (schema.HOST_WORKERS_WAIT, "The loader's workers wait", loading_s, schema.DATALOADING),
    ):
        shares = cores.waiting(timings, column)
        rows = (shares >= cores.WAIT_SHARE) & (shares * affected_s >= MIN_COST_SHARE * step_s)
        if rows.any():
            ranks, cost_s = timings.ranks.numbers[rows].tolist(), (shares * affected_s)[rows].max()
            crowd, advice = _crowd(timings, rows, workers=phase is not None)
            yield Finding(
                kind="cpu_oversubscribed",
                summary=f"The job has to wait for CPU cores{evidence.on(ranks)}.",
                evidence=f"{who} for a core {shares[rows].max():.0%} of the time. {crowd}",
                advice=advice,
                seconds_per_step=float(cost_s),
                ranks=ranks,
                phase=phase,
            )
            return


def _crowd(timings: Timings, rows: Flags, *, workers: bool) -> tuple[str, str]:
    """Say what runs on the first such rank's host, and what to change."""
    hosts = np.array(timings.ranks.hosts)
    here = hosts == hosts[rows][0]
    ranks = np.count_nonzero(here)
    threads = np.nansum(robust.row_medians(timings[schema.HOST_THREADS][here]))
    available = robust.median(timings[schema.HOST_CORES][here])
    whose = "The job has" if ranks == 1 else f"The {ranks} ranks on {hosts[rows][0]} have"
    cores_text = "1 core" if available == 1 else f"{available:g} cores"
    text = f"{whose} {wording.count(round(threads), 'busy thread')}, and may use {cores_text}."
    if not threads > available:
        return text, (
            "Another program is using those cores: stop it, or give the job cores of its own. If "
            "the threads are pinned, check that they are not pinned to the same ones."
        )
    each = max(1, int(available // ranks))
    if workers or robust.median(timings[schema.HOST_WORKERS][here]) >= each:
        return text, (
            "Give the job more cores, or make loading cheaper by preprocessing ahead of time. More "
            f"workers will not help: keep OMP_NUM_THREADS plus num_workers near {each}."
        )
    return text, (
        f"Set OMP_NUM_THREADS={each}, and do not raise it with torch.set_num_threads. Otherwise "
        "give the job more cores."
    )
