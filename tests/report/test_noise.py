"""The gate tells a change of the code from a slow spell of the machine."""

from dataclasses import replace

import numpy as np
import pytest

from otel_train.base import schema
from otel_train.diagnose.table.inspections import Inspection, ModuleTime
from otel_train.diagnose.table.notes import Notes
from otel_train.diagnose.table.rows import ON_HOST
from otel_train.sensors.places import Place
from otel_train.store.otlp import steps
from otel_train.store.reader.run import run_of
from otel_train.views import gate, verdict
from otel_train.views.comparing.baseline import compare
from otel_train.views.grids import tables
from otel_train.views.summary import RunReport
from tests.diagnose.synthetic import USUAL_S, Job, windows

STEPS = 160
ON_CPU = {schema.HOST_CPU: 1, schema.HOST_THREADS: 1, schema.HOST_CORES: 2}


def report_from(timings, name="main", places=None):
    """`places` gives each rank's seconds a step, by phase and function."""
    requests = []
    for each in next(windows(timings, timings.columns)):
        notes = Notes(0, timings.columns - 1, timings.columns, timings.columns)
        for (phase, function), seconds in (places[each.rank] if places else {}).items():
            notes.samples[None, phase, Place("a.py", 1, function, None)] = seconds * timings.columns
        resource = {
            schema.RUN_ID: name,
            schema.LAUNCH_ID: name,
            schema.RANK: each.rank,
            schema.SKIP_FIRST_STEPS: 0,
        }
        resource |= {schema.WORLD_SIZE: len(timings.ranks.hosts), schema.SERVICE_NAME: "job"}
        requests.append(steps.encode(each.packed._replace(notes=notes.dumps()), resource, 0))
    return RunReport(run_of(requests))


def run(machine=1.0, *, seed=0, extra_s=0.0, name="main", readings=ON_CPU, places=None):
    """`machine` is how many times longer each step computes."""
    job = Job.healthy(1, STEPS, seed=seed)
    job.communication_s = 0
    job.work["other"] += extra_s
    for table in job.work.values():
        table *= machine
    timings = job.timings()
    columns = {name: np.full((1, STEPS), value, float) for name, value in readings.items()}
    return report_from(replace(timings, tables=timings.tables | columns), name, places)


def failures(new, *bases):
    return gate.failures(["regression", "inconclusive"], new, compare(new, *bases))


def spells(seed):
    """A core that is up to a third slower, for 20 steps at a time."""
    return np.repeat(np.random.default_rng(seed).choice([1, 1, 1.15, 1.33], STEPS // 20), 20)


def test_reruns_on_a_machine_with_slow_spells_pass():
    pairs = [(run(spells(n), seed=n), run(spells(-n % 99), seed=n + 50)) for n in range(1, 11)]
    assert max(compare(*pair).speed.slower_percent for pair in pairs) > 7
    assert [failures(*pair) for pair in pairs] == [[]] * 10


def test_a_new_line_is_found_on_that_machine():
    pairs = [(run(spells(n), extra_s=0.02), run(spells(-n % 99), seed=n)) for n in range(1, 11)]
    assert sum(failures(*pair) == ["regression"] for pair in pairs) >= 9


def test_a_core_that_is_slower_for_a_whole_run_passes_and_the_verdict_says_so():
    new, base = run(1.13, seed=1), run()
    assert failures(new, base) == [] and compare(new, base).slower == []
    [said, *_] = verdict.statements(new, compare(new, base))
    assert said.headline.startswith("This run is 13% slower than run main, which is within the noi")


def test_a_busy_gpu_does_not_follow_the_cores():
    on_gpu = ON_CPU | {schema.GPU_UTILIZATION: 0.98, ON_HOST["other"]: 0.001}
    assert failures(run(1.08, seed=1, readings=on_gpu), run(readings=on_gpu)) == ["regression"]


def test_a_pattern_that_both_runs_have_is_no_noise():
    longer_and_longer = np.linspace(1, 3, STEPS)
    assert failures(run(1.2 * longer_and_longer, seed=1), run(longer_and_longer)) == ["regression"]


@pytest.mark.parametrize(
    ("slower", "threads", "found"), [(2, 1, []), (2.5, 1, ["regression"]), (2, 4, ["regression"])]
)
def test_waits_for_a_core_count_only_if_the_job_causes_them(slower, threads, found):
    crowded = {schema.HOST_CPU: 0.5, schema.HOST_CPU_WAIT: 0.5, schema.HOST_THREADS: threads}
    assert failures(run(slower, seed=1, readings=ON_CPU | crowded), run()) == found


@pytest.mark.parametrize(
    ("reruns", "slower", "found"),
    [([1, 1.01, 0.99, 1], 1.12, ["regression"]), ([1, 0.92, 1.1, 1.18], 1.28, [])],
)
def test_several_baselines_measure_the_noise(reruns, slower, found):
    bases = [run(each, seed=n, name=f"main{n}") for n, each in enumerate(reruns)]
    new = run(slower, seed=9)
    assert failures(new, bases[0]) != found
    assert failures(new, *bases) == found
    assert compare(new, *bases).run_id == compare(new, *bases[::-1]).run_id


def test_a_large_slowdown_within_the_noise_is_no_all_clear():
    wild = np.repeat([1, 1, 2, 1, 1, 1.8, 1, 1], STEPS // 8)
    assert failures(run(wild, seed=1), run()) == ["inconclusive"]


def test_a_problem_comes_before_the_word_that_nothing_has_changed():
    new, base = run(extra_s=0.1, seed=1), run(extra_s=0.1)
    said = verdict.statements(new, compare(new, base))
    assert [each.status for each in said] == ["finding", "healthy"]


def test_a_speed_up_has_the_headline_and_its_lines():
    log = {("other", "main"): 0.002}
    base = run(extra_s=0.025, places=[log | {("other", "plot"): 0.025}])
    new = run(seed=1, name="new", places=[log])
    [said, *_] = verdict.statements(new, compare(new, base))
    assert (said.status, said.headline) == ("healthy", "This run is 25% faster than run main.")
    assert said.code == "In the code: plot (a.py:1), 25.0 ms a step less than before."
    assert gate.failures(["any"], new, compare(new, base)) == []


@pytest.mark.parametrize(("ranks", "phase"), [(2, "dataloading"), (4, "forward")])
def test_a_slow_ranks_line_costs_the_same_wherever_it_is_shown(ranks, phase):
    def report(extra_s):
        job = Job.healthy(ranks, STEPS, noise=0.001)
        places = [{(phase, "usual"): USUAL_S[phase]} for _ in range(ranks)]
        job.work[phase][1] += extra_s
        places[1] |= {(phase, "decode"): extra_s} if extra_s else {}
        return report_from(job.timings(), places=places)

    slow = report(0.08)
    grid = tables.code(slow)
    assert grid.headers[2:] == ["mean of ranks", "on rank 1"]
    assert [phase, "decode (a.py:1)", f"{80 / ranks:.1f} ms", "80.0 ms"] in grid.rows
    for [place] in (slow.diagnosis.stragglers[0].code, compare(slow, report(0)).code):
        assert place.seconds_per_step == pytest.approx(0.08, 0.01)


def with_layers(count, machine):
    """Each layer computes for a fifth of the baseline's forward and backward passes."""
    summary = run(machine * count / 5, seed=count)
    times = [ModuleTime(f"layers.{n}", "Layer", 1, 0.01, 0.02, 0.0) for n in range(count)]
    line = Inspection(7, 0.01 * count, 0.02 * count, times).dumps()
    summary.trained.table.inspections[0].add(0, line)
    return summary


@pytest.mark.parametrize(("layers", "machine", "found"), [(6, 0.95, True), (5, 1.14, False)])
def test_a_new_layer_is_told_from_a_machine_that_is_as_much_slower(layers, machine, found):
    assert failures(with_layers(layers, machine), with_layers(5, 1)) == ["regression"] * found
