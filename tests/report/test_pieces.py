"""Reading a run in pieces gives what reading it at once gives, wherever it is cut."""

import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.watch import Journals
from otel_train.diagnose.table import rows
from otel_train.store.reader import launch
from otel_train.store.reader.rows import RowFile, Rows, StoredRows
from otel_train.store.reader.run import Reader, read_run
from otel_train.store.reader.stored import Input
from otel_train.views.document import document
from otel_train.views.summary import RunReport
from tests.diagnose.synthetic import Job
from tests.report.samples import RUNS, years_later


def verdict(run):
    said = document(RunReport(run))
    # Notes on journals come in the order in which those were found.
    return said | {"notes": sorted(said["notes"])}


def grow(run, copy, rng, *, to_the_end):
    """Lengthen the copy of each journal by any number of bytes."""
    for segment in sorted(run.glob("*/*.journal")):
        target, data = copy / segment.relative_to(run), segment.read_bytes()
        # The parent's note of a SIGTERM is a second segment, which follows a whole first one.
        whole = to_the_end or segment != max(segment.parent.iterdir())
        size = target.stat().st_size if target.exists() else 0
        [size] = rng.choices((size, rng.randint(size, len(data)), len(data)), (1, 4, 1))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data if whole else data[:size])


def check_pieces(run, rng, turns):
    # Small tables take their steps in many blocks, and go on without a rank that lags.
    small = mock.patch.multiple(launch, CELLS=1, LEAST_COLUMNS=16, MOST_WAITING_ROWS=24)
    with tempfile.TemporaryDirectory() as name, small, closing(Reader(Input(name))) as reader:
        copy = Path(name, run.name)
        for turn in range(turns):
            grow(run, copy, rng, to_the_end=turn == turns - 1)
            reader.source.add_journals(sorted(copy.iterdir()))
            reader.read()
            if reader.launches:
                at_once = read_run(copy)
                # Only a reader that saw the ranks write knows that they are alive.
                for each in reader.ranks:
                    each.silent = at_once.launches[-1].progress[each.rank].silent
                assert verdict(reader.run()) == verdict(at_once)


@settings(max_examples=25)
@given(st.sampled_from([each for each in RUNS if each.is_dir()]), st.randoms(use_true_random=True))
def test_a_real_run_can_be_cut_at_any_byte(run, rng):
    with years_later():
        check_pieces(run, rng, turns=4)


@settings(max_examples=6)
@given(st.randoms(use_true_random=True))
def test_a_running_job_whose_ranks_write_at_different_moments_can_be_cut_at_any_byte(rng):
    job = Job.healthy(3, 90, spikes=0.01)
    job.work["dataloading"][1, 30:] += 0.05
    # All its steps take less time than a rank needs to count as silent.
    for seconds in job.work.values():
        seconds /= 10
    with tempfile.TemporaryDirectory() as name:
        journals = Journals(Path(name), job, start_s=time.time() - job.step_s().sum())
        for rank in range(3):
            for count in [*sorted(rng.sample(range(1, 90), 12)), 90]:
                journals.write(count, [rank], batch=rng.random() < 0.3, readings=rng.random() < 0.3)
        check_pieces(Path(name, "run"), rng, turns=6)


@given(st.integers(0, 60), st.integers(1, 9), st.randoms())
def test_rows_come_out_once_and_in_order_whatever_the_order_of_their_parts(length, at_once, rng):
    packers, parts = [rows.RowPacker(1), rows.RowPacker(1)], []
    for number in range(length):
        values = {"forward": number} | ({"gc": 1} if number == 9 else {})
        for packer in packers:
            packer.rows.append((number // 25, number % 25, values))
            parts += [packer.take({}, 1, 1)] if rng.random() < 0.2 else []
    parts += [packer.take({}, 1, 1) for packer in packers]
    rng.shuffle(parts)
    stored = StoredRows(file := RowFile(), parts[0])
    for part in parts[1:]:
        stored.add(part)

    for first in range(0, length, at_once):
        read = Rows.unpack(stored.read(0, first, at_once), ["forward"])
        assert read.values[2].tolist() == read.numbers.tolist()
        assert sorted(read.numbers) == list(range(first, min(first + at_once, length)))
    assert (stored.lost, stored.first_step) == (0, 0 if length else None)
    file.close()
