"""The CPU that a step of five empty spans costs: ours, against hand-written SDK spans."""

import statistics
import tempfile
import time
from collections.abc import Callable

from benchmarks.measuring import in_new_process, spread, verdict
from benchmarks.sink import sink

STEPS = 10_000
WARM_UP = 200
ROUNDS = 9
PHASES = ("dataloading", "forward", "backward", "optimizer_step")

Figures = tuple[float, float]


def measure(steps: Callable[[int], None], flush: Callable[[], object], count: int) -> Figures:
    """Microseconds of CPU a step: of the process until all is delivered, and of this thread."""
    steps(WARM_UP)
    flush()
    process, thread = time.process_time(), time.thread_time()
    steps(count)
    thread = time.thread_time() - thread
    flush()
    return (time.process_time() - process) / count * 1e6, thread / count * 1e6


def ours(url: str, total: int) -> Figures:
    import otel_train as ot

    def steps(count: int) -> None:
        for _ in range(count):
            with ot.iteration():
                with ot.dataloading():
                    pass
                with ot.forward():
                    pass
                with ot.backward():
                    pass
                with ot.optimizer_step():
                    pass

    with tempfile.TemporaryDirectory() as folder:
        ot.init(endpoint=url, dir=folder)
        with ot.training_loop():
            result = measure(steps, lambda: ot.flush(60), total)
        ot.shutdown()
    return result


def sdk(url: str, total: int) -> Figures:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    # The default queue would drop most of the spans, and so save the work of encoding them.
    processor = BatchSpanProcessor(OTLPSpanExporter(f"{url}/v1/traces"), max_queue_size=5 * total)
    provider.add_span_processor(processor)
    tracer = provider.get_tracer("by hand")

    def steps(count: int) -> None:
        for step in range(count):
            attributes = {"train.rank": 0, "train.step": step}
            with tracer.start_as_current_span("iteration", attributes=attributes):
                for phase in PHASES:
                    with tracer.start_as_current_span(phase, attributes=attributes):
                        pass

    return measure(steps, lambda: provider.force_flush(60_000), total)


def main() -> None:
    results: dict[Callable[[str, int], Figures], list[Figures]] = {ours: [], sdk: []}
    steps = STEPS + WARM_UP
    expected = {ours: 5 * steps + steps // 20, sdk: 5 * steps}
    with sink() as receiver:
        for _ in range(ROUNDS):
            for contender, figures in results.items():
                figures.append(in_new_process(contender, receiver.url, STEPS))
                if (count := receiver.take_count()) != expected[contender]:
                    raise SystemExit(f"{contender.__name__} delivered {count} spans")
    print(f"A step of five empty spans, all delivered; {ROUNDS} interleaved rounds")
    for index, (what, target) in enumerate([("whole process", 10), ("training thread", 25)]):
        mine, theirs = ([figure[index] for figure in results[each]] for each in (ours, sdk))
        ratios = [b / a for a, b in zip(mine, theirs, strict=True)]
        print(f"  {what}: otel_train {spread(mine, ' µs')}, SDK {spread(theirs, ' µs', 0)}")
        met = statistics.median(ratios) >= target
        print(f"    {spread(ratios, ' times less')} {verdict(met, f'{target} times')}")


if __name__ == "__main__":
    main()
