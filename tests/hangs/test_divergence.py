"""Where ranks first fell out of step."""

import pytest
import torch
import torch.distributed as dist

import otel_train as ot
from otel_train.diagnose.failures.alarms import Alarm, Calls
from otel_train.diagnose.failures.divergence import find_divergence
from otel_train.runtime import current
from tests import jobs
from tests.diagnose.cases import Net, batches
from tests.hangs.running import traced, verdict_of
from tests.hangs.test_real_hangs import needs_recorder

STEPS = 12
NO_BACKWARD = "ran a forward without a backward"


@traced
def skips_a_backward(rank):
    net = Net(0)
    model = torch.nn.parallel.DistributedDataParallel(net)
    for epoch in range(2):
        for index, x in enumerate(batches(STEPS)):
            loss = model(x).mean()
            if (rank, epoch, index) != (1, 1, 3):
                net.update(loss)
        dist.barrier()


@needs_recorder
def test_a_skipped_backward_is_found_although_the_job_hangs_only_at_the_end_of_the_epoch():
    with jobs.Job(skips_a_backward, 2) as job:
        text, report = verdict_of(job)
    found = [(each["rank"], each["kind"], each["diverged_step"]) for each in report["hangs"]]
    assert found == [(1, "mismatch", STEPS + 3), (0, "mismatch", STEPS + 3)]
    assert text.startswith(f"Rank 1 {NO_BACKWARD} in step {STEPS + 3}")


def alarm_after(rank, odd, loader):
    """Run a real loop, in which the batches of `odd` are treated as that says."""
    net = Net(0)

    @ot.instrument(wandb=False)
    def train():
        for index, x in enumerate(loader):
            if odd.get(index) == "no forward":
                continue
            if odd.get(index) == "sample":
                with torch.no_grad():
                    net(x)
            loss = net(x).mean()
            if odd.get(index) == "only update":
                net.optimizer.step()
            elif odd.get(index) != "no backward":
                net.update(loss)

    train()
    ot.flush()
    counts = current.session.worker.calls
    calls = Calls(counts.last_step, counts.changes())
    ot.shutdown()
    return Alarm(rank, 0, 1, STEPS, "collective", None, "", calls=calls)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {4: "no backward"}, (4, 1, NO_BACKWARD)),
        ({4: "only update"}, {}, (4, 0, NO_BACKWARD)),
        ({}, {4: "no forward"}, (4, 1, "fetched a batch that it did not train on")),
        ({2: "sample"}, {6: "no backward"}, (6, 1, NO_BACKWARD)),
        # The first two skips make up for each other.
        ({1: "no backward"}, {3: "no backward", 8: "no backward"}, (7, 1, NO_BACKWARD)),
        ({4: "no backward"}, {4: "no backward"}, None),
        ({2: "sample"}, {}, None),
    ],
)
def test_the_first_lasting_difference_of_two_loops(first, second, expected):
    alarms = [alarm_after(rank, odd, batches(STEPS)) for rank, odd in enumerate((first, second))]
    assert find_divergence(*alarms) == find_divergence(*alarms[::-1]) == expected


def test_a_skip_is_found_without_a_loader():
    odd = {2: "sample"}, {4: "no backward"}
    alarms = [alarm_after(rank, odd[rank], torch.ones(STEPS, 1, 4)) for rank in (0, 1)]
    assert find_divergence(*alarms) == (4, 1, NO_BACKWARD)


@pytest.mark.parametrize(
    ("collectives", "expected"),
    [
        ([(0, 2), (40, 3), (41, 2)], (40, 1, "called more collectives than its peers")),
        ([(0, 5)], None),  # Another stage of a pipeline.
        ([(0, 2), (100, 1)], None),  # Only one rank has finished that step.
    ],
)
def test_collectives_are_compared_between_ranks_that_do_the_same(collectives, expected):
    def alarm(rank, last_step, changes):
        calls = Calls(last_step, [[(0, 0)], [(0, 0)], changes])
        return Alarm(rank, 0, 1, 100, "collective", None, "", calls=calls)

    assert find_divergence(alarm(0, 99, [(0, 2)]), alarm(1, 100, collectives)) == expected
