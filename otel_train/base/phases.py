"""The table of phases, with every trait that some part of the package needs to know."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from otel_train.base import schema


@dataclass(frozen=True, kw_only=True, slots=True)
class PhaseRow:
    """One phase. The recorder, the metrics, the checks, the page and the dashboards read this."""

    name: str
    kind: Literal["work", "wait", "pause", "interruption"]
    """A step consists of a rank's own work and its waits for other ranks. Training stops for a
    pause. An interruption also counts for the phase in which it happens."""
    label: str
    """For a step's phase, its header in a narrow table. For a pause, what one pause is called."""
    colour: str
    metric: str | None = None
    """The key of its mean time in wandb, under `profiler/`."""
    lost_to: str | None = None
    """The part of the goodput that it counts for, if it is not useful. A pause is never useful,
    and by default counts under its own name. With "checkpoints", it is a checkpoint."""
    has_span: bool = True
    opaque: bool = False
    """What torch does inside it belongs to it. So a dataset's transform is not a forward."""
    per_batch: bool = False
    """The phase happens once for each micro-batch."""
    computes: bool = False
    """The phase runs the model, so on a GPU the current stream is the training's."""
    host_only: bool = False
    """The phase usually gives the GPU no work."""
    sparse: bool = False
    """The phase may come only every few steps. It prepares the next step, and is no stall."""
    may_hide_waits: bool = False
    """A rank that stands still in it may be waiting for another rank."""
    may_take_long: Literal["never", "always", "if marked by hand"] = "never"
    """When the watchdog gives it ten times as long."""


_ROWS = (
    PhaseRow(
        name=schema.DATALOADING,
        kind="work",
        label="data",
        colour="#e69f00",
        metric="data_loading_time",
        lost_to="dataloading",
        opaque=True,
        per_batch=True,
        host_only=True,
    ),
    PhaseRow(
        name=schema.FORWARD,
        kind="work",
        label="forward",
        colour="#56b4e9",
        metric="avg_forward_pass_time",
        opaque=True,
        per_batch=True,
        computes=True,
        may_hide_waits=True,
    ),
    PhaseRow(
        name=schema.BACKWARD,
        kind="work",
        label="backward",
        colour="#0072b2",
        metric="backward_pass_time",
        opaque=True,
        per_batch=True,
        computes=True,
        may_hide_waits=True,
    ),
    PhaseRow(
        name=schema.OPTIMIZER_STEP,
        kind="work",
        label="optim",
        colour="#009e73",
        metric="optimizer_step_time",
        may_hide_waits=True,
    ),
    PhaseRow(name=schema.GRAPH_REPLAY, kind="work", label="graph", colour="#3b5b92", computes=True),
    PhaseRow(
        name=schema.ROLLOUT,
        kind="work",
        label="rollout",
        colour="#a6cf6b",
        metric="rollout_time",
        opaque=True,
        computes=True,
        sparse=True,
        # It may wait for an inference server, where no hook sees its progress.
        may_take_long="if marked by hand",
    ),
    PhaseRow(
        name=schema.OTHER,
        kind="work",
        label="other",
        colour="#e6dcc8",
        has_span=False,
        host_only=True,
    ),
    PhaseRow(
        name=schema.BETWEEN,
        kind="work",
        label="between",
        colour="#b8a888",
        lost_to="other",
        has_span=False,
        host_only=True,
    ),
    PhaseRow(
        name=schema.GRADIENT_SYNC,
        kind="wait",
        label="sync",
        colour="#c5ccd3",
        metric="gradient_sync_time",
    ),
    PhaseRow(name=schema.COLLECTIVE, kind="wait", label="coll", colour="#8d98a3"),
    PhaseRow(
        name=schema.VALIDATION_LOOP,
        kind="pause",
        label="validation loop",
        colour="#cc79a7",
        lost_to="validation",
    ),
    PhaseRow(
        name=schema.CHECKPOINT_SAVE,
        kind="pause",
        label="checkpoint save",
        colour="#8e6bbf",
        metric="checkpoint_save_time",
        lost_to="checkpoints",
        opaque=True,
        may_take_long="always",
    ),
    PhaseRow(
        name=schema.CHECKPOINT_LOAD,
        kind="pause",
        label="checkpoint load",
        colour="#8e6bbf",
        metric="checkpoint_load_time",
        lost_to="checkpoints",
        opaque=True,
        may_take_long="always",
    ),
    PhaseRow(
        name=schema.COMPILE,
        kind="interruption",
        label="compile",
        colour="#f0e442",
        opaque=True,
        may_take_long="always",
    ),
    PhaseRow(name=schema.GC, kind="interruption", label="gc", colour="#d55e00"),
)


def _names(has_trait: Callable[[PhaseRow], object]) -> tuple[str, ...]:
    return tuple(row.name for row in _ROWS if has_trait(row))


PHASES = {row.name: row for row in _ROWS}
WORK_PHASES = _names(lambda row: row.kind == "work")
WAIT_PHASES = _names(lambda row: row.kind == "wait")
PAUSES = _names(lambda row: row.kind == "pause")
INTERRUPTIONS = _names(lambda row: row.kind == "interruption")
STEP_PHASES = WORK_PHASES + WAIT_PHASES
"""The times of these phases add up to a step."""
MARKED_PHASES = _names(lambda row: row.kind == "work" and row.has_span)
OPAQUE_PHASES = _names(lambda row: row.opaque)
PER_BATCH_PHASES = _names(lambda row: row.per_batch)
COMPUTING_PHASES = _names(lambda row: row.computes)
HOST_PHASES = _names(lambda row: row.host_only)
SPARSE_PHASES = _names(lambda row: row.sparse)
MAY_HIDE_WAITS = _names(lambda row: row.may_hide_waits)
PASSES = (schema.FORWARD, schema.BACKWARD)
"""An inspected step splits these two phases by module."""
