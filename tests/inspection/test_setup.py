"""What an inspected step reads of the set-up and the batch, and when that is a finding."""

import dataclasses
import json
import time
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import otel_train as ot
from otel_train.diagnose.diagnosis import diagnose
from otel_train.diagnose.table.inspections import Inspection, KeptInspections
from otel_train.diagnose.table.setup import Setup
from otel_train.diagnose.table.timings import GPU_MEMORY, GPU_MEMORY_RETRIES
from otel_train.hooks.torch.inspection import tensors
from otel_train.store.reader.run import read_run
from otel_train.testing import capture
from otel_train.views.figures.step_setup import step_setup
from tests.diagnose import synthetic
from tests.simulator import SimulatedGpu, cuda

IDS = torch.tensor([[5, 6, 7, 8] + [0] * 28, [3, 4] + [0] * 30])


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(100, 4), nn.Linear(4, 1)

    def forward(self, input_ids, **more):
        return self.head(self.words(input_ids))


def train(model, batch, steps=10):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for each in DataLoader(range(steps), collate_fn=lambda _: batch):
        model(**each).float().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def table_of(folder, *args, loop=train):
    with capture(dir=folder):
        ot.instrument(loop)(*args)
    return read_run(Path(folder)).launches[-1].table


def setup_of(folder, *args, loop=train):
    [inspection] = table_of(folder, *args, loop=loop).inspections[0]
    assert len(json.dumps(inspection.setup)) < 1000
    return Setup.of(inspection.step, inspection.setup)


def test_the_set_up_in_words(tmp_path):
    with torch.autocast("cpu"), torch.autograd.set_detect_anomaly(True):
        texts = step_setup(table_of(tmp_path, Text(), {"input_ids": IDS}))
    assert "anomaly detection" in texts.pop("debugging aids")
    assert texts == {
        "weights": "float32",
        "autocast": "bfloat16",
        "optimizer": "Adam",
        "early learning rate": "0.01",
        "padding": "about 90%",
    }


@pytest.mark.parametrize(
    ("batch", "share"),
    [
        ({"input_ids": IDS.flip(1), "attention_mask": IDS.flip(1) > 0}, 58 / 64),
        ({"input_ids": IDS, "src_key_padding_mask": IDS == 0}, 58 / 64),
        ({"input_ids": IDS}, 56 / 64),
        ({"input_ids": torch.ones_like(IDS)}, 0),
        ({"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}, 0),
        ({"input_ids": IDS, "attention_mask": IDS > 0, "pixels": torch.ones(2, 3, 8, 8)}, None),
    ],
)
def test_padding(batch, share, tmp_path):
    assert setup_of(tmp_path, Text(), batch).padding == pytest.approx(share, abs=1e-3)


@pytest.mark.parametrize("tied", [False, True])
def test_an_embedding_can_be_sparse_unless_it_is_tied(tied, tmp_path):
    if (model := Text()) and tied:
        model.head = nn.Linear(4, 100)
        model.head.weight = model.words.weight
    setup = setup_of(tmp_path, model, {"input_ids": IDS})
    assert (setup.largest, setup.largest_is_lookup) == ("words.weight", not tied)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "odd",
    [
        lambda: torch.ones(40, device="meta"),
        lambda: torch.eye(8).to_sparse(),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
        lambda: torch.ones(40, dtype=torch.complex64),
        lambda: [each := torch.ones(40), each.untyped_storage().resize_(0)][0],
        object,
    ],
)
def test_a_batch_that_cannot_be_read_whole_has_no_fingerprint(odd, tmp_path):
    setup = setup_of(tmp_path, Text(), {"input_ids": IDS, "odd": odd()})
    assert (setup.batch, setup.optimizer) == ("", "Adam")


def test_a_fingerprint_sees_any_part_change_and_leaves_out_what_could_be_guessed(tmp_path):
    batches = [
        {"input_ids": IDS, "x": torch.zeros(4)},
        {"input_ids": IDS.clone(), "x": torch.zeros(4)},
        {"input_ids": IDS, "x": torch.ones(4)},
        {"input_ids": IDS.flip(1), "x": torch.zeros(4)},
        {"input_ids": IDS[:1, :3]},
    ]
    first, same, *others, tiny = (
        setup_of(tmp_path / str(at), Text(), each).batch for at, each in enumerate(batches)
    )
    assert (first, len(first), len({first, *others}), tiny) == (same, 5, 3, "")


def test_the_users_modes_see_no_reading_and_nothing_is_kept(tmp_path):
    seen = set()

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.add(function.__name__)
            return function(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function.__name__.partition(".")[0])
            return function(*args, **kwargs or {})

    model, ids = Text(), IDS.clone()
    alive, state = [weakref.ref(model), weakref.ref(ids)], torch.get_rng_state()
    with Functions(), Operators():
        setup = setup_of(tmp_path, model, {"input_ids": ids})
    assert setup.batch and "embedding" in seen and not seen & {"take", "amax", "count_nonzero"}
    after = torch.get_rng_state()
    torch.set_rng_state(state)
    train(model, {"input_ids": ids})
    assert torch.equal(after, torch.get_rng_state())
    del model, ids
    assert [each() for each in alive] == [None, None]


def test_tensors_on_the_gpu_are_read_without_a_wait(tmp_path, monkeypatch):
    """The simulator's `tolist` would wait for the stream."""
    monkeypatch.setattr(tensors, "PLAIN", (*tensors.PLAIN, cuda.DeviceTensor))
    norms = torch._foreach_norm
    monkeypatch.setattr(
        torch,
        "_foreach_norm",
        lambda *args: [e.as_subclass(cuda.DeviceTensor) for e in norms(*args)],
    )

    def loop():
        model, ids = Text(), IDS.as_subclass(cuda.DeviceTensor)
        model.forward = lambda input_ids: Text.forward(model, IDS) * 0
        optimizer = torch.optim.SGD(model.parameters(), foreach=False)
        optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
        for _ in DataLoader(range(10)):
            model(input_ids=ids).mean().backward()
            for each in model.parameters():
                each.grad = each.grad.as_subclass(cuda.DeviceTensor)
            optimizer.step()
        assert not gpu.calls["cudaStreamSynchronize"] + gpu.calls["cudaDeviceSynchronize"]

    with SimulatedGpu().installed() as gpu:
        setup = setup_of(tmp_path, loop=loop)
    assert (setup.padding, setup.zero_gradients, len(setup.batch)) == (0.875, 3, 5)


@pytest.mark.parametrize(("way", "share"), [("fp32", 1), ("tf32", 0), ("inner autocast", 0)])
def test_the_graph_shows_the_precision(way, share, tmp_path, request):
    model = Text()
    if way == "inner autocast":
        model.forward = torch.autocast("cpu")(model.forward)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.backends.cuda.matmul.allow_tf32 = way == "tf32"
    with SimulatedGpu().installed():
        setup = setup_of(tmp_path, model, {"input_ids": IDS})
    assert (setup.fp32_share, setup.tf32) == (share, way == "tf32")


def kinds(setup=None, **tables):
    """Diagnose a job with steps of 0.1 s, in which this set-up was seen."""
    timings = synthetic.Job.healthy(1, 100).timings()
    for name, more in tables.items():
        timings.tables[name] = timings.tables.get(name, 0) + more + 0 * timings["other"]
    table = synthetic.table_of(timings)
    table.inspections = {0: KeptInspections()}
    for step in (7, 13, 23):
        table.inspections[0].add(step, Inspection(step, setup=setup or {}).dumps())
    return [each.kind for each in diagnose(table).findings]


def test_a_setting_is_a_finding_only_with_its_cost():
    assert kinds({"debug": "anomaly detection", "anomaly_s": 0.02}) == ["debug_mode"]
    assert kinds({"debug": "anomaly detection", "anomaly_s": 0.001}) == []
    assert kinds({"debug": "tracemalloc"}) == []
    assert kinds({"padding": 0.9}) == ["padding"]
    assert kinds({"padding": 0.3}) == []
    assert "padding" not in kinds({"padding": 0.9}, dataloading=1.0)
    assert kinds({"fp32_share": 1, "dtype": "float32"}) == []
    assert kinds({"optimizer": "Adam", "updated": 9}, optimizer_step=0.1) == ["optimizer_heavy"]
    assert kinds({"optimizer": "Adam", "updated": 9}) == []


@pytest.mark.parametrize(("slower_s", "found"), [(0.04, ["memory_pressure"]), (0, [])])
def test_retries_count_if_their_steps_are_slower(slower_s, found):
    retried = (torch.arange(100) % 3 == 0).numpy()
    tables = {GPU_MEMORY: 1e9, GPU_MEMORY_RETRIES: retried.cumsum(), "forward": slower_s * retried}
    assert kinds(**tables) == found


@pytest.mark.slow
def test_blocking_launches(tmp_path, monkeypatch):
    class Launching(Text):
        def forward(self, input_ids):
            time.sleep(0.03)
            gpu.work(0.03)
            cuda.synchronize()
            return super().forward(input_ids)

    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    with SimulatedGpu().installed() as gpu:
        table = table_of(tmp_path, Launching(), {"input_ids": IDS[:, :2]}, 100)
    summaries = {each.kind: each.summary for each in diagnose(table).findings}
    assert summaries["debug_mode"] == "A debugging aid is left on: CUDA_LAUNCH_BLOCKING=1."
    assert "gpu_idle" not in summaries


@pytest.mark.parametrize("value", [None, "x", -1, 1e300, 2**62, True, [], [1, 2, 3], {"a": 1}])
def test_a_damaged_set_up_is_survived(value):
    damaged = dict.fromkeys([each.name for each in dataclasses.fields(Setup)] + ["new"], value)
    assert Setup.of(7, damaged).step == 7
    assert set(kinds(damaged)) <= {"padding", "debug_mode"}
