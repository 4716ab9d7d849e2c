import pytest

from otel_train.testing import capture
from tests.frameworks import language, trainers
from tests.frameworks.reading import MICRO, in_updates, inside, updates, values
from tests.models import BATCH, weights


def check_resumed(captured, ranks=1):
    for rank in range(ranks):
        assert in_updates(captured, rank=rank) == [10, 10, 10, 3]
        assert updates(captured, rank=rank) == [3, 4, 5]
        assert values(captured.named("validation_loop", rank=rank), "step") == [6]
        assert len(captured.named("checkpoint_load", rank=rank)) == 1


def test_accumulation_evaluation_checkpoints_and_a_resume():
    plain = trainers.accelerate("plain")
    with capture() as captured:
        traced = trainers.accelerate("traced", traced=True)
    assert weights(traced) == weights(plain)
    language.check_two_epochs(captured)
    whole, rest = (("iteration", [*MICRO * count, "optimizer_step"]) for count in (4, 2))
    epoch = [whole, whole, rest, ("validation_loop", [BATCH, BATCH]), "checkpoint_save"]
    assert inside(captured) == epoch * 2

    with capture() as captured:
        resumed = trainers.accelerate("resumed", resume="traced", traced=True)
    assert weights(resumed) == weights(plain)
    check_resumed(captured)


def test_a_crash():
    with capture() as captured, pytest.raises(ValueError, match="out of memory"):
        trainers.accelerate("traced", fails_in=7, traced=True)
    language.check_crash(captured)
