"""Everything that the report says about a run, whatever form it is then shown in."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from otel_train.base import schema
from otel_train.diagnose import wording
from otel_train.diagnose.diagnosis import Diagnosis, diagnose, version_doubts
from otel_train.diagnose.failures.blame import Hang
from otel_train.diagnose.failures.deaths import Ending
from otel_train.diagnose.failures.hangs import find_hangs
from otel_train.diagnose.findings import Found, Straggler
from otel_train.diagnose.table import goodput, notes
from otel_train.diagnose.table.goodput import STARTUP
from otel_train.diagnose.table.table import StepTable
from otel_train.store.reader.launch import Launch
from otel_train.store.reader.run import Run
from otel_train.views.figures.costs import StepCosts
from otel_train.views.figures.overview import Overview
from otel_train.views.figures.phases import PhaseTable
from otel_train.views.figures.restarts import Restart, restart
from otel_train.views.profiles.report import Profiles

TRIAL_S, TRIAL_STARTUP = 120.0, 0.1

_REMARKS = {
    notes.SEVERAL_LOSSES: "Several optimizers have losses of their own, so none is shown. To see "
    "one, call ot.log(loss=...).",
    notes.TURNS_ARE_STEPS: "The optimizers take turns and there is no loader, so a step here is "
    "one optimizer's update. To count whole rounds, put each in `with ot.iteration():`.",
    notes.NEW_OPTIMIZER: "An optimizer was made in mid-run. If the weights were reset for it, as "
    "for a new fold, these figures mix several models. For a run each, make a new model each time.",
}
_UNSEEN = {
    schema.DATALOADING: "No loader was seen, so the time to get a batch counts as `other`. To "
    "time it, loop over `ot.iterations(batches)`.",
    schema.FORWARD: "No call of a module was seen, so the forward pass counts as `other`. To time "
    "it, put it in `with ot.forward():`.",
}


class RunReport:
    """The verdict and the figures of a run, from which every view is made.

    Each launch is diagnosed by itself, as a rank may be another machine in the next one.
    """

    def __init__(self, run: Run, diagnose: Callable[[StepTable], Diagnosis] = diagnose) -> None:
        """Whoever reports again and again can give a `diagnose` that remembers its answers."""
        self.run, launches = run, run.launches
        self.world_size = launches[-1].world_size
        self.iterations = sum(launch.table.steps for launch in launches)
        self.table = PhaseTable([launch.table for launch in launches])
        self.goodput = goodput.account([x.time for x in launches]) if self.iterations else None
        self.profiles: Profiles | None = None
        """The traces of torch.profiler. Only `read_report` reads them, as that takes seconds."""
        self.restarts: list[Restart] = []
        """The earlier launches that ended badly, beginning with the latest."""
        self.endings: list[Ending] = []
        """How each launch ended, beginning with the last."""
        diagnoses: list[Diagnosis] = []
        hangs: list[Hang] = []
        missing: set[int] = set()
        for number, launch in enumerate(launches, 1):
            own = [diagnose(launch.table)] if launch.table.steps else []
            stalls_of_all = find_hangs(launch.alarms, launch.progress, launch.world_size)
            stalls_of_all = list(map(launch.starts.worded, stalls_of_all))
            findings = own[0].findings if own else []
            ending = Ending(launch.failures, launch.progress, launch.table, stalls_of_all, findings)
            self.endings.insert(0, ending)
            diagnoses, hangs = diagnoses + own, stalls_of_all + hangs
            self.open_hangs = sum(not hang.ended for hang in stalls_of_all)
            """How many hangs of the last launch have not ended. They come first in `hangs`."""
            if ending.troubled and number < len(launches):
                stuck = [hang.statement() for hang in stalls_of_all if not hang.ended]
                cause = (stuck or ending.statements())[0]
                self.restarts.insert(0, restart(number, launch, launches[number], cause))
            else:
                missing |= _missing_ranks(launch)
            if ending.cut_short:
                ranks = wording.ranks(ending.cut_short)
                run.notes.append(f"The input of {ranks} ends early, while the others go on.")
            if absent := set(range(launch.world_size)) - launch.progress.keys():
                hint = "If each host has its own disk, give the report a copy from each."
                run.notes.append(f"The input has nothing of {wording.ranks(absent)}. {hint}")
        self.missing_ranks = sorted(missing)
        self.state = self.endings[0].state
        self.failures = [failure for ending in self.endings for failure in ending.failures]
        self.hangs = sorted(hangs, key=lambda hang: hang.ended)
        self.culprits = [culprit for hang in self.hangs for culprit in hang.culprits]

        hung_steps = {alarm.step for launch in launches for alarm in launch.alarms}
        stalls = [stall for d in diagnoses for stall in d.stalls if stall.step not in hung_steps]
        advice = " Check that the loop runs inside the instrumented function."
        self.starting = None if self.open_hangs else launches[-1].starts.statement()
        """Where the ranks stand, if some have not begun to train."""
        advice = "" if self.hangs or self.failures else advice
        no_steps = [*version_doubts(launches[-1].table), f"No steps were recorded.{advice}"]
        explained = launches[-1].starts.notes and (self.starting or self.endings[0].troubled)
        doubts = diagnoses[-1].doubts if diagnoses else [] if explained else no_steps
        if self.missing_ranks:
            doubts = [f"No steps were recorded for {wording.ranks(self.missing_ranks)}.", *doubts]
        found = [*_stragglers(diagnoses), *_findings(diagnoses), *stalls]
        last = diagnoses[-1] if diagnoses else Diagnosis()
        self.diagnosis = Diagnosis(found, doubts, last.checked, last.unchecked, last.trifles)
        self.trained = next((x for x in launches[::-1] if x.table.steps), launches[-1])
        """The last launch that has steps."""
        self.overview = Overview(self.trained)
        run.notes.extend(_unseen(self.table))
        run.notes.extend(text for name, text in _REMARKS.items() if name in self.overview.remarks)

    @cached_property
    def costs(self) -> StepCosts:
        return StepCosts(self.trained.table, self.overview.code)

    @property
    def has_telling_goodput(self) -> bool:
        """A short trial's goodput says only that starting takes time."""
        if self.goodput is None:
            return False
        wall_s, startup_s = self.goodput.wall_seconds, self.goodput.lost_seconds.get(STARTUP, 0.0)
        return wall_s >= TRIAL_S or startup_s < TRIAL_STARTUP * wall_s or bool(self.restarts)

    def blamed_ranks(self, since_step: int) -> set[int]:
        """Return the ranks that stop the last launch, or else those that slow it since a step."""
        stuck = {each.rank for hang in self.hangs[: self.open_hangs] for each in hang.culprits}
        # A straggler of an earlier launch may be another machine now.
        here = {(rank, each.host) for rank, each in self.run.launches[-1].progress.items()}
        lately = (each for each in self.diagnosis.stragglers if each.last_step >= since_step)
        slow = {each.rank for each in lately if (each.rank, each.host) in here}
        return stuck or self.endings[0].culprits(self.world_size) or slow


def _unseen(table: PhaseTable) -> list[str]:
    """Name a phase that every training step has, and that this run lacks."""
    if schema.BACKWARD not in table.means:
        return []
    return [text for phase, text in _UNSEEN.items() if phase not in table.means]


def _missing_ranks(launch: Launch) -> set[int]:
    recorded = set(launch.table.ranks.numbers[launch.table.recorded].tolist())
    return set(range(launch.world_size)) - recorded if recorded else set()


def _stragglers(diagnoses: list[Diagnosis]) -> list[Straggler]:
    """Return all launches' stragglers. One that is slow in the same way again is named once."""
    merged: dict[tuple[object, ...], Straggler] = {}
    for diagnosis in diagnoses:
        seen: Counter[tuple[object, ...]] = Counter()
        for each in diagnosis.stragglers:
            seen[way := (each.rank, each.host, each.phase)] += 1
            if (earlier := merged.get((way, seen[way]))) is not None:
                first_step = min(each.first_step, earlier.first_step)
                cost_s = each.cost_seconds + earlier.cost_seconds
                each = replace(each, first_step=first_step, cost_seconds=cost_s)
            merged[way, seen[way]] = each
    return list(merged.values())


def _findings(diagnoses: list[Diagnosis]) -> list[Found]:
    """Return the findings of each kind from the last launch that has any of that kind."""
    latest = {finding.kind: diagnosis for diagnosis in diagnoses for finding in diagnosis.findings}
    return [f for kind, diagnosis in latest.items() for f in diagnosis.findings if f.kind == kind]
