"""Makes a report of the flight recorder's dumps. Each becomes the alarm that its rank would have
raised, so the reader, the rule for hangs and the views are those of a traced job."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from otel_train.diagnose import wording
from otel_train.diagnose.failures.alarms import UNKNOWN, Alarm
from otel_train.store.dumps import Dump, find_dumps, positions, read_dump
from otel_train.store.journal import reader
from otel_train.store.journal.limits import Unreadable
from otel_train.store.reader.run import run_without_steps
from otel_train.views.summary import RunReport

_NOBODY_WAITS = "No rank waits in a collective in these dumps, so they show no hang."


def read_dumps(paths: Sequence[Path]) -> RunReport | None:
    """Return None if the paths hold journals, or no dumps. Raises Unreadable if all are damaged."""
    notes: list[str] = []
    if not (files := find_dumps(paths, notes)) or any(map(reader.folders_below, paths)):
        return None
    dumps: dict[int, Dump] = {}
    for rank, file in files.items():
        try:
            dumps[rank] = read_dump(file, rank)
        except Unreadable as error:
            notes.append(f"Left out the dump of rank {rank}, {file}: {error}.")
    if not dumps:
        raise Unreadable(f"None of the {len(files):,} dumps can be read. {notes[-1]}")
    world_size = max(max(files) + 1, *(each.world_size for each in dumps.values()))
    waits = any(each.position.waits_in for each in dumps.values())
    folder = next(iter(files.values())).resolve().parent.name
    run = run_without_steps(folder, dict.fromkeys(files), world_size)
    alarms = [
        Alarm(rank, 0, 0, None, UNKNOWN, None, "", at, (*filter(None, [dumps[rank].place]),))
        for rank, at in positions(dumps).items()
        if waits
    ]
    summary = RunReport(replace(run, launches=[replace(run.launches[0], alarms=alarms)]))
    doubts = [] if waits else [_NOBODY_WAITS]
    if missing := set(range(world_size)) - files.keys():
        doubts.append(f"There is no dump of {wording.ranks(missing)}.")
    if damaged := files.keys() - dumps.keys():
        doubts.append(f"We cannot read the dump of {wording.ranks(damaged)}.")
    summary.diagnosis = replace(summary.diagnosis, doubts=doubts)
    summary.missing_ranks = sorted(missing | damaged)
    read = f"This is from {wording.count(len(dumps), 'dump')} of torch's flight recorder."
    summary.run.notes[:] = [f"{read} They have no hosts and no steps.", *notes]
    return summary
