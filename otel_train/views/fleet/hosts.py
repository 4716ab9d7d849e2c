"""Counts the hosts that verdicts blame. Where a verdict singles out no host, none is counted."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from otel_train.base.schema import HOST_NAME
from otel_train.diagnose.failures.blame import MISMATCH, Hang
from otel_train.diagnose.failures.deaths import Ending
from otel_train.diagnose.failures.failure import EXITING, SIGNAL, trained_on
from otel_train.diagnose.findings import FAILURE, HANG, STRAGGLER
from otel_train.store.reader.launch import Launch
from otel_train.views.summary import RunReport

KINDS = (STRAGGLER, HANG, FAILURE)


def blames_by_host(summary: RunReport, hangs: list[list[Hang]]) -> dict[str, list[str]]:
    """Return each host of a run, with what it is blamed for. `hangs` are those of each launch."""
    launches = summary.run.launches
    # Eight slow ranks on one host are one fault.
    blames = [(host, STRAGGLER) for host in {each.host for each in summary.diagnosis.stragglers}]
    for launch, ending, own in zip(launches, reversed(summary.endings), hangs, strict=True):
        blames += [(host, HANG) for hang in own for host in _stuck_hosts(hang, launch)]
        # A death that leaves the others hanging is one fault too.
        if not any(hang.culprits and not hang.ended for hang in own):
            blames += [(host, FAILURE) for host in _failed_host(ending, launch)]
    hosts = {str(e[HOST_NAME]) for launch in launches for e in launch.resources if HOST_NAME in e}
    return {host: [kind for name, kind in blames if name == host] for host in sorted(hosts)}


def _stuck_hosts(hang: Hang, launch: Launch) -> set[str]:
    if hang.statement().status != HANG or len(hang.culprits) >= launch.world_size:
        return set()
    # The culprits of a mismatch are one rank from each side, whichever side is wrong.
    return {each.host for each in hang.culprits if each.host and each.kind != MISMATCH}


def _failed_host(ending: Ending, launch: Launch) -> Iterator[str]:
    """Yield the host of the first failure, unless ranks on other hosts failed in the same way."""
    if not ending.culprits(launch.world_size):
        return
    first, known = ending.failures[0], launch.progress
    stopped = first.kind == SIGNAL or first.by_launcher or first.phase == EXITING
    if stopped or first.rank not in known or trained_on(first, known[first.rank]):
        return
    alike = set(ending.statements()[0].ranks)
    if all(each.host == first.host for each in ending.failures if each.rank in alike):
        yield known[first.rank].host


def ranked_hosts(runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the blamed hosts of these listed runs, beginning with the one that most runs blame."""
    by_host: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for run in runs:
        for host, kinds in (run["hosts"] or {}).items():
            by_host[host][run["run_id"]] = kinds
    hosts: list[dict[str, Any]] = []
    for host, by_run in sorted(by_host.items()):
        if blaming := [run_id for run_id, kinds in by_run.items() if kinds]:
            counts = Counter(kind for kinds in by_run.values() for kind in kinds)
            runs_of = {"runs": len(by_run), "blamed_runs": len(blaming), "run_ids": blaming}
            hosts.append({"host": host, **runs_of, **{kind: counts[kind] for kind in KINDS}})
    return sorted(hosts, key=lambda e: (-e["blamed_runs"], -sum(map(e.__getitem__, KINDS))))
