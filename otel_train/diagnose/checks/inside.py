"""The checks for waste inside forward and backward, which the inspected steps show."""

from collections.abc import Iterator

from otel_train.base import schema
from otel_train.base.phases import PASSES
from otel_train.diagnose import wording
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.table.code import CodePlace, code_at
from otel_train.diagnose.table.inspections import Loop
from otel_train.record.inspected import PARALLEL_HOOK, UPDATE_HOOK
from otel_train.sensors.places import Place

LOOP_SHARE, HOOK_SHARE = 0.25, 0.15
SMALL_CALL_S, SMALL_OPERATOR_S = 1e-3, 1e-4
"""A call that takes longer in forward has enough work of its own, and gains little in a batch."""


def has_modules(evidence: Evidence) -> bool:
    return bool(evidence.modules.modules)


def many_small_calls(evidence: Evidence) -> Iterator[Finding]:
    """The same loop in many layers is one finding."""
    small = [each for each in evidence.modules.loops if _is_small(each)]
    if not small:
        return
    same = [each for each in small if each.place == small[0].place]
    loop, calls = same[0], sum(each.calls for each in same)
    seconds = sum(each.seconds for each in same)
    if seconds < LOOP_SHARE * evidence.mean_step_s:
        return
    if loop.callee is None:
        what = f"The module {_label(evidence, loop.caller)} runs {calls:,} small operators"
        code = _lines(evidence, loop.place, seconds)
    else:
        what = f"One line calls the module {loop.callee} {calls:,} times"
        code = code_at(loop.place, seconds)
    may_act = loop.caller is None
    they = "With their backward pass, they" if loop.backward_s else "They"
    yield Finding(
        kind="many_small_calls",
        summary=f"{what} in each step.",
        evidence=f"{they} take {evidence.part_of_a_step(seconds)}. "
        "A fix saves most of that, as each call is too small to be worth its overhead.",
        advice="Replace the Python loop with one call on the whole tensor. If each turn needs the "
        "one before, use a fused layer such as nn.LSTM, or torch.compile the loop."
        + " If it acts in an environment, step several at once."
        * may_act,
        seconds_per_step=seconds,
        code=code,
        module=loop.callee or _label(evidence, loop.caller),
    )


def slow_hook(evidence: Evidence) -> Iterator[Finding]:
    # Without an optimizer step of its own, a loop updates its weights in hooks.
    updates = () if evidence.timings.recorded((schema.OPTIMIZER_STEP,)) else (UPDATE_HOOK,)
    hooks = [each for each in evidence.modules.hooks if each.kind not in (PARALLEL_HOOK, *updates)]
    seconds = sum(each.seconds for each in hooks)
    if seconds < HOOK_SHARE * evidence.mean_step_s:
        return
    named = [each for each in hooks[:3] if each.seconds >= 0.1 * seconds] or hooks[:1]
    calls = [f"the {e.kind} hook {e.name} runs {wording.count(e.calls, 'time')}" for e in named]
    in_forward = sum(each.forward_s for each in hooks) / seconds
    yield Finding(
        kind="slow_hook",
        summary=f"Hooks take much of each step, above all {named[0].name}.",
        evidence=f"They take {evidence.part_of_a_step(seconds)}. In each step, "
        f"{wording.listed(calls)}.",
        advice="If a hook only logs or checks, remove it, or let it return at once in all but "
        "every 100th step. Otherwise make it cheaper, and keep .item() and .cpu() out of it.",
        seconds_per_step=seconds,
        phase=schema.FORWARD if in_forward > 0.9 else schema.BACKWARD if in_forward < 0.1 else None,
        code=[at for each in named for at in _lines(evidence, each.place, each.seconds)],
    )


def _is_small(loop: Loop) -> bool:
    return loop.forward_s < loop.calls * (SMALL_OPERATOR_S if loop.callee is None else SMALL_CALL_S)


def _label(evidence: Evidence, name: str | None) -> str:
    return name or next((each.kind for each in evidence.modules.modules if each.name == name), "")


def _lines(evidence: Evidence, function: Place | None, seconds: float) -> list[CodePlace]:
    """Return the line of that function which has most samples, or else its first line."""
    if function is None:
        return []
    costs = evidence.code.costs(evidence.healthy_ranks, evidence.stretch, PASSES)
    lines: dict[int, float] = {}
    for at, sampled_s in costs.items():
        if (at.file, at.function) == (function.file, function.function):
            lines[at.line] = lines.get(at.line, 0.0) + sampled_s
    line = max(lines, key=lines.__getitem__, default=function.line)
    return code_at(function._replace(line=line), seconds)
