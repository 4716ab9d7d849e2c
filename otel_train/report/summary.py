"""Everything that the report says about a run, whatever form it is then shown in."""

from collections import Counter
from dataclasses import dataclass, replace

from otel_train.diagnose import goodput, wording
from otel_train.diagnose.diagnosis import Diagnosis, diagnose
from otel_train.diagnose.findings import Found, Straggler
from otel_train.diagnose.hangs import Hang, find_hangs
from otel_train.report.collect import RankFailure
from otel_train.report.launch import Launch
from otel_train.report.phases import PhaseTable, phase_table
from otel_train.report.run import Run


@dataclass(frozen=True, kw_only=True, slots=True)
class RunReport:
    run_id: str
    run_name: str | None
    world_size: int
    launches: int
    iterations: int
    table: PhaseTable
    diagnosis: Diagnosis
    hangs: list[Hang]
    failures: list[RankFailure]
    goodput: goodput.Goodput | None
    missing_ranks: list[int]
    notes: list[str]

    def named_ranks(self) -> set[int]:
        stuck = {culprit.rank for hang in self.hangs for culprit in hang.culprits}
        return stuck | {straggler.rank for straggler in self.diagnosis.stragglers}


def summarize(run: Run) -> RunReport:
    """Diagnose each launch by itself, as a rank may be another machine in the next one."""
    launches = run.launches
    diagnoses = [diagnose(launch.table) for launch in launches if launch.table.steps]
    iterations = sum(launch.table.steps for launch in launches)
    missing = sorted({rank for launch in launches for rank in _missing_ranks(launch)})
    doubts = diagnoses[-1].doubts if diagnoses else [_no_steps(launches)]
    if missing:
        doubts = [f"No steps were recorded for {wording.ranks(missing)}.", *doubts]
    hangs = [
        hang
        for launch in reversed(launches)
        for hang in find_hangs(launch.alarms, launch.progress, launch.world_size)
    ]
    hung_steps = {culprit.step for hang in hangs for culprit in hang.culprits}
    stalls = [s for diagnosis in diagnoses for s in diagnosis.stalls if s.step not in hung_steps]
    return RunReport(
        run_id=run.id,
        run_name=run.name,
        world_size=launches[-1].world_size,
        launches=len(launches),
        iterations=iterations,
        table=phase_table([launch.table for launch in launches]),
        diagnosis=Diagnosis([*_stragglers(diagnoses), *_findings(diagnoses), *stalls], doubts),
        hangs=sorted(hangs, key=lambda hang: hang.ended),
        failures=[failure for launch in reversed(launches) for failure in launch.failures],
        goodput=goodput.account([launch.time for launch in launches]) if iterations else None,
        missing_ranks=missing,
        notes=run.notes,
    )


def _no_steps(launches: list[Launch]) -> str:
    if any(launch.alarms or launch.failures for launch in launches):
        return "No steps were recorded."
    return "No steps were recorded. Check that the loop runs inside the instrumented function."


def _missing_ranks(launch: Launch) -> set[int]:
    recorded = set(launch.table.ranks.numbers[launch.table.recorded].tolist())
    return set(range(launch.world_size)) - recorded if recorded else set()


def _stragglers(diagnoses: list[Diagnosis]) -> list[Straggler]:
    """A rank that is slow in the same way in several launches is named once."""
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
    """A later launch's findings replace an earlier one's of the same kind."""
    latest = {finding.kind: diagnosis for diagnosis in diagnoses for finding in diagnosis.findings}
    return [f for kind, diagnosis in latest.items() for f in diagnosis.findings if f.kind == kind]
