"""`otel-train watch` in a real terminal, beside a real job."""

import re
import signal
import time
from pathlib import Path

import pyte
import pytest
import torch

import otel_train as ot
from benchmarks.watch import Journals, Terminal
from otel_train.diagnose.failures.progress import FINISHED
from tests import jobs
from tests.diagnose.cases import Net
from tests.diagnose.scenarios import report_of
from tests.diagnose.synthetic import Job
from tests.receiver import eventually

LEAVES_THE_SCREEN, SHOWS_THE_CURSOR = b"\x1b[?1049l", b"\x1b[?25h"


class Screen:
    """What a user would see in a terminal of 80 by 24."""

    def __init__(self, terminal):
        self.cells, self._terminal, self._fed = pyte.Screen(80, 24), terminal, 0
        self._stream = pyte.ByteStream(self.cells)

    def shows(self, *patterns):
        """Wait until all are on the screen at once, and return it as one line."""

        def found():
            output = self._terminal.output
            self._stream.feed(output[self._fed :])
            self._fed, text = len(output), " ".join(" ".join(self.cells.display).split())
            return all(re.search(pattern, text) for pattern in patterns) and text

        try:
            return eventually(found, 90)
        except AssertionError:
            raise AssertionError("\n".join([f"No {patterns} in:", *self.cells.display])) from None


class Data(torch.utils.data.IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        while True:
            if self.rank == 1 and Path("slow").exists():
                time.sleep(0.15)
            while self.rank == 1 and Path("hang").exists():
                time.sleep(0.5)
            yield torch.ones(4)


def train(rank):
    @ot.instrument(hang_timeout=5, wandb=False, run_id="watched")
    def loop():
        net = Net(0.1)
        model = torch.nn.parallel.DistributedDataParallel(net)
        for x in torch.utils.data.DataLoader(Data(rank), batch_size=2):
            net.update(model(x).square().mean())
            if Path("stop").exists():
                raise ValueError("bad \x1b]0;title\x07 [red]batch")

    loop()


@pytest.mark.slow
def test_a_job_that_runs_slows_down_hangs_is_killed_and_restarts():
    with Terminal() as terminal:
        screen = Screen(terminal)
        screen.shows("^WAITING No run in otel_runs yet")
        with jobs.Job(train, 2) as job:
            screen.shows(
                r"^RUNNING step \d\d+, \d s ago .*2 ranks, run watched",
                r"Speed \S+ m?s a step, \S+ samples/s Phases forward",
                r"Loss \S+, from \S+ at first Peak memory \S+ [MG]B on the host",
            )
            Path("slow").touch()
            screen.shows(
                r"^RUNNING .* Rank 1 on \S+ is slow in dataloading",
                r"doing 1 \S+ \S+ ms dataloading \+\S+ ms: (Data\.)?__iter__",
            )
            Path("hang").touch()
            text = screen.shows(
                r"^HUNG .* Rank 1 got stuck in dataloading",
                r"doing 1 .* stuck in dataloading: __iter__ .* 0 .* waits in gradient_sync",
            )
            assert report_of("otel_runs")["verdict"][0].split(". ")[0] in text
            for process in job.processes:
                process.kill()
        text = screen.shows(r"^SILENT .* Rank 1 got stuck", r"doing 1 .* gone; before: stuck")
        report = report_of("otel_runs")
        assert (report["state"], report["verdict"][0].split(". ")[0] in text) == ("silent", True)

        Path("hang").unlink()
        with jobs.Job(train, 2) as job:
            screen.shows(r"^RUNNING step \d\d+.* launch 2.* The run is running, after 1 restart")
            Path("stop").touch()
            job.wait()
        screen.shows("^FAILED", re.escape(r"bad \x1b]0;title\x07 [red]batch"))
        assert screen.cells.title == ""

        terminal.process.send_signal(signal.SIGINT)
        assert terminal.wait() == 0
    assert b"FAILED" in terminal.output.partition(LEAVES_THE_SCREEN)[2]
    assert b"Traceback" not in terminal.output


def test_sigterm_gives_the_terminal_back():
    Journals(Path("otel_runs"), Job.healthy(2, 50)).write(50, batch=True, state=FINISHED)
    with Terminal() as terminal:
        screen = Screen(terminal)
        screen.shows(
            "^FINISHED step 49, .* No fault found: no rank holds the others back", r"doing \d node0"
        )
        assert (screen.cells.buffer[0][0].fg, screen.cells.cursor.hidden) == ("green", True)
        terminal.process.terminate()
        assert terminal.wait() == 0
    assert LEAVES_THE_SCREEN in terminal.output
    assert SHOWS_THE_CURSOR in terminal.output
