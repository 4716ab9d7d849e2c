"""Which curves of memory are a leak."""

import pytest

from otel_train.base import schema
from otel_train.diagnose.table.rows import RowPacker
from otel_train.store.otlp import steps as step_spans
from tests.report.spans import EPOCH_NS, Rank, report_of

RISING = [500 + 10 * step for step in range(60)]


def leaks(megabytes):
    rank, packer = Rank(0, 1), RowPacker(EPOCH_NS)
    for step, held in enumerate(megabytes):
        readings = {schema.HOST_MEMORY: held * 1e6, schema.HOST_MEMORY_FREE: 4e9 - held * 1e6}
        packer.rows.append((0, step, {schema.FORWARD: 1.0, **readings}))
    end_ns = EPOCH_NS + len(megabytes) * 10**9
    rank.requests.append(step_spans.encode(packer.take({}, end_ns, end_ns), rank.resource))
    found = report_of([rank])["findings"]
    return [each["evidence"] for each in found if each["kind"] == "memory_growth"]


def test_what_is_freed_as_the_function_returns_does_not_hide_a_leak():
    [evidence] = leaks([*RISING, 500])
    assert leaks([*RISING, 1100]) == [evidence]
    assert "10.0 MB a step" in evidence and "about 291 more steps" in evidence


@pytest.mark.parametrize(
    "megabytes", [[500] * 60 + [2000], RISING + [1090] * 60, RISING * 4, [500], [500, 900]]
)
def test_memory_that_levels_off_or_is_freed_in_time_is_no_leak(megabytes):
    assert leaks(megabytes) == []
