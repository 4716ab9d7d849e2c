"""The pieces of the aggregates: merging, timers, the mailbox and the wait for ranks."""

import base64
import contextlib
import json
import math
import statistics
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import otel_train as ot
from otel_train.export.metrics import gather, logged, rows
from otel_train.export.metrics.summary import DatasetNames, RankSummary, Stats, merge
from otel_train.export.metrics.timers import Timer
from otel_train.export.wandb import charts as wandb_charts
from otel_train.runtime.ranks import mailbox
from otel_train.testing import capture

entries = st.fixed_dictionaries(
    {"loss": st.floats(0, 100) | st.sampled_from([math.nan, math.inf])},
    optional={
        "samples": st.integers(1, 8),
        "tokens": st.integers(0, 999) | st.lists(st.integers(0, 99), min_size=1, max_size=3),
        "assistant_tokens": st.integers(0, 99),
        "dataset": st.sampled_from("ab") | st.lists(st.sampled_from("abc"), min_size=1, max_size=3),
        "keys": st.lists(st.integers(0, 20), max_size=4),
        "lr": st.floats(0, 1),
    },
)


def summary_of(rank, logs, add):
    shared, keys = Stats(), b""
    for batch in logged.Reader().batches(logs):
        add(shared, batch)
        logged.add_numbers(shared, batch)
        keys += batch.hashed_keys()
    summary = RankSummary(rank=rank, replica=rank, position=(0, 1, 0), shared=shared.pack())
    summary.keys = base64.b64encode(keys).decode()
    return RankSummary.loads(summary.dumps())


@given(st.lists(st.tuples(st.integers(0, 3), entries), max_size=12))
def test_merging_any_split_equals_summarising_the_whole(dealt):
    for add in (logged.add_training, logged.add_validation):
        whole = merge([summary_of(0, [entry for _, entry in dealt], add)])
        parts = [summary_of(rank, [e for r, e in dealt if r == rank], add) for rank in range(4)]
        twins = [RankSummary.loads(part.dumps()) for part in parts]
        for twin in twins:
            twin.rank += 4
        for split in (merge(parts), merge(twins + parts)):
            assert split.shared == {name: pytest.approx(s) for name, s in whole.shared.items()}
    values = rows.validation_values(split, DatasetNames())
    keys = {key for _, entry in dealt for key in entry.get("keys", ())}
    assert values.get("val/num_unique_url_key", 0) == len(keys)


def test_pipeline_stages_of_a_replica_each_add_what_only_they_have():
    logs = [{"lr": 8}, {"lr": 8}, {"lr": 8, "loss": 2.0}, {"loss": 2.0}]
    stages = [summary_of(rank, [entry], logged.add_training) for rank, entry in enumerate(logs)]
    for stage in stages:
        stage.replica = 0
    assert merge(stages).shared == {"number/lr": [8, 1, 8, 8], "loss": [2, 1, 2, 2]}


@given(st.lists(st.lists(st.floats(1e-6, 1e4), max_size=30), min_size=1).filter(any))
def test_timers_match_the_exact_statistics(groups):
    timer, values = Timer(), [value for group in groups for value in group]
    for group in groups:
        timer.extend(group)
        result = timer.statistics()
    assert result == {
        "mean": pytest.approx(statistics.fmean(values)),
        "median": pytest.approx(statistics.median(values), rel=0.01),
        "std_dev": pytest.approx(statistics.stdev(values) if values[1:] else 0, abs=1e-6),
        "min": min(values),
        "max": max(values),
        "count": len(values),
    }


anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.binary(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner, max_size=1)
    ),
    max_leaves=4,
)
NAMES = ["loss", "tokens", "samples", "dataset", "keys", "assistant_tokens", "step", "x"]


def test_no_logged_value_raises_or_spoils_a_row():
    @given(st.dictionaries(st.sampled_from(NAMES), anything))
    def log(values):
        with ot.iteration():
            ot.log(**values)
        with ot.validation(), ot.iteration():
            ot.log(**values)

    with capture(log_every=3) as captured:
        log()
    assert len(captured.named("iteration", mode="train", step=0)) == 1
    json.dumps(captured.rows, allow_nan=False)
    assert len(captured.rows) > 100


def test_wrong_values_warn_once_each(warned):
    with capture() as captured:
        for _ in ot.iterations(range(3)):
            ot.log(loss="high", tokens=-1, samples=[], rate=math.nan, fine=2)
    assert [warning.split()[3] for warning in warned()] == [
        "'loss'",
        "'tokens'",
        "'samples'",
        "'rate'",
    ]
    assert captured.rows[0]["profiler/fine"] == 2
    assert not {"profiler/loss", "profiler/rate", "profiler/batch_size"} & captured.rows[0].keys()


def test_ten_thousand_dataset_names_become_a_thousand_and_other():
    with capture(log_every=5000) as captured:
        for number in ot.iterations(range(10_000)):
            ot.log(dataset=f"set {number}")
    counts = {k: v for k, v in captured.rows[-1].items() if k.startswith("data_stats_count_acc/")}
    assert (len(counts), counts["data_stats_count_acc/other"]) == (1001, 9000)


def test_the_data_mix_every_other_window():
    with capture(log_every=2, data_stats_every=2) as captured:
        for _ in ot.iterations(range(5)):
            ot.log(dataset="web")
    mix = [
        (
            row["iteration"],
            row.get("data_stats_count_current/web"),
            row.get("data_stats_count_acc/web"),
        )
        for row in captured.rows
    ]
    assert mix == [(2, None, None), (4, 4, 4), (5, 1, 5)]


def test_the_table_keeps_names_as_text_largest_first():
    table = wandb_charts.table({"<b>é/x</b>": (1, 1), "web": (3, 0)})
    assert table.split("</tr>")[1:-1] == [
        "<tr><td>web</td><td>75.00%</td><td>0.00%</td><td>3</td><td>0</td>",
        "<tr><td>&lt;b&gt;&#233;/x&lt;/b&gt;</td><td>25.00%</td><td>100.00%</td><td>1</td><td>1</td>",
        "<tr><td>Total</td><td>100.00%</td><td>100.00%</td><td>4</td><td>1</td>",
    ]


@given(
    st.lists(st.sampled_from(["send", "receive", b"a", b"aaaaaaaaaaaa", b"bcdefgh"]), max_size=30)
)
def test_the_mailbox_delivers_each_line_once_and_in_order(actions):
    store = dist.HashStore()
    receiver, sender = mailbox.Receiver(store, "launch", 3), mailbox.Sender(store, "launch", 2)
    sent, received = play([*actions, *["send", "receive"] * 120], sender, receiver)
    assert received == sent


def play(actions, sender, receiver, ignored=()):
    """Return the lines that were sent and those that arrived, in chunks of four bytes."""
    sent, received = [], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mailbox, "CHUNK_BYTES", 4)
        for action in actions:
            with contextlib.suppress(*ignored):
                if action == "send":
                    sender.send()
                elif action == "receive":
                    received += receiver.receive()
                else:
                    sender.put(action)
                    sent.append(action)
    return sent, received


class Unreliable:
    """A store whose requests fail as `faults` says: before they are carried out, or after."""

    def __init__(self, store, faults):
        self._store, self._faults = store, iter(faults)

    def __getattr__(self, name):
        def request(*arguments):
            fault = next(self._faults, None)
            answer = None if fault == "before" else getattr(self._store, name)(*arguments)
            if fault:
                raise RuntimeError("connection reset")
            return answer

        return request


@given(
    st.lists(st.sampled_from(["send", "receive", b"a", b"aaaaaaaaaaaa", b"1 2"]), max_size=30),
    st.lists(st.sampled_from([None, None, "before", "after"]), max_size=40),
)
def test_it_does_so_whichever_requests_fail(actions, faults):
    store = dist.HashStore()
    receiver, sender = mailbox.Receiver(store, "launch", 2), mailbox.Sender(store, "launch", 1)
    receiver.store = sender.store = Unreliable(store, faults)
    actions = [*actions, *["send", "receive"] * 160]
    sent, received = play(actions, sender, receiver, ignored=[RuntimeError])
    assert received == sent


def test_a_line_over_the_stores_limit_arrives_and_no_key_is_left():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=30))
    before = store.num_keys()
    sender, line, received = mailbox.Sender(store, "launch", 1), b"x" * (9 << 20), []
    sender.put(line)
    sender.send()
    assert store.num_keys() == before
    receiver = mailbox.Receiver(store, "launch", 2)
    while not sender.idle:
        sender.send()
        received += receiver.receive()
    receiver.close()
    sender.put(b"too late")
    sender.send()
    assert (received, store.num_keys(), sender.reader_left) == ([line], before, True)


def test_a_silent_rank_delays_a_window_by_a_bounded_time(monkeypatch):
    def ready():
        return [sorted(each.rank for each in group) for group in room.ready()]

    room, now = gather.Gather(3), time.monotonic()
    for rank in (0, 1):
        room.add(RankSummary(rank=rank, position=(0, 50, 0)))
    assert ready() == []
    monkeypatch.setattr(time, "monotonic", lambda: now + gather.WINDOW_WAIT_S + 5)
    assert ready() == [[0, 1]]
    room.add(RankSummary(rank=2, position=(0, 50, 0)))
    room.add(RankSummary(rank=0, position=(0, 60, 1)))
    for rank in (0, 1, 2):
        room.add(RankSummary(rank=rank, position=(0, 100, 0)))
    assert ready() == [[0], [0, 1, 2]]
    room.add(RankSummary(rank=0, position=(0, 100, 1)))
    for rank in (1, 2):
        assert room.waiting
        room.add(RankSummary(rank=rank, position=gather.LEFT))
    assert (ready(), room.waiting) == ([[0]], False)
