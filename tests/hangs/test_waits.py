"""Who waits for whom, from what the flight recorder says."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_train.diagnose.failures.alarms import Alarm, Calls
from otel_train.diagnose.failures.hangs import find_hangs
from otel_train.diagnose.failures.progress import Progress
from otel_train.diagnose.failures.stacks import grouped
from otel_train.sensors import collectives
from otel_train.sensors.collectives import Operation, Position
from otel_train.sensors.places import Place

texts = st.text(max_size=5)
ranks = st.lists(st.integers(0, 9), max_size=5) | st.builds(range, st.integers(0, 9), st.just(999))
operations = st.builds(Operation, texts, st.integers(0, 99), texts, texts, ranks.map(tuple))
positions = st.builds(
    Position,
    st.none() | operations,
    st.dictionaries(texts, st.integers(0, 99), max_size=2),
    st.lists(operations, max_size=2),
    st.none() | operations,
    st.booleans(),
)


def collective(members, number=5, name="all_reduce", sizes=""):
    return Operation(f"nccl/{list(members)}", number, name, sizes, tuple(members))


def alarm(rank, waits_in=None, done=None, phase="iteration", **more):
    position = Position(
        waits_in, done or {}, [waits_in] if waits_in and not waits_in.number else []
    )
    return Alarm(
        rank, 0, 60, 7, phase, None, f"stack of {waits_in and 'waiting'}", position, **more
    )


def hang_of(alarms, world_size=None, ranks_a_host=1):
    numbers = range(world_size or len(alarms))
    progress = {r: Progress(f"node{r // ranks_a_host}", 6, state="running") for r in numbers}
    [hang] = find_hangs(alarms, progress, len(numbers))
    return hang


def blamed(hang):
    return [(culprit.rank, culprit.kind) for culprit in hang.culprits]


@given(positions, st.none() | st.booleans(), texts)
def test_an_alarm_comes_back_from_its_attributes(position, reached_store, text):
    code = (Place(text, 3, "f", None),)
    given_alarm = Alarm(1, 0.0, 2.0, 7, "forward", 4, text, position, code, text, reached_store)
    more = {"gpu_phase": "forward", "gpu_step": 6, "busy": True, "exits": True}
    calls = Calls(6, [[(0, 0), (3, 1)], [], [(0, 2)]])
    given_alarm = replace(given_alarm, children=((9, text),), calls=calls, **more)
    assert Alarm.of(1, 0.0, 2.0, given_alarm.attributes()) == given_alarm
    assert Position.loads(position.dumps()[:-2]) is None


@given(st.integers(1, 6), st.integers(2, 4), st.data())
def test_on_any_mesh_only_the_root_is_blamed(rows, columns, data):
    """Its row waits for it, and each column waits for its rank of that row."""
    size = rows * columns
    culprit, silent = data.draw(st.integers(0, size - 1)), data.draw(st.booleans())
    row = range(culprit - culprit % columns, culprit - culprit % columns + columns)
    phases = st.sampled_from(["dataloading", "iteration", "collective", "optimizer_step"])
    alarms = [
        alarm(
            rank,
            collective(row if rank in row else range(rank % columns, size, columns)),
            {},
            data.draw(phases),
        )
        for rank in range(size)
        if rank != culprit
    ]
    hang = hang_of(alarms + [alarm(culprit, phase="backward")] * (not silent), size)
    assert blamed(hang) == [(culprit, "silent" if silent else "stuck")]


def test_a_rank_that_has_done_its_part_is_not_waited_for():
    first, second = collective(range(3), 5), collective(range(3), 6)
    hang = hang_of([alarm(0, first), alarm(1, first), alarm(2, second, {first.group: 5})])
    assert blamed(hang) == []
    assert hang.summary.startswith("Ranks 0-1 got stuck in an all_reduce in the group of ranks 0-2")


def test_a_rank_in_a_collective_that_all_its_peers_have_finished_is_blamed():
    first, second = collective(range(3), 5), collective(range(3), 6)
    ahead = [alarm(rank, second, {first.group: 5}) for rank in (0, 2)]
    hang = hang_of([ahead[0], alarm(1, first), ahead[1]])
    assert [(each.rank, each.on_gpu) for each in hang.culprits] == [(1, True)]
    assert "The host: node1." in hang.evidence


def test_a_receive_whose_send_is_only_queued_blames_nobody():
    receive, send = (Operation("nccl/0", 0, name, "", (1, 0)) for name in ("recv", "send"))
    sender = replace(alarm(1), position=Position(collective([1]), {}, [send]))
    assert blamed(hang_of([alarm(0, receive), sender])) == []


@pytest.mark.parametrize(
    ("gpu_phases", "culprits"),
    [
        (("gradient_sync", "backward"), [1]),
        (("gradient_sync", "gradient_sync"), []),
        (("forward", "forward"), []),  # Both wait where no hook sees it.
        ((None, "forward"), []),
    ],
)
def test_a_gpu_is_blamed_only_if_a_peers_is_seen_to_wait(gpu_phases, culprits):
    alarms = [alarm(r, collective(range(2)), gpu_phase=at) for r, at in enumerate(gpu_phases)]
    hang = hang_of(alarms)
    assert [each.rank for each in hang.culprits] == culprits
    assert ("the network or a device" in hang.advice) == (not culprits)


def test_a_hang_ages_with_the_heartbeats_until_it_ends():
    stuck = alarm(0, phase="forward", heard_s=7200.0)
    assert hang_of([stuck]).evidence == "No progress for at least 2.0 h."
    [ended] = find_hangs([stuck], {0: Progress("a", 8)}, 1)
    assert (ended.ended, ended.culprits[0].seconds) == (True, 60)


def test_one_collective_with_different_sizes_is_a_mismatch():
    hang = hang_of([alarm(r, collective(range(3), sizes=f"[{4 + (r == 2)}]")) for r in range(3)])
    assert blamed(hang) == [(2, "mismatch"), (0, "mismatch")]
    assert "Rank 2 waits in an all_reduce of size [5]" in hang.evidence


@pytest.mark.parametrize(
    ("reached", "host"), [([True, True, False], "node2"), ([True, False, False], "node0")]
)
def test_the_host_on_the_other_side_of_a_partition_is_named(reached, host):
    alarms = [alarm(r, collective(range(6)), reached_store=reached[r // 2]) for r in range(6)]
    assert {culprit.host for culprit in hang_of(alarms, ranks_a_host=2).culprits} == {host}


def test_a_host_that_hears_no_other_does_not_blame_them_all():
    hang = hang_of([alarm(r, collective(range(6))) for r in (0, 1)], 6, ranks_a_host=2)
    assert {culprit.host for culprit in hang.culprits} == {"node0"}


@pytest.mark.parametrize(
    ("state", "words"), [("finished", "stopped after 7"), ("failed", "on b and c failed")]
)
def test_a_host_whose_peers_have_ended_is_not_cut_off(state, words):
    progress = {rank: Progress(host, 6, state=state) for rank, host in enumerate("abc")}
    progress[0] = Progress("a", 6, state="running")
    [hang] = find_hangs([alarm(0, collective(range(3)))], progress, 3)
    assert hang.summary.startswith(f"Ranks 1-2 {words}")


def test_a_thousand_ranks_give_two_stacks():
    alarms = [alarm(r, collective(range(1024)) if r != 700 else None) for r in range(1024)]
    assert grouped(hang_of(alarms), alarms).splitlines() == [
        *("The stack of rank 700:", "stack of None"),
        *("The stack of ranks 0-699, 701-1023:", "stack of waiting"),
    ]


def entry(name, number, state="completed", transfer=0):
    numbers = {"collective_seq_id": number, "p2p_seq_id": transfer, "is_p2p": bool(transfer)}
    return {"profiling_name": f"nccl:{name}", "process_group": ["1", ""], "state": state} | numbers


def position_of(monkeypatch, entries):
    monkeypatch.setattr(collectives, "_entries", lambda only_active: entries)
    monkeypatch.setattr(collectives, "_members", lambda: {"1": [4, 6]})
    return collectives.position()


def test_the_parts_of_a_coalesced_call_end_with_it(monkeypatch):
    ended = [entry("send 0->1", 0, "scheduled", 1), entry("coalesced", 0, transfer=1)]
    waiting = [entry("recv 0<-1", 0, "scheduled", 2), entry("coalesced", 0, "scheduled", 2)]
    assert position_of(monkeypatch, ended).waits_in is None
    assert position_of(monkeypatch, ended + waiting).waits_in == ("nccl/1", 0, "recv", "", (6, 4))


@pytest.mark.parametrize(
    ("last_step", "left_out"), [("aab", None), ("aar", "b"), ("aax", None), ("aabr", None)]
)
def test_a_call_is_left_out_only_if_the_routine_goes_on_without_it(
    monkeypatch, last_step, left_out
):
    entries = [entry(name, n) for n, name in enumerate("aabr" * 5 + last_step, 1)]
    entries[-1]["state"] = "scheduled"
    position = position_of(monkeypatch, entries)
    assert (position.left_out and position.left_out.name) == left_out
    assert position.done == {"nccl/1": len(entries) - 1}
