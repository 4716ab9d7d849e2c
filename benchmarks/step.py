"""The CPU that the decorator adds to a real step, against SDK spans placed by hand around it."""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy

from benchmarks.measuring import verdict
from benchmarks.sink import sink

STEPS = 1000
"""In a block. The contenders take turns, which cancels the machine's changes of speed."""
BLOCKS, STARTS = 10, 3
"""Each contender's process is started several times, and runs that many blocks after a first."""
MEASURES = ("whole process", "training thread")


class Work:
    """A `DataLoader`, one `Linear`, and SGD."""

    def __init__(self, steps: int = STEPS) -> None:
        import torch

        torch.set_num_threads(1)
        data = torch.utils.data.TensorDataset(torch.randn(8 * steps, 16), torch.randn(8 * steps, 1))
        self.loader = torch.utils.data.DataLoader(data, batch_size=8)
        self.model = torch.nn.Linear(16, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        self.loss = torch.nn.functional.mse_loss

    def train(self) -> None:
        for x, y in self.loader:
            self.loss(self.model(x), y).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def train_in_spans(self, span: Callable[[str, int], AbstractContextManager[Any]]) -> None:
        batches = iter(self.loader)
        for step in range(len(self.loader)):
            with span("iteration", step):
                with span("dataloading", step):
                    x, y = next(batches)
                with span("forward", step):
                    loss = self.loss(self.model(x), y)
                with span("backward", step):
                    loss.backward()
                with span("optimizer_step", step):
                    self.optimizer.step()
                self.optimizer.zero_grad()


class Traced(NamedTuple):
    train: Callable[[], object]
    deliver: Callable[[], object]


Contender = Callable[[Work, str], AbstractContextManager[Traced]]


@contextmanager
def untraced(work: Work, url: str) -> Iterator[Traced]:
    yield Traced(work.train, lambda: None)


@contextmanager
def ours(work: Work, url: str) -> Iterator[Traced]:
    import otel_train as ot

    with tempfile.TemporaryDirectory() as folder:
        yield Traced(ot.instrument(endpoint=url, dir=folder)(work.train), lambda: ot.flush(60))
        ot.shutdown()


@contextmanager
def sdk(work: Work, url: str) -> Iterator[Traced]:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    # The default queue could drop spans, and so save the work of encoding them.
    processor = BatchSpanProcessor(OTLPSpanExporter(f"{url}/v1/traces"), max_queue_size=5 * STEPS)
    provider.add_span_processor(processor)
    tracer = provider.get_tracer("by hand")

    def span(name: str, step: int) -> AbstractContextManager[Any]:
        return tracer.start_as_current_span(name, attributes={"train.rank": 0, "train.step": step})

    yield Traced(lambda: work.train_in_spans(span), provider.force_flush)


def added_us(
    contenders: Sequence[Contender], without_otlp: Sequence[Contender] = ()
) -> dict[str, Any]:
    """For each, the microseconds that it adds to a step, by block and by measure. For `untraced`,
    those of the step."""
    everyone = (untraced, *contenders)
    figures: dict[Contender, list[tuple[float, float]]] = {each: [] for each in everyone}
    with sink() as receiver:
        for _ in range(STARTS):
            with ExitStack() as stack:
                pipes = [stack.enter_context(_started(each, receiver.url)) for each in everyone]
                for block in range(BLOCKS + 1):
                    for contender, pipe in zip(everyone, pipes, strict=True):
                        pipe.send(True)
                        figures[contender] += [pipe.recv()][:block]
                        sends = contender not in (untraced, *without_otlp)
                        if (count := receiver.take_count()) < 5 * STEPS * sends:
                            raise SystemExit(f"{contender.__name__} delivered {count} spans")
    plain = numpy.array(figures[untraced])
    added = {each.__name__: numpy.array(figures[each]) - plain for each in contenders}
    return {"untraced": plain, **added}


def times_less(mine: Any, theirs: Any) -> tuple[float, str]:
    """The ratio of the medians, and as text with its 95% interval."""
    picks = numpy.random.default_rng(0).integers(len(mine), size=(2000, len(mine)))
    ratios = numpy.median(theirs[picks], axis=1) / numpy.median(mine[picks], axis=1)
    low, high = numpy.quantile(ratios, (0.025, 0.975))
    ratio = statistics.median(theirs) / statistics.median(mine)
    return ratio, f"{ratio:.1f} times less ({low:.1f} to {high:.1f})"


@contextmanager
def _started(contender: Contender, url: str) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_serve, args=(contender, url, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        if process.is_alive():
            ours.send(False)
        process.join()


def _serve(contender: Contender, url: str, pipe: Connection) -> None:
    with contender(Work(), url) as traced:
        while pipe.recv():
            process, thread = time.process_time(), time.thread_time()
            traced.train()
            thread = time.thread_time() - thread
            traced.deliver()
            pipe.send(((time.process_time() - process) / STEPS * 1e6, thread / STEPS * 1e6))


def main() -> None:
    added = added_us([ours, sdk])
    step = statistics.median(added["untraced"][:, 0])
    print(f"CPU added to a step of {step:.0f} µs, all delivered; {STARTS * BLOCKS} blocks in turn")
    for index, (what, target) in enumerate(zip(MEASURES, (4, 5), strict=True)):
        mine, theirs = added["ours"][:, index], added["sdk"][:, index]
        ratio, text = times_less(mine, theirs)
        both = (
            f"otel_train {statistics.median(mine):.0f} µs, SDK {statistics.median(theirs):.0f} µs"
        )
        print(f"  {what}: {both}; {text} {verdict(ratio >= target, f'{target} times')}")


if __name__ == "__main__":
    main()
