import os

import pytest

from tests.stack.runs import Run
from tests.stack.stacks import ComposeStack, NativeStack


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    kind = os.environ.get("STACK", "native")
    assert kind in ("native", "compose"), "STACK must be native or compose"
    stack = ComposeStack() if kind == "compose" else NativeStack(tmp_path_factory.mktemp("stack"))
    try:
        stack.up()
        yield stack
    finally:
        stack.down()


@pytest.fixture(scope="module")
def start_run(tmp_path_factory):
    runs = []

    def start(scenario, **options):
        runs.append(Run(scenario, tmp_path_factory.mktemp(scenario.__name__), **options))
        return runs[-1]

    yield start
    for run in runs:
        run.kill()
