"""Untouched loops, and the spans that the hooks find in them."""

import gc
import random
import threading
import time

import numpy
import pytest
import torch
from torch import nn

import otel_train as ot
from otel_train.testing import capture
from tests.models import BATCH, STEP, Slow, evaluate, loader, setup, update, weights

UNFED = ("iteration", ["forward", "backward", "optimizer_step"])


def trace(loop, **settings):
    """Run `loop(model, optimizer)` under the decorator."""
    model, optimizer = setup()
    with capture(**settings) as captured:
        ot.instrument(loop)(model, optimizer)
    return captured


def inside(captured):
    [(name, children)] = captured.tree()
    assert name == "training_loop"
    return children


def values(spans, key):
    return [span["attributes"].get(f"train.{key}") for span in spans]


def test_an_ordinary_loop(tmp_path):
    @ot.instrument
    def train():
        model, optimizer = setup()
        criterion = nn.MSELoss()
        for _ in range(2):
            for batch in loader(2):
                criterion(model(batch), batch[:, :1]).backward()
                optimizer.step()
            evaluate(model, loader(2))
            torch.save(model.state_dict(), "model.pt")
        torch.load("model.pt")

    with capture() as captured:
        train()
    epoch = [STEP, STEP, ("validation_loop", [BATCH, BATCH]), "checkpoint_save"]
    assert inside(captured) == ["optimizer_init", *epoch, *epoch, "checkpoint_load"]
    training = captured.named("iteration", mode="train")
    assert values(training, "step") == values(captured.named("backward"), "step") == [0, 1, 2, 3]
    assert values(training, "epoch") == [0, 0, 1, 1]
    assert values(captured.named("validation_loop"), "step") == [2, 4]
    assert values(captured.named("validation_loop"), "iterations") == [2, 2]
    assert values(captured.named("iteration", mode="validation"), "batch") == [0, 1, 0, 1]
    assert captured.named("checkpoint_save")[1]["attributes"] == {
        "train.rank": 0,
        "train.step": 4,
        "train.checkpoint.mode": "sync",
        "train.checkpoint.path": "model.pt",
        "train.checkpoint.bytes": (tmp_path / "model.pt").stat().st_size,
    }
    for span in captured.spans:
        if parent := captured.parent(span):
            assert parent["start_ns"] <= span["start_ns"] <= span["end_ns"] <= parent["end_ns"]


@pytest.mark.parametrize("phase", ["dataloading", "forward", "backward", "optimizer_step"])
def test_a_planted_delay_is_in_its_own_span(phase):
    delays = {name: 0.15 if name == phase else 0 for name in STEP[1]}

    def loop(model, optimizer):
        model.append(Slow(delays["forward"], delays["backward"]))
        optimizer.register_step_pre_hook(lambda *args: time.sleep(delays["optimizer_step"]))
        for batch in loader(3, delay_s=delays["dataloading"]):
            update(model, optimizer, batch)

    captured = trace(loop)
    shortest = {name: min(span["duration_s"] for span in captured.named(name)) for name in delays}
    assert [name for name in delays if shortest[name] >= 0.15] == [phase]


def test_weights_losses_and_random_streams_are_bit_identical(receiver):
    def train():
        random.seed(1)
        numpy.random.seed(1)
        model, optimizer = setup()
        losses = []
        for batch in loader(30, shuffle=True):
            losses.append(update(model, optimizer, batch).item())
            ot.log(loss=losses[-1]) if traced else None
            ot.flush()
        states = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state()
        return weights(model), losses, states[0], states[1], states[2].tolist()

    traced = False
    plain = train()
    traced = True
    assert ot.instrument(endpoint=receiver.url, log_every=5)(train)() == plain
    assert len(receiver.received().named("iteration")) == 30


def accumulate(model, optimizer, fail_at=None):
    for index, batch in enumerate(loader(10)):
        loss = model(batch).mean()
        if index == fail_at:
            raise ValueError("out of memory")
        loss.backward()
        ot.log(samples=len(batch))
        if index % 4 == 3 or index == 9:
            optimizer.step()


def test_accumulation():
    captured = trace(accumulate)
    assert [len(captured.named(name)) for name in STEP[1]] == [10, 10, 10, 3]
    assert values(captured.named("iteration"), "samples") == [32, 32, 16]
    for name in ("dataloading", "forward", "backward"):
        assert values(captured.named(name), "microbatch") == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]


def test_a_crash_in_mid_accumulation_exports_the_unfinished_step():
    with capture() as captured, pytest.raises(ValueError, match="out of memory"):
        ot.instrument(accumulate)(*setup(), fail_at=6)
    done, failed = captured.named("iteration")
    assert (done["status"], failed["status"]) == ("UNSET", "ERROR")
    [event] = failed["events"]
    assert event["name"] == "exception"
    assert event["attributes"]["exception.type"] == "ValueError"
    assert event["attributes"]["exception.message"] == "out of memory"
    assert "in accumulate" in event["attributes"]["exception.stacktrace"]
    assert len(captured.named("forward")) == 7


def test_validation_in_mid_accumulation_is_no_micro_batch():
    def loop(model, optimizer):
        for index, batch in enumerate(loader(2)):
            model(batch).mean().backward()
            if index == 0:
                evaluate(model, loader(2))
        optimizer.step()

    captured = trace(loop)
    micro = ["dataloading", "forward", "backward"]
    validation = ("validation_loop", [BATCH, BATCH])
    assert inside(captured) == [("iteration", [*micro, validation, *micro, "optimizer_step"])]


def test_two_loaders_feed_one_update():
    def loop(model, optimizer):
        extra = iter(loader(2))
        for batch in loader(2):
            model(batch).mean().backward()
            ot.log(samples=1)
            second = next(extra)
            ot.log(samples=2)
            update(model, optimizer, second)

    captured = trace(loop)
    assert inside(captured) == [("iteration", [*STEP[1][:3], *STEP[1]])] * 2
    assert values(captured.named("iteration"), "samples") == [3, 3]


def test_a_frozen_teacher_and_a_model_left_in_eval_mode_are_training():
    def loop(model, optimizer):
        teacher = nn.Linear(4, 1).eval()
        model.eval()
        for batch in loader(3):
            with torch.no_grad():
                target = teacher(batch)
            (model(batch) - target).mean().backward()
            optimizer.step()

    assert inside(trace(loop)) == [STEP] * 3


def test_validation_without_no_grad():
    def loop(model, optimizer):
        for _ in range(2):
            model.train()
            for batch in loader(1):
                update(model, optimizer, batch)
            model.eval()
            for batch in loader(2):
                nn.MSELoss()(model(batch), batch[:, :1])

    assert inside(trace(loop)) == [STEP, ("validation_loop", [BATCH, BATCH])] * 2


def test_validation_before_training_and_in_mid_epoch():
    def loop(model, optimizer):
        evaluate(model, loader(1))
        for index, batch in enumerate(loader(3)):
            update(model, optimizer, batch)
            if index == 1:
                evaluate(model, loader(2))

    captured = trace(loop)
    assert inside(captured) == [
        ("validation_loop", [BATCH]),
        STEP,
        STEP,
        ("validation_loop", [BATCH, BATCH]),
        STEP,
    ]
    assert values(captured.named("iteration", mode="train"), "epoch") == [0, 0, 0]


def test_no_loader_at_all():
    def loop(model, optimizer):
        batch = torch.ones(2, 4)
        for _ in range(2):
            evaluate(model, [batch, batch])
            update(model, optimizer, batch)
            update(model, optimizer, batch)

    validation = ("validation_loop", [("iteration", ["forward"])] * 2)
    assert inside(trace(loop)) == [validation, UNFED, UNFED] * 2


def test_two_optimizers_between_fetches_are_one_iteration():
    def loop(model, optimizer):
        critic, second = setup()
        for batch in loader(2):
            update(critic, second, batch)
            update(model, optimizer, batch)

    assert inside(trace(loop)) == ["optimizer_init", *[("iteration", STEP[1] + UNFED[1])] * 2]


def test_a_fetch_before_break_is_no_iteration():
    def loop(model, optimizer):
        for index, batch in enumerate(loader(5)):
            if index == 2:
                break
            update(model, optimizer, batch)

    assert inside(trace(loop)) == [STEP, STEP, "dataloading"]


def test_a_step_that_the_scaler_skips_ends_its_iteration():
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        for index, batch in enumerate(loader(3)):
            loss = model(batch).mean() * (float("inf") if index == 1 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    captured = trace(loop)
    assert inside(captured) == [STEP] * 3
    assert values(captured.named("optimizer_step"), "skipped") == [None, True, None]


def test_training_goes_on_after_a_step_that_raised():
    def loop(model, optimizer):
        for index, batch in enumerate(loader(3)):
            hook = optimizer.register_step_pre_hook(
                lambda *args, index=index: 1 / (index - 1) and None
            )
            try:
                update(model, optimizer, batch)
            except ZeroDivisionError:
                assert index == 1
            hook.remove()

    captured = trace(loop)
    assert inside(captured) == [STEP] * 3
    assert [s["status"] for s in captured.named("optimizer_step")] == ["UNSET", "ERROR", "UNSET"]


def test_modules_and_files_inside_a_dataset_belong_to_dataloading():
    torch.save(torch.ones(4), "sample.pt")

    class Files(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return nn.Identity()(torch.load("sample.pt"))

    def loop(model, optimizer):
        for batch in torch.utils.data.DataLoader(Files()):
            update(model, optimizer, batch)

    assert inside(trace(loop)) == [STEP] * 2


def by_hand_forward(model, optimizer):
    for batch in loader(2):
        with ot.forward(mine=True):
            output = model(batch)
        nn.MSELoss()(output, batch[:, :1]).backward()
        optimizer.step()


def by_hand_inside_the_model(model, optimizer):
    model.forward = ot.forward(mine=True)(model.forward)
    for batch in loader(2):
        update(model, optimizer, batch)


def by_hand_iteration(model, optimizer):
    for batch in loader(2):
        with ot.iteration(mine=True):
            update(model, optimizer, batch)


def by_hand_dataloading(model, optimizer):
    batches = iter(loader(2))
    for _ in range(2):
        with ot.dataloading(mine=True):
            batch = next(batches)
        update(model, optimizer, batch)


def by_hand_everything(model, optimizer):
    with ot.training_loop():
        for batch in ot.iterations(loader(2)):
            with ot.forward():
                loss = model(batch).mean()
            with ot.backward(mine=True):
                loss.backward()
            with ot.optimizer_step():
                optimizer.step()


@pytest.mark.parametrize(
    "loop",
    [
        by_hand_forward,
        by_hand_inside_the_model,
        by_hand_iteration,
        by_hand_dataloading,
        by_hand_everything,
    ],
)
def test_a_phase_placed_by_hand_wins(loop):
    captured = trace(loop)
    assert inside(captured) == [STEP] * 2
    assert values([span for span in captured.spans if "mine" in span["attributes"]], "step") == [
        0,
        1,
    ]


def test_hooks_find_the_batches_of_a_validation_placed_by_hand():
    def loop(model, optimizer):
        for batch in loader(2):
            update(model, optimizer, batch)
            with ot.validation():
                evaluate(model, loader(2))

    assert inside(trace(loop)) == [STEP, ("validation_loop", [BATCH, BATCH])] * 2


def test_hooks_find_validation_inside_iterations_placed_by_hand():
    def loop(model, optimizer):
        for batch in ot.iterations(loader(2)):
            update(model, optimizer, batch)
            evaluate(model, loader(2))

    captured = trace(loop)
    assert inside(captured) == [STEP, ("validation_loop", [BATCH, BATCH])] * 2
    assert values(captured.named("validation_loop"), "step") == [1, 2]


def test_spans_of_the_users_need_not_line_up_with_iterations(warned):
    def loop(model, optimizer):
        with ot.span("epoch"):
            for batch in loader(2):
                update(model, optimizer, batch)
                with ot.span("ema"):
                    pass
        with ot.span("test"):
            evaluate(model, loader(1))

    step = ("iteration", [*STEP[1], "ema"])
    assert inside(trace(loop)) == ["epoch", step, step, "test", ("validation_loop", [BATCH])]
    assert warned() == []


def test_evaluation_and_saving_are_apart_from_the_step_time():
    class SlowToSave:
        def __reduce__(self):
            time.sleep(0.4)
            return int, ()

    def loop(model, optimizer):
        for _ in range(2):
            for batch in loader(5, delay_s=0.02):
                update(model, optimizer, batch)
            evaluate(model, loader(2, delay_s=0.2))
            torch.save(SlowToSave(), "model.pt")

    captured = trace(loop, log_every=10)
    timed = captured.named("iteration", mode="train")[1:]
    fetches = [span for span in captured.named("dataloading") if captured.parent(span) in timed]
    [row] = [row for row in captured.rows if "profiler/avg_iteration_time" in row]
    for key, spans in (("avg_iteration_time", timed), ("data_loading_time", fetches)):
        assert row[f"profiler/{key}"] == pytest.approx(sum(s["duration_s"] for s in spans) / 9)
    for interlude in captured.named("validation_loop") + captured.named("checkpoint_save"):
        assert interlude["duration_s"] >= 0.4
        assert all(
            step["end_ns"] <= interlude["start_ns"] or interlude["end_ns"] <= step["start_ns"]
            for step in timed
        )
    assert row["profiler/checkpoint_save_time"] >= 0.4


def test_a_long_garbage_collection_gets_a_span():
    def loop(model, optimizer):
        for batch in loader(1):
            with ot.span("cleanup"):
                gc.collect()
            update(model, optimizer, batch)

    captured = trace(loop)
    assert "cleanup" in [captured.parent(span)["name"] for span in captured.named("gc")]


def test_other_threads_are_not_the_loop():
    def loop(model, optimizer):
        for batch in loader(2):
            helper = threading.Thread(target=lambda: [model(each) for each in loader(2)])
            helper.start()
            helper.join()
            update(model, optimizer, batch)

    assert inside(trace(loop)) == [STEP] * 2


def test_hooks_are_in_place_only_during_the_call():
    def state():
        optimizers = torch.optim.Optimizer
        backward = torch.autograd.backward.__code__
        return (nn.Module.__call__, backward, optimizers.__init__, gc.callbacks[:])

    before, during = state(), []
    with capture():
        with pytest.raises(ZeroDivisionError):
            ot.instrument(lambda: during.append(state()) or 1 / 0)()
        ot.instrument(hooks=False)(lambda: during.append(state()))()
    assert all(hooked != plain for hooked, plain in zip(during[0], before, strict=True))
    assert during[1] == state() == before


def test_no_iterations_gets_advice_once(warned):
    def loop(model, optimizer):
        for batch in loader(3):
            model(batch).mean().backward()

    trace(loop)
    [warning] = warned()
    assert "ot.iterations" in warning


def test_a_trainer_class():
    @ot.instrument(methods={"restore": "checkpoint_load"})
    class Trainer(nn.Module):
        def fit(self):
            self.model, optimizer = setup()
            for batch in loader(1):
                update(self.model, optimizer, batch)
            self.train()
            self.validate()
            self.save_checkpoint("model.pt")
            return "done"

        def validate(self):
            evaluate(self.model, loader(1))

        def save_checkpoint(self, path):
            torch.save(self.model.state_dict(), path)

        @staticmethod
        def restore():
            torch.load("model.pt")

    with capture() as captured:
        trainer = Trainer()
        assert trainer.fit() == "done"
        trainer.restore()
        trainer.validate()
    validation = ("validation_loop", [BATCH])
    assert captured.tree() == [
        ("training_loop", ["optimizer_init", STEP, validation, "checkpoint_save"]),
        "checkpoint_load",
        validation,
    ]
    for name in ("checkpoint_save", "checkpoint_load"):
        assert values(captured.named(name), "checkpoint.path") == ["model.pt"]
    assert len({span["resource"]["train.run.id"] for span in captured.spans}) == 1


def test_a_decorated_epoch_counts_on():
    model, optimizer = setup()

    @ot.instrument
    def epoch():
        for batch in loader(2):
            update(model, optimizer, batch)

    with capture() as captured:
        epoch()
        epoch()
    assert captured.tree() == [("training_loop", [STEP, STEP])] * 2
    assert values(captured.named("iteration"), "step") == [0, 1, 2, 3]
    assert values(captured.named("iteration"), "epoch") == [0, 0, 1, 1]


def test_a_body_that_evaluates_and_then_logs_keeps_the_two_apart():
    def loop(model, optimizer):
        for batch in loader(2):
            update(model, optimizer, batch)
            for held_out in loader(2):
                evaluate(model, [held_out])
                ot.log(loss=1, accuracy=0)
            ot.log(loss=10, accuracy=1)

    rows = trace(loop).rows
    assert [(row["val/loss"], row["val/accuracy"]) for row in rows[:2]] == [(1, 0)] * 2
    assert (rows[2]["profiler/loss"], rows[2]["profiler/accuracy"]) == (10, 1)
