"""The worker must wait to read an ended record, as a log can follow it and the GPU lags."""

from collections import deque

from otel_train.base import schema
from otel_train.base.guard import warn_once
from otel_train.record.records import Iteration, Record
from otel_train.sensors.cuda import Mark

_LATE_LOG_NS = 400_000_000
_OVERTAKEN_NS = 120_000_000_000


def may_get_logs(record: Record, now_ns: int) -> bool:
    return type(record) is Iteration and now_ns - record.end_ns < _LATE_LOG_NS


def awaits_device(record: Record, queued: deque[Record]) -> bool:
    """Return whether the record should wait for its times or values from the GPU.

    Only a record's own thread can learn them, and that may be in a save for an hour. So time alone
    ends no wait. But a thread that never returns must not hold up the others.
    """
    if all(mark.time_ns is not None for mark in _marks(record)):
        return False
    newest = queued[-1]
    return newest.name == schema.GC or newest.end_ns - record.end_ns < _OVERTAKEN_NS


def use_device_times(record: Record) -> None:
    start, end = record.start_mark, record.end_mark
    if not all(mark.time_ns for mark in _marks(record)):
        _keep_host_times(record)
    elif end is not None and end.time_ns:
        record.host_ns, record.host_end_ns = record.end_ns - record.start_ns, record.end_ns
        # A span that began before the GPU was in use has no mark at its start.
        if start is not None and start.time_ns:
            record.start_ns = start.time_ns
            record.caught_up_ns = end.caught_up_ns - start.caught_up_ns
        record.end_ns = max(record.start_ns, end.time_ns)
        if record.name is schema.GC:
            record.caught_up_ns = record.end_ns - record.start_ns
        for gap in record.gaps:
            use_device_times(gap)


def _marks(record: Record) -> list[Mark]:
    ends = (record.start_mark, record.end_mark) if record.end_mark else ()
    return [mark for mark in (*ends, *record.awaited) if mark is not None]


def _keep_host_times(record: Record) -> None:
    """Mark the record's step as untimed, as the host's times only cover launching the work."""
    outer: Record | None = record
    while outer is not None and not isinstance(outer, Iteration):
        outer = outer.parent
    if outer is not None:
        outer.set(schema.UNTIMED, True)
        warn_once(
            "untimed",
            f"the GPU was not seen to finish step {outer.step}. Such steps keep the host's times, "
            "may lack logged values, and are left out of the timings and the verdict",
        )
