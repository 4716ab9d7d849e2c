"""Reads the set-up and the batch of an inspected step."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from otel_train.base import schema
from otel_train.base.guard import contained
from otel_train.diagnose.table.setup import ANOMALY_DETECTION, OWN_EXCHANGE, Setup
from otel_train.hooks.torch.inspection import modes, padding, replicas, tensors, weights
from otel_train.hooks.torch.inspection.names import function_of, without_compile
from otel_train.record import values
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Iteration
from otel_train.runtime import current
from otel_train.sensors.cuda import Mark
from otel_train.sensors.places import Place, is_users_file, place_of

_MOST_CALLS, _MOST_MODELS, _MOST_OPTIMIZERS, _MOST_MARKS, _WEIGHTS_READ = 3, 8, 8, 32, 4
_OF_DATA_PARALLELISM = {"broadcast_buffers", "all_gather_single", "all_gather_into_tensor"}
"""DDP, FSDP and SyncBatchNorm do these in a forward pass."""


class SetupProbe:
    """The other hooks tell it of the step's events. It keeps no tensor and no module alive."""

    def __init__(self, machine: LoopMachine) -> None:
        self._machine = machine
        self._fields: dict[str, Any] = {}
        self._models: dict[int, tuple[weakref.ref[Any], Place | None]] = {}
        """Each outermost module, and the line that first called it."""
        self._batch = tensors.Fingerprint(machine)
        self._fetches = self._calls = self._exchanged = 0
        self._padded: list[padding.Padded] = []
        self._updates: dict[int, weights.Update] = {}
        self._has_more_updates = self._has_learned = False
        self._aids: set[str] = set()
        self._first_node, self._stack_s = torch._C._autograd._get_sequence_nr(), 0.0
        self._emptyings: list[tuple[Mark, Mark]] = []
        self._in_forward: set[str] = set()
        """The collectives of the forward passes."""
        replicas.begin_step(machine.updates)

    def note_batch(self, batch: Any, iterator: Any) -> None:
        """A loader has returned a batch."""
        self._fetches += 1
        if self._fetches <= _MOST_CALLS:
            with tensors.unobserved() as may_read:
                self._batch.add(batch if may_read else object())
            if collate := getattr(iterator, "_collate_fn", None):
                self._fields["collated_at"] = _users_function(collate)

    def note_call(self, module: Any, args: Any, kwargs: Any) -> None:
        """An outermost module is about to run its forward pass."""
        builds_graph = torch.is_grad_enabled()
        if id(module) not in self._models and len(self._models) < _MOST_MODELS:
            self._models[id(module)] = weakref.ref(module), place_of(sys._getframe())
            self._note_modes()
        inner = without_compile(module)
        if isinstance(inner, torch.nn.parallel.DistributedDataParallel) and builds_graph:
            if inner not in replicas.wrappers:
                replicas.watch(inner, self._machine.updates)
            replicas.note_forward(inner)
        self._calls += 1
        learns_first = builds_graph and not self._has_learned and _can_learn(module)
        self._has_learned |= learns_first
        if self._calls > _MOST_CALLS and not learns_first:
            return
        with tensors.unobserved() as may_read:
            # Ranks may load one batch, and each take a slice of it or draw samples for it. So the
            # input of the call that learns counts too.
            if self._calls == 1 or learns_first or not self._fetches:
                self._batch.add((args, kwargs) if may_read else object())
            if may_read and builds_graph:
                self._padded += filter(None, [padding.count(self._machine, module, args, kwargs)])

    def note_backward(self, roots: Any) -> None:
        timeline = self._machine.clock.timeline
        if timeline is not None and "fp32_share" not in self._fields:
            with tensors.unobserved() as may_read:
                if may_read:
                    self._fields["fp32_share"] = modes.fp32_share(roots, timeline.index)

    def note_update(self, optimizer: Any) -> None:
        """An optimizer has its gradients, and is about to use them."""
        if len(self._updates) >= _MOST_OPTIMIZERS or self._machine.inside() is schema.BACKWARD:
            self._has_more_updates = True
            return
        with tensors.unobserved() as may_read:
            update = weights.Update(self._machine, optimizer, may_read=may_read)
        # An optimizer that another wraps has the same groups, and comes later.
        self._updates[id(optimizer.param_groups)] = update

    def note_collective(self, operation: str, numbers: int) -> None:
        if self._machine.inside() is schema.FORWARD:
            self._in_forward.add(operation)
        else:
            self._exchanged += numbers

    def begin_emptying(self) -> Callable[[], None]:
        """The GPU's cache is emptied, until the result is called."""
        clock = self._machine.clock
        self._fields.setdefault("emptied_at", place_of(sys._getframe()))
        start = clock.mark() if len(self._emptyings) < _MOST_MARKS else None

        def end() -> None:
            if start is not None and (mark := clock.mark()) is not None:
                self._emptyings.append((start, mark))

        return end

    def finish(self, iteration: Iteration) -> Callable[[], dict[str, Any]]:
        """The step ends. The worker calls the result, once the iteration's values have come."""
        with contained("the set-up of a step"), tensors.unobserved() as may_read:
            models = [model for ref, _ in self._models.values() if (model := ref()) is not None]
            seen, sample = weights.Weights(models), tensors.Fingerprint(self._machine)
            updates = [] if self._has_more_updates else list(self._updates.values())
            self._describe_modes(seen)
            self._fields |= weights.describe(updates, seen) if updates else {}
            trainable = self._describe_replicas(models, updates) or seen.trainable
            sample.add(tensors.spread(trainable, _WEIGHTS_READ) if may_read else ())
            padded = [each for each in self._padded if _does_the_work(each, seen)]
            unsure = [each for each in updates if each.live is not None]
            names = {key: seen.name(key) for each in unsure for key in each.read}
            return functools.partial(self._result, updates, names, sample, padded)
        return dict

    def _note_modes(self) -> None:
        on_gpu = self._machine.clock.timeline is not None
        self._aids.update(modes.debugging_aids(on_gpu=on_gpu))
        self._fields["autocast"] = self._fields.get("autocast") or modes.autocast()
        if ANOMALY_DETECTION in self._aids and not self._stack_s:
            self._stack_s = modes.stack_s()

    def _describe_modes(self, seen: weights.Weights) -> None:
        if not self._models:
            self._note_modes()
        fields = self._fields
        fields["debug"] = ", ".join(sorted(self._aids))
        if seen.dtypes:
            fields["dtype"] = modes.dtype_name(seen.dtypes.most_common(1)[0][0])
        if self._machine.clock.timeline is not None:
            fields["tf32"] = modes.has_tf32()
        if ANOMALY_DETECTION in self._aids:
            # Each weight has a node too, which gets no number.
            nodes = torch._C._autograd._get_sequence_nr() - self._first_node + len(seen.trainable)
            fields |= {"anomaly_s": nodes * self._stack_s, "anomaly_at": modes.anomaly_at}

    def _describe_replicas(self, models: list[Any], updates: list[weights.Update]) -> list[Any]:
        """Return the trainable weights of a DDP model that exchanges nothing, if there is one."""
        if not torch.distributed.is_available() or not torch.distributed.is_initialized():
            return []
        wrappers = replicas.trained(key for each in updates for key in each.sizes)
        layout = current.session.resource.layout if current.session else None
        groups = (each for each in map(replicas.group_of, wrappers + models) if each is not None)
        is_sharded = any(hasattr(type(each), "_get_fsdp_state") for each in models)
        if layout and layout[0] is not None:
            self._fields["replica"] = layout[0]
        # A model that communicates by itself may spread one batch over the ranks.
        elif not self._in_forward - _OF_DATA_PARALLELISM - ({"wait"} if is_sharded else set()):
            by_hand = self._exchanged >= self._fields.get("updated", 0) > 0
            self._fields["group"] = next(groups, OWN_EXCHANGE if by_hand else None)
        if (ddp := next((each for each in wrappers if id(each) in replicas.silent), None)) is None:
            return []
        called = {id(without_compile(each)): id(each) for each in models}
        root = next((called[id(each)] for each in ddp.modules() if id(each) in called), None)
        self._fields |= {
            "silent_steps": self._machine.updates + 1 - replicas.silent[id(ddp)][0],
            "silent_ranks": ddp.process_group.size(),
            "bypassed": id(ddp) not in replicas.called,
            "called_at": root and self._models[root][1],
        }
        return [each for each in ddp._module_parameters if each.requires_grad]

    def _result(
        self,
        updates: list[weights.Update],
        names: dict[int, str],
        sample: tensors.Fingerprint,
        padded: list[padding.Padded],
    ) -> dict[str, Any]:
        fields = self._fields | weights.describe_later(updates, names)
        fields["batch"], fields["weights"] = self._batch.result(), sample.result()
        times = [(start.time_ns, end.time_ns) for start, end in self._emptyings]
        fields["emptying_s"] = sum(end - start for start, end in times if start and end) / 1e9
        counts = [(each, lengths) for each in padded if (lengths := values.arrived(each.lengths))]
        if size := sum(each.rows * each.width for each, _ in counts):
            fields["padding"] = 1 - sum(real for _, (real, _) in counts) / size
            fields["beyond_longest"] = 1 - sum(e.rows * most for e, (_, most) in counts) / size
        if not fields.get("padding"):
            fields.pop("collated_at", None)
        return Setup(**fields).stored()


def _can_learn(module: Any) -> bool:
    return any(each.requires_grad for each in module.parameters())


def _does_the_work(padded: padding.Padded, seen: weights.Weights) -> bool:
    """A frozen text encoder beside a larger model may well be padded, and costs little."""
    is_main = 2 * seen.sizes[padded.model] >= seen.sizes.total() and padded.model in seen.learners
    return is_main and (seen.has_embedding or not padded.is_guess)


def _users_function(function: Any) -> Place | None:
    code = getattr(inspect.unwrap(function_of(function)), "__code__", None)
    if code is None or not is_users_file(code.co_filename):
        return None
    return Place.start_of(code)
