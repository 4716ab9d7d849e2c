"""The step of `benchmarks.step`, beside other tracers for training. Run by `make bench-peers`."""

import logging
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measuring import verdict
from benchmarks.step import MEASURES, STEPS, Traced, Work, added_us, ours, times_less


@contextmanager
def nemo_lens(work: Work, url: str) -> Iterator[Traced]:
    os.environ.update(
        NEMO_LENS_ENABLED="1",
        NEMO_LENS_SPAN_GROUPS="per_step",
        OTEL_EXPORTER_OTLP_ENDPOINT=url,
        OTEL_EXPORTER_OTLP_PROTOCOL="http/protobuf",
    )
    from nemo.lens import NemoLensConfig, managed_span, setup_telemetry
    from opentelemetry import trace

    setup_telemetry(NemoLensConfig.from_env(), rank=0, world_size=1)

    def train() -> None:
        work.train_in_spans(lambda name, step: managed_span("step", name, step=step))

    yield Traced(train, trace.get_tracer_provider().force_flush)


@contextmanager
def one_logger(work: Work, url: str) -> Iterator[Traced]:
    from nv_one_logger.api.config import LoggerConfig, OneLoggerConfig
    from nv_one_logger.api.one_logger_provider import OneLoggerProvider
    from nv_one_logger.api.timed_span import timed_span
    from nv_one_logger.otel.exporter.otel_exporter import OTelExporter
    from nv_one_logger.recorder.default_recorder import DefaultRecorder
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    # The SDK would log a traceback for each span, over an attribute that is too large an integer.
    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)

    def train() -> None:
        work.train_in_spans(lambda name, step: timed_span(name))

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
        yield Traced(train, exporter._provider.force_flush)


@contextmanager
def traceml(work: Work, url: str) -> Iterator[Traced]:
    """It has no OTLP. Its aggregator is a process of its own, whose CPU is not counted."""
    import traceml_ai
    from traceml_ai.instrumentation.step_events import _STEP_TIME_QUEUE

    def train() -> None:
        for x, y in work.loader:
            with traceml_ai.trace_step(work.model):
                work.loss(work.model(x), y).backward()
                work.optimizer.step()
                work.optimizer.zero_grad()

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
                traceml_ai.init(mode="auto", logs_dir=folder, connect_timeout_sec=60, **address)
                yield Traced(train, flush)
            finally:
                aggregator.kill()


def main() -> None:
    os.environ["OTEL_BSP_MAX_QUEUE_SIZE"] = str(5 * STEPS)
    added = added_us([ours, traceml, nemo_lens, one_logger], without_otlp=[traceml])
    print(f"CPU added to a step of {statistics.median(added.pop('untraced')[:, 0]):.0f} µs")
    for index, what in enumerate(MEASURES):
        mine = added["ours"][:, index]
        print(f"  {what}: otel_train {statistics.median(mine):.0f} µs")
        for name in ("traceml", "nemo_lens", "one_logger"):
            ratio, text = times_less(mine, theirs := added[name][:, index])
            met = verdict(ratio > 1, "less") if name == "traceml" else ""
            print(f"    {name} {statistics.median(theirs):.0f} µs; ours is {text} {met}")


if __name__ == "__main__":
    main()
