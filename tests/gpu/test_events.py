"""We follow the user's CUDA events without holding them, strongly or weakly."""

import sys
import weakref

import pytest

from otel_train.sensors.streams import Streams


@pytest.fixture
def streams(gpu):
    return Streams(gpu.cuda, 0)


def after_a_collective(gpu, streams):
    event, side = gpu.cuda.Event(), gpu.cuda.Stream()
    with gpu.cuda.stream(side):
        streams.note_collective(is_async=False)
        streams.note_record(event, None)
    return event


def test_an_event_gets_no_reference_from_us(gpu, streams):
    event, unseen = after_a_collective(gpu, streams), gpu.cuda.Event()
    assert weakref.getweakrefcount(event) == 0
    assert sys.getrefcount(event) == sys.getrefcount(unseen)
    assert streams.note_wait(event, None)
    assert not streams.note_wait(event, None)


def test_a_new_event_is_not_taken_for_a_freed_one(gpu, streams):
    for _ in range(10):
        after_a_collective(gpu, streams)
        assert not streams.note_wait(gpu.cuda.Event(), None)


def test_an_event_means_only_its_last_record_in_this_run(gpu, streams):
    event = after_a_collective(gpu, streams)
    assert not Streams(gpu.cuda, 0).note_wait(event, None)
    streams.note_record(event, None)
    assert not streams.note_wait(event, None)


def test_a_seen_wait_for_one_stream_does_not_vouch_for_another(gpu, streams):
    seen, polled = after_a_collective(gpu, streams), after_a_collective(gpu, streams)
    streams.note_wait(seen, None)
    assert streams.waits_unseen
    streams.note_wait(polled, None)
    assert not streams.waits_unseen


def test_a_wait_is_followed_through_a_second_side_stream(gpu, streams):
    second, event = gpu.cuda.Stream(), gpu.cuda.Event()
    assert not streams.note_wait(after_a_collective(gpu, streams), second)
    streams.note_record(event, second)
    assert streams.waits_unseen
    assert streams.note_wait(event, None)
    assert not streams.waits_unseen
