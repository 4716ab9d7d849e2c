"""Inspections survive being stored, and add up to the costs of a usual step."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_train.diagnose import slower_module
from otel_train.diagnose.table import inspections, modules
from otel_train.diagnose.table.inspections import (
    HookTime,
    Inspection,
    KeptInspections,
    Loop,
    ModuleTime,
)
from otel_train.sensors.places import Place

words = st.text('ab%s*#.019 é"', max_size=12)
times = st.integers(0, 10**9).map(lambda us: us / 1e6)
counts = st.integers(0, 10**6)
places = st.none() | st.builds(Place, words, counts, words, st.none())


@given(
    st.builds(
        Inspection,
        counts,
        times,
        times,
        st.lists(st.builds(ModuleTime, words, words, counts, times, times, times), max_size=9),
        st.lists(st.builds(HookTime, words, words, places, counts, times, times), max_size=3),
        st.lists(
            st.builds(Loop, st.none() | words, words, places, counts, times, times), max_size=3
        ),
        st.lists(words, max_size=2),
    )
)
def test_what_is_stored_is_read_again(given):
    read = Inspection.loads(line := given.dumps())
    assert "\n" not in line and (read.step, read.skipped) == (given.step, given.skipped)
    for name in ("modules", "hooks", "loops"):
        assert sorted(getattr(read, name), key=repr) == sorted(getattr(given, name), key=repr)


@pytest.mark.parametrize(
    "line", ["", "[]", '{"step": 1}', '{"step":1,"phases":[1,2],"modules":[3]}']
)
def test_a_damaged_line_is_left_out(line):
    assert Inspection.loads(line) is None


def test_the_kept_ones_are_bounded_and_spread_over_the_run(monkeypatch):
    monkeypatch.setattr(inspections, "KEPT_BYTES", 10 * len(Inspection(100).dumps()))
    kept = KeptInspections()
    for step in [*range(100, 1000, 10), 990]:
        kept.add(step, Inspection(step).dumps())
    steps = [each.step for each in kept]
    assert len(steps) == 10 and steps[:2] + steps[-2:] == [100, 110, 980, 990]
    assert max(b - a for a, b in itertools.pairwise(steps)) < 300


def step(forward_s, factor=1.0):
    times = [ModuleTime(name, "MLP", 1, s * factor, 0.0, 0.0) for name, s in forward_s.items()]
    return Inspection(7, sum(each.forward_s for each in times), 0.0, times)


BLOCK = {"": "Sequential", ".0": "Linear", ".1": "ReLU", ".2": "Linear"}
LAYERS = {f"layers.{n}.{part}": 0.01 for n in range(6) for part in ("mlp", "attention")}


def test_roles_sum_repeated_blocks_and_an_odd_one_stands_out():
    roles = modules.measured([step(LAYERS | {"layers.4.mlp": 0.08, "head": 0.02})]).roles()
    assert [(str(each), round(each.seconds, 6)) for each in roles] == [
        ("layers.4.mlp (MLP)", 0.08),
        ("layers.*.attention (6 x MLP)", 0.06),
        ("layers.*.mlp (5 x MLP)", 0.05),
        ("head (MLP)", 0.02),
    ]
    assert roles[0].times_its_siblings == pytest.approx(8)


@pytest.mark.parametrize(
    ("seconds", "odd"),
    [((1, 1, 3, 4), []), ((1, 1, 3, 9), ["3"]), ((1, 9), []), ((1, 1, 1, 1.9, 1.9, 2.2), [])],
)
def test_among_many_that_differ_only_a_far_costlier_one_stands_out(seconds, odd):
    roles = modules.measured([step({str(n): each for n, each in enumerate(seconds)})]).roles()
    assert [each.name for each in roles if each.times_its_siblings] == odd


def test_only_the_numbers_of_repeated_blocks_make_a_role():
    kinds = {f"blocks.{n}{part}": kind for n in range(2) for part, kind in BLOCK.items()}
    kinds |= {f"flat.{n}": ("Conv", "Norm")[n % 2] for n in range(6)}
    roles = modules.roles_of(ModuleTime(name, kind, 1, 0, 0, 0) for name, kind in kinds.items())
    assert set(roles.values()) == {"blocks.*", "blocks.*.0", "blocks.*.1", "blocks.*.2", "flat.*"}


def test_one_disturbed_step_of_three_changes_nothing():
    costs = modules.measured([step(LAYERS), step(LAYERS | {"layers.1.mlp": 1.0}), step(LAYERS)])
    assert [each.forward_s for each in costs.modules] == pytest.approx([0.01] * 12)


def test_a_loop_never_takes_longer_than_its_phase():
    """Each step is disturbed in another module, so the modules' medians add up to too little."""
    steps = [step(LAYERS | {f"layers.{n}.mlp": 0.05}) for n in range(3)]
    for each in steps:
        each.loops = [Loop(None, "layers", None, 300, each.forward_s, 0.0)]
    costs = modules.measured(steps)
    assert [costs.loops[0].seconds, costs.forward_s] == pytest.approx([0.16, 0.16])


@pytest.mark.parametrize(
    ("after", "explained_s", "named"),
    [
        (step(LAYERS | {"layers.2.mlp": 0.05}), 0.04, "layers.2.mlp"),
        (step(LAYERS | {"new": 0.04}), 0.04, "new"),
        (step({n: 0.02 if "mlp" in n else s for n, s in LAYERS.items()}), 0.06, "layers.*.mlp"),
        (step(LAYERS, factor=1.5), 0.06, None),
        (step(LAYERS | {"layers.2.mlp": 0.02}), 0.1, None),
        (step(LAYERS | {"layers.2.mlp": 0.5}), 0.04, None),
    ],
)
def test_a_module_is_named_only_if_it_alone_explains_the_difference(after, explained_s, named):
    assert slower_module.between([step(LAYERS)], [after], "forward", explained_s) == named
