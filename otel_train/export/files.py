"""Rank 0's files: metrics.jsonl in the run's folder, and the summaries, which may be remote."""

import json
import statistics
from pathlib import Path
from typing import Any

import fsspec

from otel_train.base.background import Deadline, Errands
from otel_train.base.guard import warn_of_disk, warn_once


class FileSink:
    """Each folder has its own thread, so that a slow bucket never holds up metrics.jsonl."""

    def __init__(self, summary_dir: str | None) -> None:
        self.summary_dir = summary_dir
        self.all_ranks = True
        """Whether the timers of all ranks are written too, and not only rank 0's."""
        self.folder = Path()
        self._lines: list[dict[str, Any]] = []
        self._local = Errands("metrics-file", limit=1)
        self._summaries = Errands("summaries")

    def add_row(self, values: dict[str, Any]) -> None:
        if len(self._lines) < 10_000:
            self._lines.append(values)
        self._local.put(self._append)

    def add_validation(self, iteration: int, values: dict[str, Any]) -> None:
        self._write(f"wandb_loss_val_log/Val_Iter{iteration:09d}.json", values)

    def write_summaries(
        self, timers: dict[int, Any], metrics: dict[str, Any], wandb_run: dict[str, Any] | None
    ) -> None:
        by_rank = {f"rank{rank:04d}": timers[rank] for rank in sorted(timers)}
        contents = {
            "rank0000": timers.get(0),
            "all_ranks": by_rank if self.all_ranks else None,
            "gpu_temperature_summary": _temperatures(timers) if self.all_ranks else None,
            "metrics_rank0000": dict(metrics),
            "wandb_rank0000": wandb_run,
        }
        for name, content in contents.items():
            if content:
                self._write(f"telemetry_callback_{name}.json", content)

    def flush(self, deadline: Deadline) -> bool:
        return all([self._local.run(deadline), self._summaries.run(deadline)])

    def close(self, deadline: Deadline) -> None:
        self._local.run(deadline)
        if not self._summaries.run(deadline):
            self._warn("it does not answer")
        self._local.stop()
        self._summaries.stop()

    def _append(self) -> None:
        rows = self._lines[:]
        del self._lines[: len(rows)]
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / "metrics.jsonl").open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
        except OSError as error:
            warn_of_disk(self.folder, error.strerror)

    def _write(self, name: str, content: Any) -> None:
        def write() -> None:
            try:
                # Not fsspec.open, which takes `*` and `::` in a folder's name for patterns.
                system, folder = self._file_system()
                system.makedirs(f"{folder}/{name}".rpartition("/")[0], exist_ok=True)
                system.pipe_file(f"{folder}/{name}", json.dumps(content, indent=2).encode())
            except Exception as error:
                self._warn(type(error).__name__)

        self._summaries.put(write)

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
