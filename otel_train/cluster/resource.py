"""The attributes that say where a span or a metric comes from."""

import math
import os
import time
from dataclasses import dataclass
from typing import Any

import psutil
from opentelemetry.sdk.resources import OTELResourceDetector
from opentelemetry.sdk.resources import Resource as SdkResource

from otel_train import schema
from otel_train.cluster.identity import Identity
from otel_train.settings import Settings


@dataclass(frozen=True, kw_only=True, slots=True)
class Layout:
    """This rank's place in the parallelism."""

    replica: int
    """Ranks of one replica share a batch."""
    pipeline_stage: int = 0
    """Ranks of one stage do the same work."""
    known: bool = False
    """False when nobody told us, and the above are the defaults."""


class Resource:
    """Parts of it are learned late, and by different threads."""

    def __init__(self, settings: Settings, *, first_in_process: bool) -> None:
        self._users = dict(OTELResourceDetector().detect().attributes)
        self._layout: tuple[int | None, int] | None = None
        self.wall_offset_ns = time.time_ns() - time.perf_counter_ns()
        """From the records' clock to Unix time. It is read once, as the wall clock can jump."""
        started = min(time.time(), psutil.Process().create_time() if first_in_process else math.inf)
        self.attributes: dict[str, Any] = {
            **SdkResource.create().attributes,
            schema.SERVICE_NAME: self._users.get(schema.SERVICE_NAME) or settings.run_name,
            schema.PROCESS_PID: os.getpid(),
            schema.PROCESS_START: int(started * 1e9),
            schema.DEVICE: "cpu",
            schema.TRACE_EVERY: settings.trace_every,
            schema.SKIP_FIRST_STEPS: settings.skip_first_steps,
        }

    @property
    def layout(self) -> Layout:
        replica, stage = self._layout or (None, 0)
        rank = self.attributes.get(schema.RANK, 0)
        known = self._layout is not None
        return Layout(
            replica=rank if replica is None else replica, pipeline_stage=stage, known=known
        )

    def current(self) -> dict[str, Any]:
        layout = self.layout
        return self.attributes | {
            schema.REPLICA: layout.replica,
            schema.PIPELINE_STAGE: layout.pipeline_stage,
            schema.LAYOUT_KNOWN: layout.known,
        }

    def update(self, attributes: dict[str, Any]) -> None:
        # In place and in one call, which no other thread can interrupt.
        self.attributes.update(attributes)

    def identify(self, identity: Identity) -> None:
        instance = f"{identity.launch_id}-{identity.rank}"
        self.update(
            {
                schema.SERVICE_INSTANCE_ID: self._users.get(schema.SERVICE_INSTANCE_ID, instance),
                schema.HOST_NAME: self._users.get(schema.HOST_NAME, identity.host),
                schema.RUN_ID: identity.run_id,
                schema.LAUNCH_ID: identity.launch_id,
                schema.RANK: identity.rank,
                schema.LOCAL_RANK: identity.local_rank,
                schema.WORLD_SIZE: identity.world_size,
            }
        )

    def take_layout(self, other: "Resource") -> None:
        self._layout = other._layout

    def set_layout(self, replica: int | None, pipeline_stage: int, *, by_hand: bool) -> None:
        """The user's word replaces any other; a guess only fills a gap."""
        if by_hand or self._layout is None:
            self._layout = (replica, pipeline_stage)
