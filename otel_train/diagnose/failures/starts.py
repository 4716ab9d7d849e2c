"""Tells a start-up that is stuck from one that only takes long.

A rank that works is never stuck, and neither are the ranks that wait for it.
"""

from dataclasses import replace

from otel_train.diagnose import wording
from otel_train.diagnose.failures.alarms import JOINING, Alarm
from otel_train.diagnose.failures.blame import WAITING, Hang
from otel_train.diagnose.failures.failure import STARTUP
from otel_train.diagnose.failures.progress import FINISHED, RUNNING, ByRank
from otel_train.diagnose.findings import INCONCLUSIVE, Statement
from otel_train.diagnose.table.code import CodePlace
from otel_train.sensors.starting import JOINS, LOCK, StartNote

_LOCK_ADVICE = (
    "It waits for the lock file of an extension's build. A build that was killed leaves its lock "
    "behind: if no other process is building, delete the file `lock` in the build's folder, which "
    "is usually below ~/.cache/torch_extensions."
)


class Starts:
    """The start-up of one launch. `notes` has each rank's last one, and the ranks that are in
    `unready` never got further."""

    def __init__(self, notes: dict[int, StartNote], unready: set[int], progress: ByRank) -> None:
        self._last_s = max((note.time_s for note in notes.values()), default=0.0)
        self.notes = {r: notes[r] for r in sorted(unready) if progress[r].state != FINISHED}
        """The notes of the ranks that are still starting, or have died there."""
        # Loading a library or tokenizing can hold the GIL for long, and then no rank writes.
        held = [r for r in self.notes if progress[r].silent and progress[r].exists]
        self.progress = progress | {rank: replace(progress[rank], silent=False) for rank in held}
        self._held = held
        self._busy = [rank for rank, note in self.notes.items() if not note.waits_for_peers]
        self._has_steps = any(each.last_step is not None for each in progress.values())

    def alarms(self, raised: list[Alarm]) -> list[Alarm]:
        """Return the alarms that count. A watchdog cannot see why its peers keep it waiting."""
        notes, awaited = self.notes, len(self._busy) < len(self.progress) and not self._has_steps
        kept = [each for each in raised if each.rank not in notes and not self._is_past(each)]
        if not all(notes[rank].is_overdue(awaited=awaited) for rank in self._busy or notes):
            return kept if self._has_steps or not notes else []
        for rank, note in notes.items():
            own = [a for a in raised if a.rank == rank and a.noticed_s >= note.since_s]
            waits = [each for each in own if each.waits_in or each.phase in WAITING]
            if waits or self._busy or len(notes) == len(self.progress):
                kept += waits[-1:] or [_alarm(rank, note)]
        return kept

    def worded(self, hang: Hang) -> Hang:
        """Add the advice for a cause that we know."""
        locked = (each.rank in self.notes and self.notes[each.rank] for each in hang.culprits)
        if any(note and note.waits_in == LOCK for note in locked):
            return replace(hang, advice=_LOCK_ADVICE)
        return hang

    def place_of(self, rank: int) -> list[CodePlace]:
        note = self.notes.get(rank)
        return [CodePlace(*note.place, note.idle_s)] if note and note.place else []

    def statement(self) -> Statement | None:
        """Say where the ranks stand that are alive, and still starting."""
        alive = [r for r in self.notes if self.progress[r].state == RUNNING]
        alive = [rank for rank in alive if not self.progress[rank].silent]
        if not (ranks := [rank for rank in alive if rank in self._busy] or alive):
            return None
        note, waiting = self.notes[ranks[0]], sorted(set(alive) - set(ranks))
        subject = wording.sentence(wording.ranks(ranks)) if len(self.progress) > 1 else "The job"
        headline = f"{subject} {'are' if ranks[1:] else 'is'} still starting"
        first = f", rank {ranks[0]}" if ranks[1:] else ","
        headline += "".join(f"{first} at {place}" for place in self.place_of(ranks[0])) + "."
        if ranks[0] in self._held:
            evidence = "It was last seen there. Now native code holds the GIL, or it is stopped."
        elif note.idle_s >= note.timeout_s / 2:
            doing = "waited there" if note.waits_in else "stood there without working"
            evidence = f"It has {doing} for {wording.duration(note.idle_s)}."
        else:
            evidence = ""
        if waiting:
            verb = "wait" if waiting[1:] else "waits"
            evidence = f"{evidence} {wording.sentence(wording.ranks(waiting))} {verb}.".lstrip()
        return Statement(INCONCLUSIVE, headline, evidence, ranks=tuple(ranks))

    def _is_past(self, alarm: Alarm) -> bool:
        """Say whether the rank only waited through a start-up that has since ended well."""
        known = self.progress[alarm.rank]
        went_on = known.last_step is not None and known.last_step >= (alarm.step or 0)
        return alarm.since_s < self._last_s and (went_on or alarm.phase == JOINING)


def _alarm(rank: int, note: StartNote) -> Alarm:
    phase = {JOINS: JOINING, None: STARTUP, LOCK: STARTUP}.get(note.waits_in, "collective")
    code = (note.place,) if note.place else ()
    return Alarm(rank, note.since_s, note.time_s, None, phase, None, note.stack, code=code)
