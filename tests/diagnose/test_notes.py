import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_train.diagnose.table import notes as limits
from otel_train.diagnose.table.code import Code, KeptNotes
from otel_train.diagnose.table.notes import Notes, Recompile, StepNotes
from otel_train.sensors.paths import Call, named, names_of
from otel_train.sensors.places import Place

texts = st.text(max_size=8)
places = st.builds(Place, texts, st.integers(0, 9999), texts, st.none() | texts)
seconds = st.integers(1, 10**6).map(lambda ms: ms / 1000)
steps = st.builds(
    StepNotes,
    st.lists(
        st.tuples(st.sampled_from(["forward", "other"]), places, seconds), min_size=1, max_size=3
    ),
    st.lists(st.builds(Recompile, places, texts), max_size=2),
    st.dictionaries(texts, seconds, max_size=2),
    st.none() | st.floats(),
)
json_values = st.recursive(
    st.none() | st.integers(-5, 5) | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=12,
)
HERE = Place("train.py", 1, "main", None)
PATH = Call("Job.main", "train.py", 1, 3), Call("Linear.forward")


def sampled(place, path):
    notes = StepNotes()
    notes.add_sample("forward", place, path, 1.0)
    return notes


def notes_of(each_step, first=0):
    notes = Notes()
    for step, step_notes in enumerate(each_step, first):
        notes.add(step, step_notes, timed=True)
    return notes


@given(st.lists(steps, min_size=1, max_size=5))
def test_notes_come_back_as_they_were(each_step):
    notes = notes_of(each_step, first=7)
    loaded = Notes.loads(notes.dumps())
    assert (loaded.first_step, loaded.last_step, loaded.steps) == (
        7,
        notes.last_step,
        len(each_step),
    )
    assert (loaded.recompiles, loaded.losses) == (notes.recompiles, notes.losses)
    assert loaded.samples == pytest.approx(notes.samples)
    assert loaded.spans == pytest.approx(notes.spans)


@given(
    st.sampled_from(
        [
            *("steps", "places", "samples", "recompiles", "spans", "losses"),
            "names",
            "files",
            "calls",
            "paths",
        ]
    ),
    json_values,
)
def test_notes_that_were_changed_on_their_way_break_nothing(field, value):
    fields = orjson.loads(notes_of([sampled(HERE, PATH)]).dumps())
    kept, code = KeptNotes(10**6), Code()
    kept.add(0, orjson.dumps(fields | {field: value}).decode())
    code.notes[0] = kept
    assert all(spent_s >= 0 for spent_s in code.costs([0], range(-9, 9), ["forward"]).values())
    assert all(s >= 0 for through in code.paths([0]).values() for s in through.values())


def test_paths_and_names_come_back_but_those_of_a_warm_up_do_not():
    notes = notes_of([sampled(named(HERE, "Job.main", 3), PATH)] * 2, first=1)
    notes.add(0, sampled(HERE, (Call("compile"),)), timed=False)
    loaded = Notes.loads(notes.dumps())
    assert loaded.paths == {("forward", HERE, PATH): 2.0}
    assert {names_of(place) for _, _, place in loaded.samples} == {("Job.main", 3)}


def test_the_size_of_paths_is_bounded():
    def step(number):
        return sampled(HERE, tuple(Call("f" * 999, f"{number}/{n}" * 999, n) for n in range(25)))

    text = notes_of(map(step, range(200))).dumps()
    assert len(text) < limits.MOST_CALLS * (2 * limits.LONGEST_TEXT + 100)
    assert Notes.loads(text).paths


def test_the_size_is_bounded_and_the_costliest_place_stays():
    def step(number):
        place = Place("\udcff" + "d/" * 5000, number, "f" * 5000, None)
        return StepNotes([("forward", place, 1 + (number == 1234))], spans={str(number): 1.0})

    text = notes_of(map(step, range(3000))).dumps()
    assert len(text) < limits.MOST_PLACES * (2 * limits.LONGEST_TEXT + 100)
    loaded = Notes.loads(text)
    assert max(loaded.samples, key=loaded.samples.get)[0] == 1234
    assert len(loaded.spans) == limits.MOST_NAMES


def test_a_long_runs_notes_are_thinned_evenly_and_keep_their_mean():
    kept, code = KeptNotes(5000), Code()
    for step in [*range(1000), 0]:
        kept.add(step, notes_of([StepNotes([("forward", HERE, 0.5)])], step).dumps())
    code.notes[0] = kept
    numbers = [notes.first_step for notes in kept]
    assert (numbers[0], numbers[-1], len(numbers) < 60) == (0, 999, True)
    for stretch in (range(100), range(900, 1000)):
        assert code.costs([0], stretch, ["forward"]) == {HERE: 0.5}
