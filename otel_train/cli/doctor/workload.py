"""A small job whose phases take set times, on the GPU if there is one."""

import functools
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from otel_train.base import schema
from otel_train.cli.ranks import Hardware
from otel_train.sensors import cuda

WIDTH = 16
BLOCKS = 2
USUAL_S = {schema.FORWARD: 0.02, schema.BACKWARD: 0.04, schema.OPTIMIZER_STEP: 0.01}
_CALIBRATION_CYCLES = 200_000_000


def work(hardware: Hardware, seconds: float) -> None:
    """Keep the device busy. On a GPU the call returns at once."""
    if not hardware.gpu:
        time.sleep(seconds)
    elif seconds:
        cuda.driver()._sleep(round(seconds * _cycles_per_s()))


def synchronize(hardware: Hardware) -> None:
    if hardware.gpu:
        cuda.driver().synchronize()


@functools.cache
def _cycles_per_s() -> float:
    driver = cuda.driver()
    start, end = driver.Event(enable_timing=True), driver.Event(enable_timing=True)
    # The first kernel brings the clocks up.
    for event in (start, end):
        driver._sleep(_CALIBRATION_CYCLES)
        event.record()
    end.synchronize()
    return float(1000 * _CALIBRATION_CYCLES / start.elapsed_time(end))


class Block(nn.Module):
    def __init__(self, spend: Callable[[str], None]) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self._spend = spend

    def forward(self, x: torch.Tensor) -> Any:
        hidden = self.up(x).tanh()
        self._spend(schema.FORWARD)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self._spend(schema.BACKWARD))
        return self.down(hidden)


def ddp(model: nn.Sequential, hardware: Hardware) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model)


def fsdp2(model: nn.Sequential, hardware: Hardware, mesh: Any = None) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    kind = torch.device(hardware.device).type
    mesh = mesh or dist.device_mesh.init_device_mesh(kind, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


class Workload:
    """Set `seconds` to change the time of a phase. The loader's and `other` are the host's."""

    def __init__(
        self,
        hardware: Hardware,
        parallelize: Callable[[nn.Sequential, Hardware], nn.Module] = lambda model, _: model,
        blocks: int = BLOCKS,
    ) -> None:
        self.seconds: Mapping[str, float] = USUAL_S
        self._hardware = hardware
        work(hardware, 0.001)

        def spend(phase: str) -> None:
            work(hardware, self.seconds.get(phase, 0) / blocks)

        layers = nn.Sequential(*(Block(spend) for _ in range(blocks))).to(hardware.device)
        self.model = parallelize(layers, hardware)
        self.optimizer = _Optimizer(self.model.parameters(), lr=1e-3)
        self.optimizer.spend = lambda: work(hardware, self.seconds.get(schema.OPTIMIZER_STEP, 0))

    def slow_down(self, phase: str | None, by_s: float) -> None:
        """Make one phase longer than usual, or none."""
        self.seconds = USUAL_S | ({phase: USUAL_S.get(phase, 0) + by_s} if phase else {})

    def train(
        self, steps: int, *, reads_loss: bool = True, label: Callable[[str], Any] = nullcontext
    ) -> None:
        """An ordinary loop. Unless it `reads_loss` in each step, the host runs ahead of a GPU."""
        indices: Any = range(steps)
        for batch in torch.utils.data.DataLoader(indices, collate_fn=self._load):
            with label(schema.FORWARD):
                loss = self.model(batch).square().mean()
            with label(schema.BACKWARD):
                loss.backward()
            with label(schema.OPTIMIZER_STEP):
                self.optimizer.step()
            self.optimizer.zero_grad()
            if reads_loss:
                loss.item()
            self._pause(schema.OTHER)
        synchronize(self._hardware)

    def _load(self, indices: list[int]) -> torch.Tensor:
        self._pause(schema.DATALOADING)
        return torch.ones(4, WIDTH, device=self._hardware.device)

    def _pause(self, phase: str) -> None:
        if phase in self.seconds:
            time.sleep(self.seconds[phase])


class _Optimizer(torch.optim.SGD):
    spend: Callable[[], None]

    def step(self, closure: Any = None) -> Any:
        self.spend()
        return super().step(closure)
