"""One tiny language model and its data, for all the trainers: 10 batches of 8 on each rank."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.frameworks.reading import column, in_updates, updates, values

LENGTHS = [3, 4, 5, 6, 3, 4, 5, 6]


def samples(count):
    rows = torch.randint(16, (count, 6), generator=torch.Generator().manual_seed(0))
    masks = [(torch.arange(6) < LENGTHS[index % 8]).long() for index in range(count)]
    return [
        {
            "input_ids": ids,
            "attention_mask": mask,
            "labels": ids.masked_fill((mask == 0) | (torch.arange(6) < 1), -100),
        }
        for ids, mask in zip(rows, masks, strict=True)
    ]


def batches(count):
    return DataLoader(samples(8 * count), 8)


class Language(nn.Module):
    """Raises in its training micro-batch number `fails_in`, counted from 1."""

    def __init__(self, fails_in=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Embedding(16, 8), nn.Dropout(0.1), nn.Linear(8, 16))
        self.fails_in = fails_in
        self.losses = []

    def forward(self, input_ids, attention_mask, labels):
        if self.training and len(self.losses) + 1 == self.fails_in:
            raise ValueError("out of memory")
        loss = nn.functional.cross_entropy(self.layers(input_ids).transpose(1, 2), labels)
        if self.training:
            self.losses.append(loss.item())
        return {"loss": loss}


def check_two_epochs(captured, ranks=1):
    """With accumulation 4, and 2 batches of validation and a checkpoint after each epoch."""
    for rank in range(ranks):
        assert in_updates(captured, rank=rank) == [20, 20, 20, 6]
        assert updates(captured, rank=rank) == [0, 1, 2, 3, 4, 5]
        assert updates(captured, "epoch", rank=rank) == [0, 0, 0, 1, 1, 1]
        assert updates(captured, "samples", rank=rank) == [32, 32, 16] * 2
        validations = captured.named("validation_loop", rank=rank)
        assert values(validations, "step") == [3, 6]
        assert values(validations, "iterations") == [2, 2]
        assert len(captured.named("forward", rank=rank)) == 24
        assert len(captured.named("dataloading", rank=rank)) == 24
        assert len(captured.named("gradient_sync", rank=rank)) == (6 if ranks > 1 else 0)
    assert len(captured.named("training_loop")) == 1
    assert {span["status"] for span in captured.spans} == {"UNSET"}
    assert column(captured, "profiler/ranks_reporting") == [ranks]
    assert column(captured, "profiler/batch_size") == [ranks * 160 / 6]
    assert len(column(captured, "val/loss")) == 2


def check_counts(captured, ranks=1):
    """What a callback reads off the batches."""
    for name, each in (("tokens", 4.5), ("assistant_tokens", 3.5)):
        assert sum(updates(captured, name)) == ranks * 160 * each
    extremes = [f"data_stats_tokens/{name}_num_real_tokens" for name in ("min", "avg", "max")]
    assert [column(captured, key) for key in extremes] == [[3], [4.5], [6]]
    assert column(captured, "data_stats_count_acc/default") == [ranks * 20]


def check_second_epoch(captured, ranks=1):
    """After a resume from the checkpoint of the first."""
    for rank in range(ranks):
        assert in_updates(captured, rank=rank) == [10, 10, 10, 3]
        assert updates(captured, rank=rank) == [3, 4, 5]
        assert updates(captured, "epoch", rank=rank) == [1, 1, 1]
        assert values(captured.named("validation_loop", rank=rank), "step") == [6]


def check_crash(captured):
    """In the seventh micro-batch."""
    done, failed = captured.named("iteration")
    assert (done["status"], failed["status"]) == ("UNSET", "ERROR")
    assert failed["events"][0]["attributes"]["exception.message"] == "out of memory"
    assert [span["status"] for span in captured.named("training_loop")] == ["ERROR"]
    assert in_updates(captured)[1:] == [7, 6, 1]


def mean_losses(losses):
    """By update, for epochs of 10 micro-batches."""
    edges = [epoch + edge for epoch in range(0, len(losses), 10) for edge in (0, 4, 8)]
    parts = [losses[a:b] for a, b in zip(edges, [*edges[1:], None], strict=True)]
    return [sum(part) / len(part) for part in parts]
