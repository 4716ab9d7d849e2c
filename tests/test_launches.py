"""How the ranks of a job that restarts agree on its launches, and spare its store."""

import os
import random
import time
from dataclasses import replace

import psutil
import pytest
import torch.distributed as dist

import otel_train as ot
from otel_train.base import settings
from otel_train.export.metrics import gather
from otel_train.runtime.ranks import identity, store
from tests import jobs
from tests.hangs.running import TIMEOUT_S, traced, train


def launch(shared, ranks, size):
    def joined(rank):
        own = identity.propose(loaded := settings.load({}))
        own = replace(own, rank=rank, world_size=size)
        return identity.from_store(own, loaded, 0, shared)

    return [joined(rank) for rank in ranks]


@pytest.mark.parametrize("seed", range(10))
def test_each_launch_has_one_id_whatever_its_size_and_each_nodes_count(seed, monkeypatch):
    draw, shared, seen = random.Random(seed), dist.HashStore(), []
    for _ in range(6):
        size = draw.choice([2, 3])
        # Not every rank gets as far as its first step.
        ranks, members = draw.sample(range(size), draw.choice([1, size])), []
        for rank in ranks:
            monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(draw.randrange(3)))
            members += launch(shared, [rank], size)
        if len(ranks) < size:
            identity.end_launch(members[0], 0, shared)
        [ids] = {(each.run_id, each.launch_id) for each in members}
        seen.append(ids)
        assert identity.seats(shared, members[0]).keys() == set(ranks)
    assert len({run_id for run_id, _ in seen}) == 1
    assert len({launch_id for _, launch_id in seen}) == 6


def test_a_restarted_rank_takes_no_seat_in_a_launch_that_was_killed(monkeypatch):
    shared = dist.HashStore()
    monkeypatch.setenv("GROUP_RANK", "0")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    [killed] = launch(shared, [0], 2)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    [restarted] = {each.launch_id for each in launch(shared, [1, 0], 2)}
    assert restarted != killed.launch_id


def connections():
    port = store.find().port
    own = [each for each in psutil.net_connections() if each.pid == os.getpid()]
    return sum(bool(each.raddr) and each.raddr.port == port for each in own)


def counts_connections(rank, limit):
    store.file_limit, before = lambda: limit, connections()
    with ot.training_loop():
        for _ in ot.iterations(range(3)):
            dist.barrier()
    during = connections()
    dist.barrier()
    return during - before


@pytest.mark.parametrize(("limit", "kept"), [(1024, 1), (64, 0)])
def test_a_rank_keeps_one_connection_or_none_if_the_store_has_no_room(limit, kept):
    job = jobs.run(counts_connections, 2, limit)
    assert job.results == [kept, kept]
    assert ("ulimit -n 70" in job.output(0)) == (not kept)
    assert len({span["resource"]["train.launch.id"] for span in jobs.recorded().spans}) == 1


def one_is_not_traced(rank):
    gather.WINDOW_WAIT_S = 0.2
    if rank == 0:
        ot.init(log_every=2)
        list(ot.iterations(range(5)))
        ot.flush(30)
        ot.shutdown()
    dist.barrier()


def test_a_rank_that_the_merged_metrics_lack_is_named():
    assert "the merged metrics lack rank 1" in jobs.run(one_is_not_traced, 2).output(0)


def saves_without_a_connection(rank):
    store.file_limit = lambda: 64

    def each_step(step):
        if (rank, step) == (0, 3):
            with ot.checkpoint_save():
                time.sleep(2 * TIMEOUT_S)

    traced(train)(each_step, 4)


def test_without_a_connection_a_peers_long_save_is_still_no_hang():
    jobs.run(saves_without_a_connection, 2)
    assert jobs.recorded().named("hang") == []
