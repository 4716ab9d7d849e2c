"""Collects the attributes that say where a span or a metric comes from."""

import os
import time
from typing import Any

from opentelemetry.sdk.resources import OTELResourceDetector
from opentelemetry.sdk.resources import Resource as SdkResource

from otel_train.base import schema
from otel_train.base.identity import Identity
from otel_train.base.settings import Settings
from otel_train.sensors import processes

_MOST_CHANGES = 32


class Resource:
    """Several threads add to `attributes` as they learn more, so change it in a single call."""

    def __init__(self, settings: Settings, *, first_in_process: bool) -> None:
        self._users = dict(OTELResourceDetector().detect().attributes)
        self.layout: tuple[int | None, int] | None = None
        """The replica, whose ranks share a batch, and the stage, whose ranks do the same work."""
        self._was_apart = False
        self.wall_offset_ns = time.time_ns() - time.perf_counter_ns()
        """From the records' clock to Unix time. It is read once, as the wall clock can jump."""
        started = time.time() - (processes.age_s() if first_in_process else 0)
        self.attributes: dict[str, Any] = {
            **SdkResource.create().attributes,
            schema.SERVICE_NAME: self._users.get(schema.SERVICE_NAME) or settings.run_name,
            schema.PROCESS_PID: os.getpid(),
            schema.PROCESS_START: int(started * 1e9),
            schema.DEVICE: "cpu",
            schema.TRACE_EVERY: settings.trace_every,
            schema.SKIP_FIRST_STEPS: settings.skip_first_steps,
        }
        for_mfu = {
            schema.FLOPS_PER_TOKEN: settings.flops_per_token,
            schema.PEAK_TFLOPS: settings.peak_tflops,
        }
        self.attributes |= {name: value for name, value in for_mfu.items() if value}

    def current(self) -> dict[str, Any]:
        replica, stage = self.layout or (None, 0)
        return self.attributes | {
            schema.REPLICA: self.attributes.get(schema.RANK, 0) if replica is None else replica,
            schema.PIPELINE_STAGE: stage,
            schema.LAYOUT_KNOWN: self.layout is not None,
        }

    def identify(self, identity: Identity) -> None:
        instance = f"{identity.launch_id}-{identity.rank}"
        self.attributes |= {
            schema.SERVICE_INSTANCE_ID: self._users.get(schema.SERVICE_INSTANCE_ID, instance),
            schema.HOST_NAME: self._users.get(schema.HOST_NAME, identity.host),
            schema.RUN_ID: identity.run_id,
            schema.LAUNCH_ID: identity.launch_id,
            schema.RANK: identity.rank,
            schema.LOCAL_RANK: identity.local_rank,
            schema.WORLD_SIZE: identity.world_size,
        }

    def change_model(self, step: int, *, apart: bool) -> None:
        """Other weights are trained from that step on. If `apart`, they may be another model."""
        self._was_apart = self.attributes.get(schema.SEVERAL_MODELS, False)
        steps = [*self.attributes.get(schema.MODEL_CHANGES, "").split(), str(step)]
        self.attributes |= {
            schema.MODEL_CHANGES: " ".join(steps[:_MOST_CHANGES]),
            schema.SEVERAL_MODELS: self._was_apart or apart,
        }

    def rejoin_models(self) -> None:
        """The weights of the last change are trained together with the earlier ones."""
        if schema.SEVERAL_MODELS in self.attributes:
            self.attributes[schema.SEVERAL_MODELS] = self._was_apart

    def set_layout(self, replica: int | None, pipeline_stage: int, *, by_hand: bool) -> None:
        """Set the layout. One given by hand replaces any other; a guess only fills a gap."""
        if by_hand or self.layout is None:
            self.layout = (replica, pipeline_stage)
