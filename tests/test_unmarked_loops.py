"""Loops with no optimizer, no loader or no word of their resume, and no line by hand."""

import copy
import pickle
import queue
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch

import otel_train as ot
from otel_train.store.reader.run import read_run
from otel_train.testing import capture
from otel_train.views.document import document
from otel_train.views.summary import RunReport
from tests.frameworks.reading import MICRO, UNFED, inside, updates
from tests.models import BATCH, STEP, evaluate, loader, setup, update

X = torch.ones(2, 4)


def traced(function, **settings):
    with capture(**settings) as captured:
        ot.instrument(function)()
    return captured


def in_place(weight):
    with torch.no_grad():
        weight -= 0.1 * weight.grad
    weight.grad.zero_()


def through_data(weight):
    weight.data -= 0.1 * weight.grad
    weight.grad.data.zero_()


@pytest.mark.parametrize("change", [in_place, through_data])
@pytest.mark.parametrize("fed", [True, False])
def test_updates_without_an_optimizer(change, fed, warned):
    model, _ = setup()

    def train():
        for _ in range(2):
            for number, batch in enumerate(loader(6) if fed else [X] * 6):
                model(batch).square().mean().backward()
                for weight in model.parameters() if number % 2 else ():
                    change(weight)
            evaluate(model, loader(2))

    step = ("iteration", MICRO[not fed :] * 2)
    assert inside(traced(train)) == [step, step, step, ("validation_loop", [BATCH] * 2)] * 2
    assert warned() == []


def get_batch():
    time.sleep(0.01)
    return X


class Shards:
    def next_batch(self):
        return get_batch()


@pytest.mark.parametrize("method", [False, True])
def test_batches_from_a_function(method):
    (model, optimizer), shards, before = setup(), Shards(), (get_batch, Shards.next_batch)

    def train():
        for _ in range(3):
            update(model, optimizer, shards.next_batch() if method else get_batch())
        assert pickle.loads(pickle.dumps(shards.next_batch)).__name__ == "next_batch"

    captured = traced(train)
    assert inside(captured) == [UNFED, STEP, STEP]
    assert min(span["duration_s"] for span in captured.named("dataloading")) >= 0.01
    assert (get_batch, Shards.next_batch) == before


def test_a_function_that_fetches_ahead_and_for_evaluation_as_in_nanogpt():
    model, optimizer = setup()

    def train():
        batch = get_batch()
        for step in range(4):
            if step % 2 == 0:
                evaluate(model, (get_batch() for _ in range(2)))
            loss = model(batch).sum()
            batch = get_batch()
            loss.backward()
            optimizer.step()
        assert pickle.loads(pickle.dumps(get_batch)) is copy.deepcopy(get_batch) is get_batch

    validation = ("validation_loop", [("iteration", ["forward"])] * 2)
    ahead = ("iteration", ["forward", "dataloading", "backward", "optimizer_step"])
    assert inside(traced(train)) == [validation, UNFED, ahead, validation, ahead, ahead]


def test_a_function_of_that_name_is_left_alone_where_there_is_a_loader():
    model, optimizer = setup()

    def train():
        for batch in loader(3):
            update(model, optimizer, batch)
            get_batch()

    assert inside(traced(train)) == [STEP] * 3


def test_batches_from_a_prefetching_thread_beside_other_queues():
    (model, optimizer), batches, results = setup(), queue.Queue(1), queue.Queue()

    def prefetch():
        for batch in [*loader(3), None] * 2:
            batches.put(batch)

    def train():
        threading.Thread(target=prefetch).start()
        for _ in range(2):
            while (batch := batches.get()) is not None:
                results.put(model(batch).sum())
                results.get().backward()
                optimizer.step()
                results.put("done")
                results.get()

    captured = traced(train)
    assert inside(captured) == [UNFED, *[STEP] * 5]
    assert updates(captured, "epoch") == [0, 0, 0, 1, 1, 1]
    assert updates(captured, "samples")[1:] == [8] * 5


def launch(steps, kind=torch.optim.Adam, *, inside=True, saves=True, dies=False, **settings):
    model, _ = setup()
    optimizer = kind(model.parameters(), lr=0.01)

    def resume():
        if Path("saved.pt").exists():
            optimizer.load_state_dict(torch.load("saved.pt"))

    def train():
        inside and resume()
        for batch in loader(steps):
            update(model, optimizer, batch)
        saves and torch.save(optimizer.state_dict(), "saved.pt")
        if dies:
            raise MemoryError

    inside or resume()
    try:
        ot.instrument(run_id="one", **settings)(train)()
    except MemoryError:
        assert dies
    ot.shutdown()
    run = read_run(Path("otel_runs"))
    return run.launches[-1].table.first_steps[0], document(RunReport(run), None)


def repeated(report):
    return "repeated_steps" in report["goodput"]["lost_seconds"]


@pytest.mark.parametrize("inside", [True, False])
def test_a_resume_takes_its_step_from_the_optimizer(inside):
    launch(6, inside=inside)
    first_step, report = launch(6, inside=inside, saves=False)
    assert (first_step, repeated(report), report["notes"]) == (6, False, [])
    first_step, report = launch(6, inside=inside)
    assert (first_step, repeated(report)) == (6, True)


def test_where_the_step_is_unknown_none_is_called_repeated():
    launch(6, torch.optim.SGD)
    first_step, report = launch(6, torch.optim.SGD)
    assert (first_step, repeated(report)) == (0, False)
    assert ["ot.set_step" in note for note in report["notes"]] == [True]


def test_a_job_that_died_before_any_save_repeats_its_steps():
    launch(6, saves=False, dies=True)
    assert repeated(launch(6)[1])


def test_the_users_word_wins():
    launch(6)
    assert launch(2, first_step=100)[0] == 100


def test_neither_a_warm_up_nor_a_rollback_is_a_resume():
    model, _ = setup()
    optimizer = torch.optim.Adam(model.parameters())
    update(model, optimizer, X)
    state = copy.deepcopy(optimizer.state_dict())

    def train():
        for batch in loader(3):
            update(model, optimizer, batch)
            optimizer.load_state_dict(state)

    assert updates(traced(train)) == [0, 1, 2]


def test_gradients_that_are_set_aside_are_no_update_where_there_is_an_optimizer():
    def train():
        model, optimizer = setup()
        for _ in range(2):
            model(X).sum().backward()
            model.zero_grad()
            update(model, optimizer, X)

    assert updates(traced(train)) == [0, 1]


def test_one_row_of_packed_tokens_is_not_so_many_samples():
    model, optimizer = setup()
    packed = {"input": torch.ones(512), "positions": torch.arange(512)}, torch.ones(512)

    def train():
        for _ in ot.iterations([(packed, {})] * 2):
            update(model, optimizer, X)

    captured = traced(train)
    assert (updates(captured, "tokens"), updates(captured, "samples")) == ([512] * 2, [None] * 2)


@pytest.mark.parametrize("updates_a_batch", [1, 3])
def test_a_timed_function_changes_neither_the_steps_nor_what_stays_alive(updates_a_batch):
    (model, optimizer), teacher = setup(), setup()[0].eval()

    def train():
        first = None
        for _ in range(4):
            with torch.no_grad():
                teacher(X)
            batch = get_batch()
            for _ in range(updates_a_batch):
                output = model(batch)
                output.sum().backward()
                optimizer.step()
                first = first or weakref.ref(output)
        assert first() is None

    captured = traced(train)
    assert updates(captured) == list(range(4 * updates_a_batch))
    assert len(captured.named("dataloading")) == 3 and not captured.named("validation_loop")


def test_no_queue_is_a_source_of_batches_beside_a_loader():
    (model, optimizer), features = setup(), queue.Queue()
    batches = loader(5, num_workers=1, persistent_workers=True, multiprocessing_context="fork")

    def train():
        for _ in range(2):
            for _, batch in zip(range(2), batches, strict=False):
                update(model, optimizer, batch)
                features.put(batch)
                features.get_nowait()

    captured = traced(train)
    assert inside(captured) == [STEP] * 4
    assert (updates(captured, "samples"), updates(captured, "epoch")) == ([8] * 4, [0, 0, 1, 1])


def test_neither_new_gradients_nor_a_forward_that_changes_weights_is_an_update():
    model = torch.nn.Embedding(4, 4, max_norm=0.1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def train():
        for _ in range(3):
            for row in range(3):
                model.zero_grad()
                model(torch.tensor([row])).sum().backward()
            optimizer.step()

    assert updates(traced(train)) == [0, 1, 2]


def test_an_optimizers_count_that_fits_no_save_is_not_believed():
    @ot.instrument(run_id="one")
    def unfreezes():
        model, _ = setup()
        for steps in (8, 2):
            optimizer = torch.optim.Adam(model.parameters())
            for batch in loader(steps):
                update(model, optimizer, batch)
        torch.save(optimizer.state_dict(), "saved.pt")

    unfreezes()
    ot.shutdown()
    first_step, report = launch(6)
    assert (first_step, repeated(report), len(report["notes"])) == (2, False, 1)
