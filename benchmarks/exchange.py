"""Rank 0's share of the exchange, with simulated ranks on a real TCPStore, and validation keys."""

import logging
import multiprocessing
import random
import statistics
import tempfile
import time
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from resource import RUSAGE_SELF, getrusage

import numpy
import psutil

import otel_train as ot
from benchmarks.measuring import in_new_process, spread, verdict
from otel_train.base import settings
from otel_train.base.background import Deadline
from otel_train.base.identity import Identity
from otel_train.export.files import FileSink
from otel_train.export.metrics.aggregator import Aggregator
from otel_train.export.metrics.rows import Row
from otel_train.export.metrics.summary import RankSummary
from otel_train.export.metrics.totals import Totals
from otel_train.export.resource import Resource
from otel_train.runtime import current
from otel_train.runtime.ranks.exchange import Exchange
from otel_train.runtime.ranks.mailbox import Sender
from otel_train.runtime.ranks.store import StoreAddress

WINDOWS = 24
KEYS = 1_000_000


def real_summary() -> bytes:
    """What one rank sends for a window with every phase, tokens and three datasets."""
    lines: list[bytes] = []
    with tempfile.TemporaryDirectory() as folder:
        ot.init(endpoint="none", dir=folder)
        aggregator = current.session.metrics.aggregator
        aggregator.note_timers = lambda summary: lines.append(summary.dumps())
        with ot.training_loop():
            for step in ot.iterations(range(50)):
                with ot.forward():
                    ot.log(
                        loss=random.random(), tokens=[500, 512], dataset=f"set {step % 3}", lr=0.1
                    )
                with ot.backward(), ot.span("gradient_sync"):
                    pass
                with ot.optimizer_step():
                    time.sleep(0.002)
        ot.shutdown()
    return lines[0]


def summary_of(line: bytes, rank: int, window: int) -> RankSummary:
    summary = RankSummary.loads(line)
    summary.rank = summary.replica = rank
    summary.iteration = end = 50 * (window + 1)
    summary.position = (0, end, 0)
    # The real rows, as this rank's in this window: steps of a second, and rank 1 is slow.
    packed = summary.rows.packed
    names = packed.columns.split(",")
    rows = numpy.frombuffer(packed.data, [("key", "<f8", 2), ("s", "<f4", len(names))]).copy()
    rows["key"][:-1, 1] += end - 50
    noise = numpy.random.default_rng([rank, window]).normal(0, 0.01, 50)
    rows["s"][:-1, names.index("forward")] += 0.8 + noise + 0.1 * (rank == 1)
    rows["s"][:-1, names.index("gradient_sync")] += 0.2 - noise - 0.1 * (rank == 1)
    rows["s"][:, names.index("startup")] *= window == 0
    packed = packed._replace(data=rows.tobytes(), end_ns=packed.end_ns + end * 10**9)
    summary.rows = summary.rows._replace(rank=rank, packed=packed)
    return summary


def other_ranks(pipe: Connection, world_size: int, line: bytes) -> None:
    """Hosts the store, as torchrun's agent does, and speaks for all ranks but 0."""
    import torch.distributed as dist

    server = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=60))
    store = StoreAddress("127.0.0.1", server.port).connect()
    senders = {rank: Sender(store, "launch", rank) for rank in range(1, world_size)}
    before = server.num_keys()
    pipe.send(server.port)
    while (window := pipe.recv()) is not None:
        for rank, sender in senders.items():
            sender.put(summary_of(line, rank, window).dumps())
            while not sender.idle:
                sender.send()
        pipe.send(None)
    pipe.send(server.num_keys() - before)


def rank_0(world_size: int, line: bytes) -> tuple[list[float], int]:
    """The milliseconds of CPU for each window, and the keys left in the store."""
    import torch.distributed  # noqa: F401

    logging.disable(logging.WARNING)
    pipe, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    peers = context.Process(target=other_ranks, args=(theirs, world_size, line))
    peers.start()
    address = StoreAddress("127.0.0.1", pipe.recv())
    identity = Identity(
        run_id="run", launch_id="launch", rank=0, local_rank=0, world_size=world_size, host="host"
    )
    loaded, times = settings.load({}), []
    resource = Resource(loaded, first_in_process=True)
    resource.identify(identity)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder:
        files = FileSink(None)
        files.folder = Path(folder)
        totals = Totals(resource.attributes)
        exchange = Exchange(Aggregator(loaded, resource, totals, files, rows.append))
        exchange.join(lambda: (identity, address.connect()), address.reconnect)
        for window in range(WINDOWS):
            start = time.process_time()
            pipe.send(window)
            exchange.put(summary_of(line, 0, window))
            pipe.recv()
            while len(rows) <= window:
                time.sleep(0.05)
            times.append((time.process_time() - start) * 1000)
        exchange.close(Deadline(10))
        files.close(Deadline(10))
    if any(row.values["profiler/ranks_reporting"] != world_size for row in rows):
        raise SystemExit("a rank is missing from a row")
    if any(row.values.get("profiler/slowest_rank") != 1 for row in rows):
        raise SystemExit("the live diagnosis missed the planted straggler")
    pipe.send(None)
    return times[2:], pipe.recv()


def keys_mb() -> float:
    with tempfile.TemporaryDirectory() as folder:
        ot.init(endpoint="none", dir=folder, run_id="keys")
        before = psutil.Process().memory_info().rss
        with ot.validation():
            for start in ot.iterations(range(0, KEYS, 250)):
                ot.log(loss=1, keys=[f"shard/sample-{n}" for n in range(start, start + 250)])
                time.sleep(0.002)
        ot.shutdown()
        if (
            f'"val/num_unique_url_key": {KEYS}'
            not in Path(folder, "keys/metrics.jsonl").read_text()
        ):
            raise SystemExit("the keys were miscounted")
    return (getrusage(RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e6


def main() -> None:
    line = in_new_process(real_summary)
    print(f"Rank 0's CPU for a window, with summaries of {len(line):,} bytes")
    for world_size in (64, 256, 1024):
        times, left = in_new_process(rank_0, world_size, line)
        median = statistics.median(times)
        each = f"{median / world_size * 1000:.0f} µs a rank"
        print(f"  {world_size:5,} ranks: {spread(times, ' ms')}, {each}; {left} keys left")
    print(f"  {verdict(median < 100 and not left, '100 ms at 1,024 ranks, and an empty store')}")
    megabytes = in_new_process(keys_mb)
    print(
        f"Counting {KEYS:,} validation keys: {megabytes:.0f} MB {verdict(megabytes < 100, '100')}"
    )


if __name__ == "__main__":
    main()
