"""What the hooks take for a rollout, what they leave alone, and what `forward` holds."""

import time
from pathlib import Path

import gymnasium
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

import otel_train as ot
from otel_train.store.otlp import otlp_json
from otel_train.store.reader.run import read_run
from otel_train.testing import capture
from otel_train.views.summary import RunReport
from tests.frameworks.reading import UNFED, column, inside, updates, values
from tests.models import BATCH, STEP, Slow, evaluate, loader, setup, update

X = torch.ones(2, 4)
COLLECTS = ("iteration", ["rollout", "forward", "backward", "optimizer_step"])


def traced(function):
    with capture(steps_per_trace=0) as captured:
        ot.instrument(function)()
    return captured


def phases(path="otel_runs"):
    return RunReport(read_run(Path(path))).table.means


def act(model, times, after=lambda: None):
    for _ in range(times):
        with torch.no_grad():
            model(X)
        after()


def language_model():
    config = GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def write(prompts):
        model.eval()
        mask = torch.ones_like(prompts)
        written = model.generate(prompts, attention_mask=mask, max_new_tokens=3, pad_token_id=0)
        model.train()
        return written

    def learn(ids):
        model(ids, labels=ids).loss.backward()
        optimizer.step()

    return write, learn


def prompts(batches):
    return DataLoader(torch.ones(batches * 4, 2, dtype=torch.long), 4)


def test_many_calls_without_gradients_and_the_code_after_each():
    model, optimizer = setup()

    def train():
        for _ in range(3):
            act(model, 5, lambda: time.sleep(0.01))
            for _ in range(12):
                update(model, optimizer, X)

    captured = traced(train)
    assert inside(captured) == [COLLECTS, *[UNFED] * 11] * 3
    assert min(span["duration_s"] for span in captured.named("rollout")) >= 0.05
    assert column(captured, "profiler/rollout_time")[0] >= 2 * 0.05 / 35


@pytest.mark.parametrize("policy", ["no gradients", "eval mode", "gradients", "none"])
@pytest.mark.parametrize("vector", [False, True])
def test_steps_of_an_environment(policy, vector):
    model, optimizer = setup()
    environment = (
        gymnasium.make_vec("CartPole-v1", 1, "sync") if vector else gymnasium.make("CartPole-v1")
    )

    def train():
        for _ in range(3):
            environment.reset(seed=0)
            model.train(policy != "eval mode")
            for _ in range(2):
                with torch.set_grad_enabled(policy == "gradients"):
                    policy == "none" or model(X)
                environment.step([0] if vector else 0)
            model.train()
            update(model, optimizer, X)

    assert inside(traced(train)) == [COLLECTS] * 3


def test_generation_whose_result_goes_into_a_loader_beside_validation_that_generates():
    write, learn = language_model()

    def train():
        for _ in range(2):
            for batch in prompts(2):
                for part in DataLoader(write(batch), 2):
                    learn(part)
            for batch in prompts(2):
                write(batch)

    captured = traced(train)
    first = ("iteration", ["dataloading", "rollout", *STEP[1]])
    assert inside(captured) == [first, STEP, first, STEP, ("validation_loop", [BATCH] * 2)] * 2
    assert updates(captured, "samples") == [2] * 8


def test_a_sample_of_text_now_and_then_is_no_rollout():
    write, learn = language_model()
    ids = torch.ones(2, 2, dtype=torch.long)

    def train():
        for step in range(1, 25):
            learn(ids)
            step % 12 or write(ids)

    sample = ("validation_loop", [("iteration", ["forward"])])
    assert inside(traced(train)) == [*[UNFED] * 12, sample] * 2


def test_evaluation_without_a_loader_stays_validation():
    model, optimizer = setup()

    def train():
        for _ in range(2):
            evaluate(model, [X] * 20)
            update(model, optimizer, X)

    validation = ("validation_loop", [("iteration", ["forward"])] * 20)
    assert inside(traced(train)) == [validation, UNFED] * 2


@pytest.mark.parametrize(("frozen", "calls"), [(True, 40), (False, 10)])
def test_a_teacher_that_sees_many_crops_is_no_rollout(frozen, calls):
    (model, optimizer), teacher = setup(), setup()[0].requires_grad_(not frozen)

    def train():
        for batch in loader(3):
            act(teacher, calls)
            update(model, optimizer, batch)

    assert inside(traced(train)) == [STEP] * 3


@pytest.mark.parametrize("marks_iterations", [False, True])
def test_by_hand_it_holds_all_that_happens_in_it(marks_iterations):
    model, optimizer = setup()

    def train():
        for _ in range(2):
            with ot.rollout(episodes=3):
                evaluate(model, loader(3))
            for _ in range(2):
                with ot.iteration() if marks_iterations else torch.enable_grad():
                    update(model, optimizer, X)

    captured = traced(train)
    assert inside(captured) == [COLLECTS, UNFED] * 2
    assert [span["attributes"]["episodes"] for span in captured.named("rollout")] == [3, 3]


def test_one_between_iterations_counts_for_the_next():
    with ot.training_loop():
        for _ in range(4):
            with ot.rollout():
                time.sleep(0.05)
            with ot.iteration():
                pass
    ot.shutdown()
    means = phases()
    assert means["rollout"] >= 0.05 > means.get("between_iterations", 0)


def test_forward_is_without_the_time_between_two_modules(receiver, tmp_path):
    (model, optimizer), head = setup(), torch.nn.Tanh()

    @ot.instrument(endpoint=receiver.url)
    def train():
        for batch in loader(4):
            output = model(batch)
            time.sleep(0.2)
            head(output).sum().backward()
            optimizer.step()

    train()
    ot.shutdown()
    for request in receiver.requests:
        for group in request.resource_spans:
            spans = [each for each in group.scope_spans if each.scope.name == "otel_train"]
            del group.scope_spans[:]
            group.scope_spans.extend(spans)
    (tmp_path / "spans.jsonl").write_text(
        "".join(f"{otlp_json.dumps(r)}\n" for r in receiver.requests)
    )
    for means in (phases(), phases("spans.jsonl")):
        assert means["other"] >= 0.2 > means["forward"]


def test_the_span_of_a_forward_says_how_much_was_between_its_calls():
    model, optimizer = setup()

    def train():
        output = model(X)
        time.sleep(0.02)
        update(model, optimizer, X + output)

    [seconds] = values(traced(train).named("forward"), "between_calls")
    assert seconds >= 0.02


def test_a_sample_before_training_adds_no_step_and_makes_no_later_one_a_rollout():
    write, learn = language_model()
    ids = torch.ones(2, 2, dtype=torch.long)

    def train():
        write(ids)
        for _ in range(3):
            for batch in prompts(10):
                learn(batch)
            write(ids)
            for batch in prompts(2):
                write(batch)

    captured = traced(train)
    assert updates(captured) == list(range(30))
    assert values(captured.named("rollout"), "step") == [0]
    assert len(captured.named("validation_loop")) == 3


def test_an_evaluation_that_lacks_eval_mode_is_no_rollout():
    (model, optimizer), slow = setup(), Slow(0.005)
    model.append(slow)

    def train():
        for _ in range(2):
            act(model, 20)
            update(model, optimizer, X)

    assert inside(traced(train)) == [UNFED] * 2
