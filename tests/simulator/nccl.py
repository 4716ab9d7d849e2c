"""A backend of `torch.distributed` that has NCCL's timing. The ranks meet over gloo.

The CPU uses a collective's result at once, and the call must not wait for the other ranks. So
floating-point results are made from this rank's data alone. Other tensors hold what the host
reads, such as sizes and pickles: they are really exchanged, and the host waits, as it would.
"""

import contextlib
import json
import time
from collections import deque

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from tests.simulator import cuda
from tests.simulator.device import Op

BACKEND = "simulated_nccl"
TRANSFER_NS = 200_000

_recorded = deque(maxlen=2000)


class _Work(dist.Work):
    def __init__(self, op, result):
        super().__init__()
        self._op, self._result = op, result

    def wait(self, timeout=None):
        """The current stream waits, and the host goes on. [ProcessGroupNCCL.cpp, WorkNCCL::wait]"""
        cuda.current_stream().follow(self._op)
        return True

    def is_completed(self):
        return self._op.done

    def get_future(self):
        """DDP waits for its futures in a callback at the end of the backward pass, and that too
        blocks only the stream. [reducer.cpp, finalize_backward; ivalue_inl.h, Future::wait]"""
        if torch._C._current_graph_task_id() != -1:
            torch.autograd.Variable._execution_engine.queue_callback(self.wait)
        future = torch.futures.Future()
        future.set_result(self._result)
        return future


class _Nccl(Backend):
    def __init__(self, group, options):
        rank, size = group.group_rank, group.group_size
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(group.store, rank, size, group.timeout)
        self._name, self._transfers = group.group_id, 0
        self._streams = {}
        self._started = 0

    def getBackendName(self):
        return BACKEND

    def _get_sequence_number_for_group(self):
        return self._started

    def allreduce(self, tensors, opts):
        return self._collective(
            "all_reduce", tensors, opts, lambda: self._gloo.allreduce(tensors, opts)
        )

    def broadcast(self, tensors, opts):
        return self._collective(
            "broadcast", tensors, opts, lambda: self._gloo.broadcast(tensors, opts)
        )

    def allgather(self, outputs, inputs, opts):
        for output in outputs[0]:
            output.copy_(inputs[0])
        return self._collective(
            "all_gather", outputs[0], opts, lambda: self._gloo.allgather(outputs, inputs)
        )

    def all_gather_single(self, output, own, opts):
        parts = list(output.view(self.size(), -1))
        return self.allgather([parts], [own.flatten().clone()], opts)

    def reduce_scatter_single(self, output, whole, opts):
        output.copy_(whole.view(self.size(), *output.shape)[self.rank()])
        return self._collective("reduce_scatter", [output], opts, None)

    def scatter(self, outputs, inputs, opts):
        outputs[0].copy_(inputs[0][0]) if inputs else outputs[0].zero_()
        return self._collective(
            "scatter", outputs, opts, lambda: self._gloo.scatter(outputs, inputs, opts)
        )

    def barrier(self, opts):
        """It blocks the host. [ProcessGroupNCCL.cpp, WorkNCCL::wait]"""
        return self.allreduce([torch.zeros(1, dtype=torch.int64)], dist.AllreduceOptions())

    def send(self, tensors, peer, tag):
        return self._pair(tensors, peer, self.rank(), lambda: self._gloo.send(tensors, peer, 0))

    def recv(self, tensors, peer, tag):
        tensors[0].detach().zero_()
        return self._pair(tensors, peer, peer, lambda: self._gloo.recv(tensors, peer, 0))

    def _collective(self, name, results, opts, exchange):
        def last_arrival(own):
            self._gloo.allreduce(own, dist.ReduceOp.MAX).wait()
            return own

        self._started += 1
        work = self._launch("all", results, exchange, last_arrival, name)
        if opts.asyncOp:
            return work
        # [torch/distributed/distributed_c10d.py: "the backend has sync'ed at CPP level"]
        work.wait()
        return None

    def _pair(self, tensors, peer, sender, exchange):
        """A send ends only with its receive. [NCCL, "Point-to-point communication"]"""

        def last_arrival(own):
            theirs, tag = torch.zeros_like(own), 1 + sender
            for work in (self._gloo.send([own], peer, tag), self._gloo.recv([theirs], peer, tag)):
                work.wait()
            return torch.maximum(own, theirs)

        self._transfers += 1
        own = self.rank()
        name = f"send {own}->{peer}" if sender == own else f"recv {own}<-{peer}"
        return self._launch((peer, sender), tensors, exchange, last_arrival, name)

    def _launch(self, channel, results, exchange, last_arrival, name):
        """The call returns at once. The kernel runs on a stream of NCCL's, after what the current
        stream holds, and ends when all ranks have come. [ProcessGroupNCCL.cpp, collective; NCCL,
        "CUDA Stream Semantics"]"""
        for_the_host = not results[0].is_floating_point()

        def meet(start_ns):
            if for_the_host:
                exchange().wait()
            return int(last_arrival(torch.tensor([start_ns]))) + TRANSFER_NS

        if channel not in self._streams:
            self._streams[channel] = cuda.Stream()
        stream = self._streams[channel]
        stream.follow(cuda.current_stream().launch(Op()))
        op = stream.launch(Op(meet=meet))
        entry = {
            "profiling_name": f"nccl:{name}",
            "process_group": [self._name, ""],
            "collective_seq_id": self._started,
            "p2p_seq_id": self._transfers,
            "is_p2p": channel != "all",
            "input_sizes": [list(results[0].shape)],
            "time_created_ns": time.time_ns(),
        }
        _recorded.append((entry, op))
        if for_the_host:
            stream.synchronize()
        return _Work(op, results)


def dump_trace(include_collectives=True, only_active=False):
    """An entry is made when the host queues a collective, and is completed when the device has
    ended it. The dump queries the events of the others, and only logs an error from that.
    [FlightRecorderDetail.hpp, record and update_state]"""
    states = [(entry, op.done) for entry, op in _recorded.copy()]
    if not all(done for _, done in states):
        with contextlib.suppress(RuntimeError):
            cuda.query_event()
    entries = [
        entry | {"state": "completed" if done else "scheduled", "retired": done}
        for entry, done in states
        if not (done and only_active)
    ]
    return json.dumps({"entries": entries}).encode()


dist.Backend.register_backend(BACKEND, _Nccl, extended_api=True, devices=["cpu"])
getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set()).add(BACKEND)
