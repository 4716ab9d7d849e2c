"""A rank whose connection to the job's store breaks connects again."""

import itertools
from datetime import timedelta

import pytest
import torch.distributed as dist

import otel_train as ot
from otel_train.runtime import current
from otel_train.runtime.ranks import identity, store
from tests import jobs
from tests.hangs.running import AT, culprits, for_ever, traced, train, verdict_of
from tests.receiver import eventually, free_port


def break_the_connection():
    exchange = current.session.metrics.exchange
    eventually(lambda: exchange.connected)
    store.interrupt(store.socket_of(exchange._connection.store))


def loses_it_twice(rank, victim):
    def each_step(step):
        if rank == victim and step in (AT, 3 * AT):
            break_the_connection()

    ot.instrument(log_every=5)(train)(each_step, 30)
    ot.flush(60)
    dist.barrier()


@pytest.mark.parametrize("victim", [0, 1])
def test_the_merged_metrics_keep_every_rank(victim):
    job = jobs.run(loses_it_twice, 2, victim)
    assert [row["profiler/ranks_reporting"] for row in jobs.recorded().rows] == [2] * 6
    assert "alone" not in job.output(0)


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
