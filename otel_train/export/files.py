"""Writes rank 0's metrics.jsonl to the run's folder, and the summaries, which may be remote."""

import json
import statistics
from pathlib import Path
from typing import Any

import fsspec

from otel_train.base.background import Background, Backlog, Deadline
from otel_train.base.guard import warn_of_disk, warn_once

_MOST_ROWS, _MOST_FILES = 10_000, 1000


class FileSink:
    """Rows and summaries each have a thread, as creating a file can take seconds."""

    def __init__(self, summary_dir: str | None) -> None:
        self.summary_dir = summary_dir
        """Where the summaries go, if not to the run's folder. A trainer may set it late."""
        self.all_ranks = True
        """Whether the timers of all ranks are written too, and not only rank 0's."""
        self.folder = Path()
        self.wandb_run: dict[str, Any] | None = None
        self._rows: Backlog[dict[str, Any]] = Backlog(_MOST_ROWS)
        self._files: Backlog[tuple[str, Any]] = Backlog(_MOST_FILES)
        self._row_writer = Background("rows", self._append_rows)
        self._file_writer = Background("summaries", self._write_files)

    def add_row(self, values: dict[str, Any]) -> None:
        self._rows.put(values)
        self._row_writer.wake()

    def add_validation(self, iteration: int, values: dict[str, Any]) -> None:
        self._write(f"wandb_loss_val_log/Val_Iter{iteration:09d}.json", values)

    def write_summaries(self, timers: dict[int, Any], metrics: dict[str, Any]) -> None:
        by_rank = {f"rank{rank:04d}": timers[rank] for rank in sorted(timers)}
        contents = {
            "rank0000": timers.get(0),
            "all_ranks": by_rank if self.all_ranks else None,
            "gpu_temperature_summary": _temperatures(timers) if self.all_ranks else None,
            "metrics_rank0000": dict(metrics),
            "wandb_rank0000": self.wandb_run,
        }
        for name, content in contents.items():
            if content:
                self._write(f"telemetry_callback_{name}.json", content)

    def flush(self, deadline: Deadline) -> bool:
        return all([self._row_writer.run(deadline), self._file_writer.run(deadline)])

    def close(self, deadline: Deadline) -> None:
        self._row_writer.run(deadline)
        if not self._file_writer.run(deadline):
            self._warn("it does not answer")
        self._row_writer.stop()
        self._file_writer.stop()

    def _append_rows(self) -> None:
        if not (lines := [json.dumps(row) + "\n" for row in self._rows.drain()]):
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / "metrics.jsonl").open("a") as file:
                file.writelines(lines)
        except OSError as error:
            warn_of_disk(self.folder, error.strerror)

    def _write(self, name: str, content: Any) -> None:
        self._files.put((name, content))
        self._file_writer.wake()

    def _write_files(self) -> None:
        for name, content in self._files.drain():
            try:
                # Not fsspec.open, which takes `*` and `::` in a folder's name for patterns.
                system, folder = self._file_system()
                system.makedirs(f"{folder}/{name}".rpartition("/")[0], exist_ok=True)
                system.pipe_file(f"{folder}/{name}", json.dumps(content, indent=2).encode())
            except Exception as error:
                self._warn(type(error).__name__)

    def _file_system(self) -> tuple[Any, str]:
        if self.summary_dir and "://" in self.summary_dir:
            system, folder = fsspec.core.url_to_fs(self.summary_dir)
            return system, folder.rstrip("/")
        return fsspec.filesystem("file"), self.summary_dir or str(self.folder)

    def _warn(self, reason: str) -> None:
        if self.summary_dir is None:
            warn_of_disk(self.folder, reason)
        else:
            warn_once("summaries", f"cannot write to summary_dir ({reason}); see metrics.jsonl")


def _temperatures(timers: dict[int, Any]) -> dict[str, Any] | None:
    ranks = [each["gpu_temperature"] for each in timers.values() if "gpu_temperature" in each]
    if not ranks:
        return None
    across = {name: _describe([r[name] for r in ranks]) for name in ("max", "mean", "median")}
    return {"gpu_temperature": across}


def _describe(values: list[float]) -> dict[str, float]:
    return {
        "mean": statistics.fmean(values),
        "median": statistics.median(values),
        "std_dev": statistics.stdev(values) if len(values) > 1 else 0.0,
        "min": min(values),
        "max": max(values),
        "count": len(values),
    }
