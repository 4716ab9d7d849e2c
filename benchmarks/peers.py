"""The step of five empty spans, beside other tracers for training. Run by `make bench-peers`."""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import in_new_process, spread
from benchmarks.sink import sink
from benchmarks.spans import PHASES, WARM_UP, Figures, measure, ours

STEPS = 2000
"""As many as TraceML's queue holds."""
ROUNDS = 5


def nemo_lens(url: str, total: int) -> Figures:
    os.environ.update(
        NEMO_LENS_ENABLED="1",
        NEMO_LENS_SPAN_GROUPS="per_step",
        OTEL_EXPORTER_OTLP_ENDPOINT=url,
        OTEL_EXPORTER_OTLP_PROTOCOL="http/protobuf",
    )
    from nemo.lens import NemoLensConfig, managed_span, setup_telemetry
    from opentelemetry import trace

    setup_telemetry(NemoLensConfig.from_env(), rank=0, world_size=1)

    def steps(count: int) -> None:
        for step in range(count):
            with managed_span("step", "iteration", step=step):
                for phase in PHASES:
                    with managed_span("step", phase, step=step):
                        pass

    return measure(steps, trace.get_tracer_provider().force_flush, total)


def one_logger(url: str, total: int) -> Figures:
    from nv_one_logger.api.config import LoggerConfig, OneLoggerConfig
    from nv_one_logger.api.one_logger_provider import OneLoggerProvider
    from nv_one_logger.api.timed_span import timed_span
    from nv_one_logger.otel.exporter.otel_exporter import OTelExporter
    from nv_one_logger.recorder.default_recorder import DefaultRecorder
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    # The SDK would log a traceback for each span, over an attribute that is too large an integer.
    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)

    def steps(count: int) -> None:
        for _ in range(count):
            with timed_span("iteration"):
                for phase in PHASES:
                    with timed_span(phase):
                        pass

    with tempfile.TemporaryDirectory() as folder:
        config = OneLoggerConfig(
            application_name="benchmark",
            world_size_or_fn=1,
            session_tag_or_fn="benchmark",
            logger_config=LoggerConfig(
                log_file_path_for_info=f"{folder}/info", log_file_path_for_err=f"{folder}/errors"
            ),
        )
        exporter = OTelExporter(OTLPSpanExporter(f"{url}/v1/traces"))
        OneLoggerProvider.instance().configure(config, DefaultRecorder([exporter]))
        return measure(steps, exporter._provider.force_flush, total)


def traceml(url: str, total: int) -> Figures:
    """It has no OTLP. Its aggregator is a process of its own, whose CPU is not counted."""
    import torch
    import traceml_ai
    from traceml_ai.instrumentation.step_events import _STEP_TIME_QUEUE
    from traceml_ai.utils.timing import timed_region

    model = torch.nn.Identity()
    regions = ("dataloader_next", "forward_time", "backward_time", "optimizer_step")
    names = [f"_traceml_internal:{region}" for region in regions]

    def steps(count: int) -> None:
        for _ in range(count):
            with traceml_ai.trace_step(model):
                for name in names:
                    with timed_region(name):
                        pass

    def flush() -> None:
        while not _STEP_TIME_QUEUE.empty():
            time.sleep(0.05)
        time.sleep(0.5)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        serve = [Path(sys.executable).with_name("traceml"), "serve", f"--aggregator-port={port}"]
        with subprocess.Popen(serve, cwd=folder, stdout=subprocess.DEVNULL) as aggregator:
            try:
                address = {"aggregator_host": "127.0.0.1", "aggregator_port": port}
                traceml_ai.init(mode="manual", logs_dir=folder, connect_timeout_sec=60, **address)
                return measure(steps, flush, total)
            finally:
                aggregator.kill()


def main() -> None:
    os.environ["OTEL_BSP_MAX_QUEUE_SIZE"] = str(5 * STEPS)
    results: dict[str, list[Figures]] = {}
    with sink() as receiver:
        for _ in range(ROUNDS):
            for contender in (ours, nemo_lens, one_logger, traceml):
                figures = in_new_process(contender, receiver.url, STEPS)
                results.setdefault(contender.__name__, []).append(figures)
                if receiver.take_count() < 5 * (STEPS + WARM_UP) and contender is not traceml:
                    raise SystemExit(f"{contender.__name__} did not deliver every span")
    print(f"CPU for a step of five empty spans; {ROUNDS} interleaved rounds")
    for name, figures in results.items():
        for index, what in enumerate(("whole process", "training thread")):
            times = [each[index] for each in figures]
            ratios = [t / mine[index] for t, mine in zip(times, results["ours"], strict=True)]
            print(f"  {name}, {what}: {spread(times, ' µs', 0)}, {spread(ratios, ' times ours')}")


if __name__ == "__main__":
    main()
