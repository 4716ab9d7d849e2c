import sys
import sysconfig

import pytest

from otel_train.sensors.frames import stack_of
from otel_train.sensors.places import Place, choose, place_at

USER = "/home/me/train.py"
TORCH = "/env/lib/site-packages/torch/nn/modules/linear.py"
LIBRARY = "/env/lib/site-packages/transformers/trainer.py"
STANDARD = sysconfig.get_path("stdlib") + "/threading.py"


def place_in(*stack):
    """Call functions of those files and names, the outermost first."""
    depth = len(stack)

    def look():
        found = choose(stack_of(sys._getframe(1))[:depth])
        return found and place_at(*found)

    for file, name in reversed(stack):
        names = {"callee": look}
        exec(compile(f"def {name}():\n    return callee()", file, "exec"), names)
        look = names[name]
    return look()


@pytest.mark.parametrize(
    ("stack", "place"),
    [
        ([(USER, "main"), (USER, "decode")], (USER, "decode", None)),
        ([(USER, "main"), (TORCH, "_call_impl"), (TORCH, "forward")], (USER, "main", "forward")),
        ([(USER, "main"), (LIBRARY, "log"), (STANDARD, "wait")], (USER, "main", "log")),
        ([(USER, "main"), (LIBRARY, "train"), (USER, "metrics")], (USER, "metrics", None)),
        (
            [(USER, "main"), (LIBRARY, "train"), (LIBRARY, "pad"), (TORCH, "forward")],
            (LIBRARY, "pad", "forward"),
        ),
        (
            [("<ipython-input-3-ab>", "cell"), (TORCH, "step")],
            ("<ipython-input-3-ab>", "cell", "step"),
        ),
        ([(USER, "main"), ("/tmp/torchinductor_me/a.py", "call")], (USER, "main", "call")),
        ([(TORCH, "fetch"), (TORCH, "collate")], (TORCH, "collate", None)),
    ],
)
def test_a_stack_gives_the_place_that_a_user_would_look_at(stack, place):
    file, function, calls = place
    assert place_in(*stack) == Place(file, 2, function, calls)
