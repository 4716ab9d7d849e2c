"""What we take CUDA to do. Where a real device fails one of these, correct the simulator."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from tests.gpu import devices


def recorded(gpu):
    event = gpu.cuda.Event(enable_timing=True)
    event.record()
    return event


def test_the_host_runs_ahead_until_it_reads_a_value(gpu):
    gpu.work(1.0)
    event, value = recorded(gpu), torch.ones((), device=gpu.device)
    assert not event.query() and not gpu.cuda.current_stream().query()
    with pytest.raises(RuntimeError):
        event.elapsed_time(event)
    value.item()
    assert event.query() and gpu.cuda.current_stream().query()


def test_streams_run_side_by_side_until_one_waits_for_the_other(gpu):
    side, main = gpu.cuda.Stream(), gpu.cuda.current_stream()
    gpu.work(0.5)
    start = recorded(gpu)
    side.wait_stream(main)
    with gpu.cuda.stream(side):
        gpu.work(0.3)
    gpu.work(0.1)
    before = recorded(gpu)
    main.wait_stream(side)
    after = recorded(gpu)
    gpu.cuda.synchronize()
    lengths = [start.elapsed_time(before), before.elapsed_time(after)]
    assert lengths == pytest.approx([100, 200], 0.05)


def test_a_graphs_work_runs_at_each_replay_and_not_at_its_capture(gpu):
    graph = gpu.cuda.CUDAGraph()
    with gpu.cuda.graph(graph):
        assert gpu.cuda.is_current_stream_capturing()
        gpu.work(0.3)
    assert gpu.cuda.current_stream().query()
    graph.replay()
    start = recorded(gpu)
    graph.replay()
    graph.replay()
    end = recorded(gpu)
    gpu.cuda.synchronize()
    assert start.elapsed_time(end) == pytest.approx(600, 0.05)


def query_in_a_capture(gpu):
    event = recorded(gpu)
    with pytest.raises(RuntimeError), gpu.cuda.graph(gpu.cuda.CUDAGraph()):
        event.query()
    os._exit(7)


def test_a_query_ruins_a_capture(kind):
    assert devices.status_of(kind, query_in_a_capture) == 7


def destroy_in_a_child(gpu):
    event = recorded(gpu)
    if (child := os.fork()) == 0:
        del event
        os._exit(0)
    return os.waitpid(child, 0)[1]


def test_destroying_an_event_in_a_forked_child_is_fatal(kind):
    assert devices.on_ranks(kind, 1, destroy_in_a_child) != [0]


def late_peer(gpu):
    tensor = torch.ones(4, device=gpu.device)
    dist.all_reduce(tensor)
    dist.barrier()
    time.sleep(2.0 * dist.get_rank())
    start = recorded(gpu)
    dist.all_reduce(tensor)
    end = recorded(gpu)
    ended_at_once = end.query()
    gpu.cuda.synchronize()
    return ended_at_once, start.elapsed_time(end) > 1000


@devices.needs_nccl
def test_a_collective_returns_at_once_and_ends_when_the_last_rank_arrives(kind):
    early, late = devices.on_ranks(kind, 2, late_peer)
    assert early == (False, True) and not late[1]
