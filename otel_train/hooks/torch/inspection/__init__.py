"""In a few steps, these hooks look at the modules, at the hooks of others, and at the set-up."""

from otel_train.hooks.torch.inspection.step import (
    Step,
    begin_call,
    begin_compiled,
    begin_inner_pass,
    begin_pass,
    end_pass,
    forget_in_child,
    note_graph,
    steps,
)

__all__ = [
    "Step",
    "begin_call",
    "begin_compiled",
    "begin_inner_pass",
    "begin_pass",
    "end_pass",
    "forget_in_child",
    "note_graph",
    "steps",
]
