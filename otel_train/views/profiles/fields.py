"""A profile's part of the JSON report. Programs depend on these fields: add, never rename."""

from dataclasses import asdict
from typing import Any

from otel_train.diagnose.profiles.origins import Frame
from otel_train.diagnose.profiles.profile import Cost, Profile
from otel_train.views.profiles.report import Profiles


def profiles(read: Profiles | None) -> dict[str, Any]:
    fields: dict[str, Any] = {"profiles": list(map(_profile, read.ranks)) if read else []}
    if read and not read.alone:
        fields["profile_verdict"] = [each.headline for each in read.statements()]
        fields["profile_findings"] = list(map(asdict, read.diagnosis.findings))
    return fields


def baseline(read: Profiles | None) -> dict[str, Any]:
    if read is None or (change := read.change) is None:
        return {}
    return {
        "run_id": change.baseline,
        "step_before": change.step_before,
        "step_after": change.step_after,
        "verdict": change.verdict,
        "operators": list(map(asdict, change.operators)),
    }


def _profile(profile: Profile) -> dict[str, Any]:
    return {
        "rank": profile.rank,
        "steps": profile.steps,
        "seconds": profile.seconds,
        "loader_seconds": profile.loader_s,
        "waiting_seconds": profile.waiting_s,
        "gpu": asdict(profile.gpu) if profile.gpu else None,
        "operators": list(map(_cost, profile.operators)),
        "kernels": list(map(_cost, profile.kernels)),
        "syncs": [
            {
                key: getattr(each, key)
                for key in ("name", "operator", "calls", "seconds", "idle_seconds")
            }
            | {"code": _code(each.frame)}
            for each in profile.syncs
        ],
    }


def _cost(cost: Cost) -> dict[str, Any]:
    return {
        "name": cost.name,
        "calls": cost.calls,
        "seconds": cost.seconds,
        "module": "/".join(cost.origin.modules) or None,
        "code": _code(cost.origin.frame),
        "seconds_there": cost.origin_seconds,
    }


def _code(frame: Frame | None) -> dict[str, Any] | None:
    return frame._asdict() | {"line": frame.line or None} if frame else None
