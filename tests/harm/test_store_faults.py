"""A rank whose connection to the job's store breaks connects again."""

import itertools
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

import otel_train as ot
from otel_train.base.background import Deadline
from otel_train.runtime import current
from otel_train.runtime.ranks import identity, store
from tests import jobs
from tests.hangs.running import AT, culprits, for_ever, traced, train, verdict_of
from tests.receiver import eventually, free_port


def break_the_connection():
    exchange = current.session.metrics.exchange
    eventually(lambda: exchange.connected)
    store.interrupt(store.socket_of(exchange._connection.store))


def loses_it_twice(rank, victim, when):
    if when == "in a request":
        store.has_hung_up = lambda descriptor: False

    def each_step(step):
        if rank == victim and step in (AT, 3 * AT):
            break_the_connection()

    ot.instrument(log_every=5)(train)(each_step, 30)
    ot.flush(60)
    dist.barrier()


@pytest.mark.parametrize("when", ["between requests", "in a request"])
@pytest.mark.parametrize("victim", [0, 1])
def test_the_merged_metrics_keep_every_rank(victim, when):
    job = jobs.run(loses_it_twice, 2, victim, when)
    assert [row["profiler/ranks_reporting"] for row in jobs.recorded().rows] == [2] * 6
    assert "alone" not in job.output(0)


def outlives_the_store(rank):
    ot.instrument(train)(lambda step: None, AT)
    exchange = current.session.metrics.exchange
    eventually(lambda: exchange.connected)
    ot.flush(30)
    Path(f"done-{rank}").touch()
    eventually(Path("killed").exists)
    exchange.submit_store_call(lambda store: store.check(["anything"]), Deadline(30))
    eventually(lambda: not exchange.connected)


def test_a_store_that_has_died_leaves_no_stack_trace_in_a_peers_log():
    with jobs.Job(outlives_the_store, 2) as job:
        eventually(lambda: Path("done-0").exists() and Path("done-1").exists())
        job.processes[0].kill()
        job.processes[0].join()
        Path("killed").touch()
        assert job.wait()[1] == 0, job.output(1)
    assert "TCPStore" not in job.output(1)


def loses_it_and_waits_for_a_peer(rank):
    def each_step(step):
        if (rank, step) == (0, AT - 1):
            break_the_connection()
        if (rank, step) == (1, AT):
            break_the_connection()
            for_ever()

    traced(train)(each_step)


def test_it_is_not_blamed_as_silent():
    with jobs.Job(loses_it_and_waits_for_a_peer, 2) as job:
        text, report = verdict_of(job)
    assert [each[:2] for each in culprits(report)] == [(1, "stuck")]
    assert text.startswith("Rank 1 got stuck in iteration at step 6, while rank 0 waits")


def loses_it_while_joining(rank):
    from_store, tries = identity.from_store, itertools.count()

    def after_a_break(*arguments):
        if rank == 1 and next(tries) == 0:
            store.interrupt(store.socket_of(arguments[-1]))
        return from_store(*arguments)

    identity.from_store = after_a_break
    ot.instrument(train)(lambda step: None, AT)
    dist.barrier()


def test_an_error_while_joining_does_not_leave_it_alone():
    jobs.run(loses_it_while_joining, 2)
    assert len({span["resource"]["train.launch.id"] for span in jobs.recorded().spans}) == 1


def test_nothing_is_logged_where_nobody_listens_and_a_strangers_store_is_left_alone(capfd):
    assert store.StoreAddress("127.0.0.1", free_port()).reconnect() is None
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=30))
    address, keys = store.StoreAddress("127.0.0.1", server.port), server.num_keys()
    assert address.reconnect(lambda connection: connection.check(["our seat"])) is None
    assert address.reconnect() is not None
    assert (server.num_keys(), capfd.readouterr().err) == (keys, "")
