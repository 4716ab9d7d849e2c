"""Reading another thread's stack must not touch a frame that the thread has left meanwhile."""

from tests import jobs

SCRIPT = """
import gc, sys, threading, time
from otel_train.sensors.frames import current_frames, stack_of

def descend(depth):
    a = b = c = d = e = f = g = h = {}
    return descend(depth - 1) if depth else time.sleep(0)

def shallow(depth):
    return shallow(depth - 1) if depth else time.sleep(0)

def train():
    while not done:
        descend(30)
        shallow(45)

done, thread = False, threading.Thread(target=train)
thread.start()
# As a finalizer may, this lets the other thread run in the middle of a collection.
gc.callbacks.append(lambda *_: threading.current_thread() is thread or time.sleep(1e-4))
gc.set_threshold(17)
try:
    for _ in range(1500):
        names = [each.f_code.co_name for each in stack_of(current_frames()[thread.ident])]
        assert set(names[:-4]) <= {"descend", "shallow", "<lambda>", "current_thread"}, names
finally:
    done = True
"""


def test_a_garbage_collection_in_the_readers_thread():
    result = jobs.script(SCRIPT)
    assert (result.returncode, result.stderr) == (0, "")
