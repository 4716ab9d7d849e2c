"""Three production traces with published causes.

They come with Jinkun Lin et al., "Understanding Stragglers in Large Model Training Using What-if
Analysis" (OSDI 2025): https://github.com/ByteDance-Seed/StragglerAnalysis, under Apache-2.0.
"""

from collections import defaultdict
from pathlib import Path

import pyarrow.parquet
import pytest
import yaml

from tests.report.spans import Rank, report_of

FOLDER = Path(__file__).parents[3] / "shared" / "straggler-traces"
WORK = {
    "forward-compute": "forward",
    "backward-compute": "backward",
    "optimizer": "optimizer_step",
    "gc": "gc",
}

pytestmark = pytest.mark.skipif(
    not FOLDER.is_dir(), reason=f"the StragglerAnalysis traces are not in {FOLDER}"
)


def converted(name, *, with_layout=True):
    """Return the trace's ranks in our schema, with its sampled steps laid end to end."""
    world_size = yaml.safe_load((FOLDER / f"meta-{name}.yaml").read_text())["world_size"]
    operations = defaultdict(lambda: defaultdict(list))
    stages, lengths = {}, defaultdict(float)
    for row in pyarrow.parquet.read_table(FOLDER / f"trace-{name}.parquet").to_pylist():
        end = row["start_ts"] + row["duration"]
        operations[row["rank"]][row["step"]].append((row["start_ts"], end, row["optype"]))
        stages[row["rank"]] = row["stage"]
        lengths[row["step"]] = max(lengths[row["step"]], end)
    for number, steps in operations.items():
        layout = {"train.pipeline_stage": stages[number], "train.layout_known": True}
        rank, now = Rank(number, world_size, **(layout if with_layout else {})), 1.0
        for step in sorted(lengths):
            ordered, at_step = sorted(steps[step]), {"train.step": step}
            busy_until, last = ordered[0][0], max(end for _, end, _ in ordered)
            iteration = rank.span("iteration", now + busy_until, now + last, attributes=at_step)
            for start, end, kind in ordered:
                # A send and a receive can run at once, and are then one wait.
                if end > busy_until:
                    phase = WORK.get(kind, "collective")
                    rank.span(phase, now + max(start, busy_until), now + end, iteration, at_step)
                    busy_until = end
            now += lengths[step]
        yield rank


def kinds(report):
    return [finding["kind"] for finding in report["findings"]]


@pytest.mark.parametrize("with_layout", [True, False])
def test_the_slowed_worker_is_named_alone(with_layout):
    report = report_of(converted("AR", with_layout=with_layout))

    assert [straggler["rank"] for straggler in report["stragglers"]] == [0]
    assert kinds(report) == []
    assert len(report["missing_ranks"]) == 48


def test_uneven_sequence_lengths_blame_no_rank():
    report = report_of(converted("SE"))

    assert report["stragglers"] == []
    assert kinds(report) == ["workload_imbalance", "stage_imbalance"]


def test_a_long_last_stage_blames_no_rank():
    report = report_of(converted("ST"))

    assert report["stragglers"] == []
    assert kinds(report) == ["stage_imbalance"]
    assert report["findings"][0]["ranks"] == [6, 7]
    assert "1.63 times" in report["findings"][0]["evidence"]


@pytest.mark.parametrize(("name", "group"), [("ST", [6, 7]), ("SE", list(range(64, 128, 2)))])
def test_without_the_layout_the_long_stage_is_named_as_a_group(name, group):
    report = report_of(converted(name, with_layout=False))

    assert report["stragglers"] == []
    [finding] = [f for f in report["findings"] if f["kind"] == "stage_imbalance"]
    assert finding["ranks"] == group
    assert "layout is unknown" in finding["evidence"]
