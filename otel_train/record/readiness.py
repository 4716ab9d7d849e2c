"""When an ended record may be read: a log can follow its block, and the GPU lags the host."""

from otel_train.record.records import Iteration, Record

_LATE_LOG_NS = 400_000_000
_DEVICE_WAIT_NS = 120_000_000_000


def is_ready(record: Record, now_ns: int) -> bool:
    age_ns = now_ns - record.end_ns
    if type(record) is Iteration and age_ns < _LATE_LOG_NS:
        return False
    marks = (record.end_mark, *record.awaited)
    return age_ns >= _DEVICE_WAIT_NS or all(m is None or m.time_ns is not None for m in marks)


def use_device_times(record: Record) -> None:
    start, end = record.start_mark, record.end_mark
    if end is not None and end.time_ns:
        record.host_ns = record.end_ns - record.start_ns
        # A span that began before the GPU was in use has no mark at its start.
        if start is not None and start.time_ns:
            record.start_ns = start.time_ns
        record.end_ns = max(record.start_ns, end.time_ns)
