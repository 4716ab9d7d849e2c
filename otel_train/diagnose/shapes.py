"""Plain data that the parts hand to one another."""

from dataclasses import dataclass, field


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
