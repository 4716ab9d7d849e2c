"""Checks what a run needs around it: torch's functions, GPU sensors, a folder and a collector."""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pynvml
import torch
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train.api.decorator import hooked
from otel_train.base import schema
from otel_train.base.settings import Settings
from otel_train.cli.doctor.results import Grade, Result, judged
from otel_train.cli.ranks import Hardware
from otel_train.export.otlp import endpoint, transport
from otel_train.hooks.install import missing_hooks
from otel_train.sensors import cuda, nvml
from otel_train.testing import capture

COLLECTOR_TIMEOUT_S = 5.0


def hooks() -> Result:
    with capture(), hooked():
        missing = missing_hooks()
    found = "this torch has every function that we hook"
    return judged(not missing, f"not found: {', '.join(missing)}" if missing else found)


def sensors(hardware: Hardware) -> Result:
    if not hardware.gpu:
        return Result(Grade.REMARK, "not checked: no CUDA or ROCm device is in use")
    if torch.version.hip:
        return Result(Grade.REMARK, "ROCm has no NVML, so utilisation and throttling are not read")
    try:
        reading = nvml.read(
            nvml.find(cuda.describe(cuda.driver().current_device())[schema.GPU_UUID])
        )
    except pynvml.NVMLError as error:
        return Result(Grade.FAILED, f"NVML cannot read this GPU: {error}")
    values = {
        "temperature": reading.temperature_c is not None and f"{reading.temperature_c:.0f} C",
        "power": reading.power_w is not None and f"{reading.power_w:.0f} W",
        "utilisation": reading.utilization is not None and f"{reading.utilization:.0%}",
        "memory": reading.memory_bytes is not None and f"{reading.memory_bytes / 2**30:.1f} GiB",
    }
    words = [f"{name} {value or 'unknown'}" for name, value in values.items()]
    faults = [f"throttled: {name}" for name in reading.throttled if name in schema.THROTTLE_FAULTS]
    usual = all(values.values()) and not faults
    return Result(Grade.OK if usual else Grade.REMARK, ", ".join(words + faults))


def folder(settings: Settings) -> Result:
    """Check that the run's folder can be written to. The check leaves nothing behind."""
    path = settings.dir.absolute()
    existing = next(each for each in (path, *path.parents) if os.path.lexists(each))
    try:
        with tempfile.TemporaryFile(dir=existing) as file:
            file.write(bytes(4096))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return Result(Grade.FAILED, f"cannot write to {_shown(path)}: {error.strerror}")
    free_mb = shutil.disk_usage(existing).free / 1e6
    if free_mb < settings.max_journal_mb:
        return Result(Grade.REMARK, f"{_shown(path)} has {free_mb:.0f} MB, under max_journal_mb")
    return Result(Grade.OK, f"{_shown(path)} can be written, and has {free_mb / 1e3:,.1f} GB free")


def collector(settings: Settings) -> Result:
    """Check that the collector answers, by sending it a request without spans."""
    if (target := endpoint.resolve(settings.endpoint, "traces")) is None:
        return Result(Grade.REMARK, "none is set, so spans stay in the folder")
    request = ExportTraceServiceRequest()
    request.resource_spans.add()
    connection = transport.connect(replace(target, timeout_s=COLLECTOR_TIMEOUT_S))
    try:
        outcome = connection.send(request.SerializeToString())
    finally:
        connection.close()
    if outcome.fault in (transport.Fault.NO_CONNECTION, transport.Fault.TIMEOUT):
        return Result(Grade.REMARK, f"{target} ({outcome.reason}), so spans stay in the folder")
    accepted = outcome.verdict is transport.Verdict.ACCEPTED
    return judged(accepted, f"{target} " + ("takes spans" if accepted else f"({outcome.reason})"))


def _shown(path: Path) -> str:
    """Without the user's name, as the table is for pasting."""
    home = Path.home()
    return str(Path("~", path.relative_to(home)) if path.is_relative_to(home) else path)
