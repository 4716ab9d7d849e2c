"""A capture leaves the device's times of the other steps as they are."""

import torch

from tests.gpu.devices import traced
from tests.models import loader, setup, update
from tests.test_capture import slow_export, stored


def test_the_export_is_profiling_and_no_idle_gpu(gpu, monkeypatch):
    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", slow_export(1.0))

    def train():
        model, optimizer = setup()
        model.register_forward_hook(lambda *_: gpu.work(0.02))
        for batch in loader(30):
            update(model, optimizer, batch)
            gpu.cuda.synchronize()

    _, report = traced(train, "otel_runs", profile_at=15)
    assert stored() == {"15/rank-0": [15, 16, 17]}
    assert not [each for each in report["stalls"] if 15 <= each["step"] < 20]
    assert report["goodput"]["lost_seconds"]["profiling"] > 0.9
