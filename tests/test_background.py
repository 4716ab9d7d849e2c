"""Our background threads."""

import threading

from otel_train.base import background


def test_work_may_come_due_before_the_thread_that_asked_for_it_goes_on(monkeypatch):
    worked, start = threading.Event(), background.start_thread

    def start_and_lag(name, target):
        thread = start(name, target)
        worked.wait(10)
        return thread

    monkeypatch.setattr(background, "start_thread", start_and_lag)
    background.Background("early", worked.set, period_s=0.001).stop(10)
    assert worked.is_set()
