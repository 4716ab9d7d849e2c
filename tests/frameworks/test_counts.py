import numpy
import pytest
import torch

import otel_train as ot
from otel_train.integrations.counts import log_batch
from otel_train.testing import capture

IDS = torch.ones(2, 4, dtype=torch.long)


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ([torch.ones(3, 2), torch.ones(3)], {"samples": 3}),
        ({"caption": ["a"], "scale": torch.tensor(1), "image": numpy.ones((5, 2))}, {"samples": 5}),
        ({"pixels": torch.ones(9, 3), "input_ids": IDS}, {"samples": 2, "tokens": 8}),
        ({"input_ids": IDS, "labels": torch.ones(2)}, {"samples": 2, "tokens": 8}),
        ({"input_ids": IDS, "attention_mask": torch.ones(2, 1, 4, 4)}, {"samples": 2, "tokens": 8}),
        (
            {"input_ids": IDS, "attention_mask": torch.tensor([[1, 1, 2, 2], [1, 2, 0, 0]])},
            {"samples": 2, "tokens": 6},
        ),
        ({"dataset_name": ["web", "code"], "__url__": "a/b"}, {"dataset": ("web", "code")}),
        ({"dataset_name": "default", "__url__": "a/b/0.tar"}, {"dataset": "a/b"}),
        ({"dataset_name": torch.ones(2), "__url__": None}, {"samples": 2}),
        (None, {}),
        ([], {}),
        ("text", {}),
    ],
)
def test_what_a_batch_shows(batch, expected, warned):
    with capture() as captured, ot.iteration():
        log_batch(batch)
    [iteration] = captured.named("iteration")
    names = ("samples", "tokens", "assistant_tokens", "dataset")
    found = {name: iteration["attributes"].get(f"train.{name}") for name in names}
    assert found == dict.fromkeys(names) | {"dataset": "default"} | expected
    assert warned() == []
