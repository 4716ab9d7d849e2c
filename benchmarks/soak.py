"""A million steps against a receiver that fails at random: are all spans accounted for?"""

import tempfile
import time

import psutil

import otel_train as ot
from benchmarks.measuring import verdict
from benchmarks.sink import sink
from otel_train.runtime import current

STEPS = 1_000_000
WARM_UP = 100_000
STEPS_PER_S = 4000
MAX_GROWTH_MB = 20


def main() -> None:
    process, memory = psutil.Process(), []
    with sink(failure_rate=0.2) as receiver, tempfile.TemporaryDirectory() as folder:
        ot.init(endpoint=receiver.url, dir=folder)
        with ot.training_loop():
            for step in ot.iterations(range(STEPS)):
                for phase in (ot.forward, ot.backward, ot.optimizer_step):
                    with phase():
                        pass
                ot.log(loss=1 / (step + 1), tokens=4096)
                if step % 20 == 0:
                    time.sleep(20 / STEPS_PER_S)
                if step >= WARM_UP and step % 5000 == 0:
                    memory.append(process.memory_info().rss / 1e6)
                if step % 100_000 == 0:
                    print(f"step {step:,}", flush=True)
        deadline = time.monotonic() + 600
        while not ot.flush() and time.monotonic() < deadline:
            time.sleep(1)
        dropped = current.session.health()["otel_train.spans.dropped"]
        ot.shutdown()
        made, received = 5 * STEPS + STEPS // 20, receiver.take_count()
    growth = max(memory) - memory[0]
    whole, flat = made == received and not dropped, growth < MAX_GROWTH_MB
    print(f"{made:,} spans made, {received:,} received, {dropped:,} reported as dropped")
    print(f"  {verdict(whole, 'all received')}")
    print(f"Memory after warm-up grew by at most {growth:.1f} MB, from {memory[0]:.0f} MB")
    print(f"  {verdict(flat, f'{MAX_GROWTH_MB} MB')}")
    raise SystemExit(not (whole and flat))


if __name__ == "__main__":
    main()
