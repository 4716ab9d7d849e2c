"""Works out the times of an inspected step, in the worker's thread."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from otel_train.base import schema, skips
from otel_train.base.background import yield_gil
from otel_train.diagnose.table.accounting import StepAccount
from otel_train.diagnose.table.inspections import HookTime, Inspection, Loop, ModuleTime
from otel_train.record import stretches
from otel_train.record.inspected import BACKWARD, FORWARD, OUTSIDE, RECOMPUTING, Inspected
from otel_train.record.records import Iteration, Record

LEAST_CALLS, LEAST_OPERATORS = 50, 400
"""So many in one forward pass make a loop."""


class InspectedStep:
    def __init__(self, iteration: Iteration, seen: Inspected, account: StepAccount) -> None:
        self._iteration, self._seen, self._account = iteration, seen, account
        self._skipped = set(seen.skipped)
        self._phases = self._sound_phases()
        self._stretches = list(stretches.stretches(seen, self._phases, account.stops))
        yield_gil()
        self.our_s = sum(each.our_ns for each in self._stretches) / 1e9
        """By how much the timing has made the step longer."""
        self._tops: list[int] = []
        """Each call's outermost owner."""
        for owner, outer in seen.calls:
            self._tops.append(self._tops[outer] if outer >= 0 else owner)
        timed = Counter(owner for owner, outer in seen.calls if outer < 0)
        self._scales = {top: 1 + seen.owners[top].untimed_passes / n for top, n in timed.items()}
        """The micro-batches that were not timed are taken to be like those that were."""
        self._seconds: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
        self._calls: dict[int, float] = defaultdict(float)
        self._add_up()

    def spans(self, ids: Iterator[int], ranks: int) -> list[Record]:
        step_ns = self._iteration.end_ns - self._iteration.start_ns
        return stretches.spans(self._seen, self._stretches, ids, step_ns, ranks)

    def inspection(self) -> Inspection:
        phases_s = self._phase_s(schema.FORWARD), self._phase_s(schema.BACKWARD)
        found = Inspection(self._iteration.step, *phases_s)
        for number, owner in enumerate(self._seen.owners):
            if number not in self._seconds:
                continue
            calls, times = round(self._calls[number]) + owner.untimed_calls, self._times(number)
            if owner.is_hook:
                found.hooks.append(HookTime(owner.label, owner.kind, owner.code, calls, *times))
            else:
                again_s = self._seconds[number][RECOMPUTING]
                found.modules.append(ModuleTime(owner.label, owner.kind, calls, *times, again_s))
                found.places |= {owner.kind: owner.code} if owner.code else {}
        found.loops = [*self._loops_of_modules(), *self._loops_of_operators()]
        found.skipped, found.setup = sorted(self._skipped), self._seen.setup()
        return found

    def _sound_phases(self) -> dict[int, Record]:
        if not stretches.is_on_one_clock(self._seen):
            self._skipped.add(skips.CUDA_GRAPH)
            return {}
        phases = stretches.phases_of(self._seen, self._iteration)
        hidden = str((self._iteration.attributes or {}).get(schema.HIDDEN_WAITS)).split(",")
        if any(record.name in hidden for record in phases.values()):
            self._skipped.add(skips.HIDDEN_WAITS)
        unsound = [*hidden, *([schema.BACKWARD] if self._skipped & skips.OF_BACKWARD else [])]
        return {place: record for place, record in phases.items() if record.name not in unsound}

    def _add_up(self) -> None:
        counted, seen = set(), self._seen
        for each in self._stretches:
            if each.call < 0:
                continue
            number, scale = seen.calls[each.call][0], self._scales[self._tops[each.call]]
            self._seconds[number][each.mode] += scale * each.own_ns / 1e9
            if each.call not in counted and (each.mode == FORWARD or seen.owners[number].is_hook):
                counted.add(each.call)
                self._calls[number] += scale

    def _times(self, number: int) -> tuple[float, float]:
        seconds = self._seconds.get(number, (0.0, 0.0, 0.0))
        return seconds[FORWARD], seconds[BACKWARD] + seconds[RECOMPUTING]

    def _phase_s(self, name: str) -> float:
        own = [each for each in self._stretches if each.phase.name == name]
        # The phase's time has its interruptions, but not its waits.
        interrupted_s = self._account.interruptions_s.get(name, 0.0)
        ours_s = sum(each.our_ns for each in own) / 1e9 + interrupted_s
        return max(0.0, self._account.seconds.get(name, 0.0) - ours_s) if own else 0.0

    def _loops_of_modules(self) -> Iterator[Loop]:
        owners, passes = self._seen.owners, max(1, self._iteration.backwards)
        calls = {n: round(self._calls[n]) + owners[n].untimed_calls for n in self._seconds}
        repeated = defaultdict(list)
        for number, count in calls.items():
            outer = calls.get(owners[number].caller, passes)
            if not owners[number].is_hook and count >= LEAST_CALLS * max(outer, 1):
                repeated[owners[number].caller].append(number)
        for caller, callees in repeated.items():
            inside = set(callees)
            # An owner's caller has a lower number.
            for number, owner in enumerate(owners):
                if owner.caller in inside:
                    inside.add(number)
            times = map(sum, zip(*map(self._times, {caller, *inside}), strict=True))
            first = owners[number := max(callees, key=calls.__getitem__)]
            name = None if caller == OUTSIDE else owners[caller].label
            yield Loop(name, first.label or first.kind, first.called_from, calls[number], *times)

    def _loops_of_operators(self) -> Iterator[Loop]:
        """Count the nodes that each module has added to the graph."""
        seen, nodes = self._seen, Counter[int]()
        for change, following in itertools.pairwise(seen.changes):
            call, place, mode, number = change[:4]
            if mode == FORWARD and call >= 0 and place in self._phases:
                nodes[seen.calls[call][0]] += following[3] - number
        for number, count in nodes.items():
            owner = seen.owners[number]
            if owner.code and not owner.is_hook and count >= LEAST_OPERATORS * owner.calls:
                calls = round(count * self._calls[number] / owner.calls)
                yield Loop(owner.label, None, owner.code, calls, *self._times(number))
