"""Plain data that the parts hand to one another."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True, slots=True)
class Identity:
    """Which process of which job this is."""

    run_id: str
    launch_id: str
    rank: int
    local_rank: int
    world_size: int
    host: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Layout:
    """This rank's place in the parallelism."""

    replica: int
    """Ranks of one replica share a batch."""
    pipeline_stage: int = 0
    """Ranks of one stage do the same work."""
    known: bool = False
    """False when nobody told us, and the above are the defaults."""


@dataclass(frozen=True, kw_only=True, slots=True)
class GpuReading:
    """One sample of a GPU's sensors; None where the GPU does not have the sensor."""

    temperature_c: float | None = None
    utilization: float | None = None
    """From 0 to 1."""
    power_w: float | None = None
    memory_bytes: int | None = None
    throttled: tuple[str, ...] = ()
    """What holds the clocks down now: any of "power", "thermal" and "hardware"."""


@dataclass(kw_only=True, slots=True)
class RankWindow:
    """Where one rank's time went in one metrics window: the input of the live diagnosis."""

    rank: int
    host: str
    pipeline_stage: int = 0
    layout_known: bool = False
    first_step: int
    last_step: int
    iterations: int
    """Timed iterations, which leaves out warm-up. Always at least 1."""
    wall_s: float
    """From the end of the previous window (for the first, of warm-up) to the end of this one."""
    seconds: dict[str, float]
    """Totals by phase, none inside another: `schema.WORK_PHASES` and `schema.WAIT_PHASES`, which
    add up to the iterations' time, then validation_loop, checkpoint_save and checkpoint_load."""
    median_s: dict[str, float] = field(default_factory=dict)
    """Each work and wait phase's median over the iterations, which a single stall does not move."""
    gc_s: float = 0.0
    """Garbage collection, which is also part of the phase that it interrupted."""
    tokens: float | None = None
    gpu_temperature_c: float | None = None
    gpu_throttled: tuple[str, ...] = ()
