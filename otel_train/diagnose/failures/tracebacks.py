"""Reads a failure's stack from its text: the user's line, the phase, and whether it waited."""

import re
from types import SimpleNamespace
from typing import Any

from otel_train.base import schema
from otel_train.diagnose.table.code import CodePlace
from otel_train.sensors import places

Frames = list[tuple[str, int, str]]
"""File, line and function, the outermost first."""

_FRAME = re.compile(r'File "([^"\n]{1,999})", line (\d{1,9}),? in (\S+)')
_OURS = re.compile(r"/otel_train/(api|cli/run|hooks|integrations|record)/")
"""The job may have had our package in another place than the reader has."""
_TRACEBACK = "Traceback (most recent call last):"
_BACKWARD = re.compile(r"/torch/autograd/\w+\.py:(backward|_engine_run_backward)$")
_COLLECTIVE = re.compile(
    r"/torch/distributed/(distributed_c10d|rendezvous|utils|_functional_collectives)\.py:"
    r"|/torch/nn/parallel/distributed\.py:(_pre_forward|_distributed_broadcast_coalesced)$"
)
_PHASES = {
    schema.DATALOADING: re.compile(r"/torch/utils/data/dataloader\.py:__next__$"),
    schema.FORWARD: re.compile(r"/torch/nn/modules/module\.py:_call_impl$"),
    schema.BACKWARD: _BACKWARD,
    schema.OPTIMIZER_STEP: re.compile(r"/torch/optim/optimizer\.py:wrapper$"),
    schema.CHECKPOINT_SAVE: re.compile(r"/torch/(serialization|distributed/.*)\.py:save$"),
    schema.CHECKPOINT_LOAD: re.compile(r"/torch/(serialization|distributed/.*)\.py:load$"),
    schema.COLLECTIVE: re.compile(r"/torch/distributed/c10d_logger\.py:wrapper$"),
}


def frames_in(text: str) -> Frames:
    """Return the frames in the order of the text, without ours."""
    found = ((file, int(line), function) for file, line, function in _FRAME.findall(text))
    return [
        frame for frame in found if not (places.is_our_file(frame[0]) or _OURS.search(frame[0]))
    ]


def users_line(text: str) -> list[CodePlace]:
    """Return the innermost place. A loader's error ends with its worker's stack, so that counts."""
    frame: Any = None
    for file, line, function in frames_in(text):
        code = SimpleNamespace(co_filename=file, co_name=function)
        frame = SimpleNamespace(f_code=code, f_lineno=line, f_back=frame)
    return [CodePlace(*place, 0.0)] if (place := places.place_of(frame)) else []


def phase(text: str) -> str | None:
    """Return the outermost phase whose call of torch is on the stack, for when no span tells."""
    calls = (f"{file}:{function}" for file, _, function in frames_in(text))
    return next((name for call in calls for name, its in _PHASES.items() if its.search(call)), None)


def ends_in_collective(text: str) -> bool:
    return any(map(_COLLECTIVE.search, _innermost_calls(text)))


def ends_in_backward(text: str) -> bool:
    return any(map(_BACKWARD.search, _innermost_calls(text)))


def _innermost_calls(text: str) -> list[str]:
    """Return one for each exception of a chain, as a script may catch torch's and raise its own."""
    stacks = filter(None, map(frames_in, text.split(_TRACEBACK)))
    return [f"{stack[-1][0]}:{stack[-1][2]}" for stack in stacks]
