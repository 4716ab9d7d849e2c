"""Everything that the report says about a run, whatever form it is then shown in."""

from dataclasses import dataclass, replace

from otel_train import schema
from otel_train.diagnose import findings, goodput, wording
from otel_train.diagnose.diagnosis import Diagnosis, diagnose, worst_first
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.hangs import Hang, find_hangs
from otel_train.diagnose.stragglers import MOST_STALLS, Stall, Straggler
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
    stragglers: list[Straggler]
    findings: list[Finding]
    stalls: list[Stall]
    hangs: list[Hang]
    failures: list[RankFailure]
    goodput: goodput.Goodput | None
    missing_ranks: list[int]
    doubts: list[str]
    notes: list[str]

    def named_ranks(self) -> set[int]:
        stuck = {culprit.rank for hang in self.hangs for culprit in hang.culprits}
        return stuck | {straggler.rank for straggler in self.stragglers}


def summarize(run: Run) -> RunReport:
    """Diagnose each launch by itself, as a rank may be another machine in the next one."""
    launches = run.launches
    diagnoses = [diagnose(launch.timed()) for launch in launches if launch.timings.columns]
    table = phase_table(launches)
    iterations = sum(launch.timings.columns for launch in launches)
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
        table=table,
        stragglers=_stragglers(diagnoses),
        findings=_findings(diagnoses, table, launches),
        stalls=sorted(stalls, key=lambda stall: -stall.seconds)[:MOST_STALLS],
        hangs=sorted(hangs, key=lambda hang: hang.ended),
        failures=[failure for launch in reversed(launches) for failure in launch.failures],
        goodput=goodput.account([launch.timeline for launch in launches]) if iterations else None,
        missing_ranks=missing,
        doubts=doubts,
        notes=run.notes,
    )


def _no_steps(launches: list[Launch]) -> str:
    if any(launch.alarms or launch.failures for launch in launches):
        return "No steps were recorded."
    return (
        "No steps were recorded. Check that the loop runs inside the instrumented function, "
        'and that detail is not "loop".'
    )


def _missing_ranks(launch: Launch) -> set[int]:
    recorded = set(launch.timings.ranks.numbers.tolist())
    return set(range(launch.world_size)) - recorded if recorded else set()


def _stragglers(diagnoses: list[Diagnosis]) -> list[Straggler]:
    merged: dict[tuple[int, str, str], Straggler] = {}
    for diagnosis in diagnoses:
        for straggler in diagnosis.stragglers:
            key = (straggler.rank, straggler.host, straggler.phase)
            first_step = min(straggler.first_step, merged.get(key, straggler).first_step)
            merged[key] = replace(straggler, first_step=first_step)
    return sorted(
        merged.values(),
        key=lambda s: -s.excess_seconds_per_step * (abs(s.last_step - s.first_step) + 1),
    )


def _findings(
    diagnoses: list[Diagnosis], table: PhaseTable, launches: list[Launch]
) -> list[Finding]:
    # A later launch's finding replaces an earlier one's of the same kind.
    by_kind: dict[str, list[Finding]] = {}
    for diagnosis in diagnoses:
        for kind in {finding.kind for finding in diagnosis.findings}:
            by_kind[kind] = [finding for finding in diagnosis.findings if finding.kind == kind]
    found = [finding for kind in sorted(by_kind) for finding in by_kind[kind]]
    if saves := table.pauses.get(schema.CHECKPOINT_SAVE):
        timelines = [launch.timeline for launch in launches]
        steps = sum(len(timeline.steps) for timeline in timelines)
        steps_s = sum(float(timeline.iteration_s.sum()) for timeline in timelines)
        stall = findings.checkpoint_stall(saves.count, saves.count * saves.mean, steps, steps_s)
        found += [stall] if stall else []
    return worst_first(found)
