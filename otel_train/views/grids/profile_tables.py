"""A profile's tables, shared by the terminal and the page."""

from otel_train.diagnose import wording
from otel_train.diagnose.profiles.checks import IDLE_CAUSES
from otel_train.diagnose.profiles.gpu import GpuTime
from otel_train.diagnose.profiles.profile import Cost, Profile
from otel_train.views.grids.tables import Grid
from otel_train.views.profiles.change import Change
from otel_train.views.profiles.report import Profiles, short_name, source

MOST_RANKS = 16
SMALLEST_SHARE = 0.005


def grids(profiles: Profiles, most_rows: int, longest_name: int) -> list[Grid]:
    shown = profiles.shown
    whose = f" on rank {shown.rank}" if len(profiles.ranks) > 1 else ""
    own = "that of the GPU work that it launched itself" if shown.gpu else "its own, on the host"
    caption = f"Times are over the whole profile. An operator's time is {own}."
    found = [
        _ranks(profiles),
        _idle(shown, whose),
        _costs(f"operator{whose}", shown.operators[:most_rows], shown, longest_name, caption),
        _costs(f"kernel{whose}", shown.kernels[:most_rows], shown, longest_name, ""),
        _syncs(shown, whose, most_rows),
        *([_changes(profiles.change, most_rows, longest_name)] if profiles.change else []),
    ]
    return [each for each in found if each.rows]


def bars(profiles: Profiles) -> list[tuple[int, list[tuple[str, float]]]]:
    """Return each rank with the shares of its GPU's time."""
    return [
        (each.rank, [(label, s / each.total_s) for label, s in _parts(each.gpu, profiles).items()])
        for each in _notable(profiles)
        if each.gpu
    ]


def _parts(gpu: GpuTime, profiles: Profiles) -> dict[str, float]:
    with_hidden = any(each.gpu and each.gpu.hidden_seconds for each in profiles.ranks)
    return {
        "compute": gpu.compute_seconds,
        "exposed comm.": gpu.exposed_communication_seconds,
        "exposed copies": gpu.exposed_copy_seconds,
        "idle": gpu.idle_seconds,
    } | ({"hidden in graphs": gpu.hidden_seconds} if with_hidden else {})


def _notable(profiles: Profiles) -> list[Profile]:
    """Return all ranks, or else those that wait least and most."""
    ranks, half = sorted(profiles.ranks, key=lambda each: each.waiting_s), MOST_RANKS // 2
    return sorted(ranks[:half] + ranks[half:][-half:], key=lambda each: each.rank)


def _ranks(profiles: Profiles) -> Grid:
    on_gpu, rows, parts = all(each.gpu for each in profiles.ranks), [], {}
    for each in _notable(profiles):
        parts = {"operators": each.compute_s, "loader": each.loader_s, "waiting": each.waiting_s}
        parts = _parts(each.gpu, profiles) if on_gpu and each.gpu else parts
        cells = [f"{_time(s)} ({s / each.total_s:.0%})" for s in parts.values()]
        rows.append([str(each.rank), _time(each.total_s), *cells])
    caption = "Waiting is time in collectives while no operator runs."
    if on_gpu:
        caption = "The GPU's time from its first event to its last. Exposed: with no compute."
    if len(rows) < len(profiles.ranks):
        caption += " These ranks wait least and most; --json has all."
    return Grid(["rank", "total", *parts], rows, caption=caption)


def _idle(profile: Profile, whose: str) -> Grid:
    causes = sorted(profile.gpu.idle_causes.items() if profile.gpu else (), key=lambda c: -c[1])
    rows = [
        [IDLE_CAUSES[cause], _time(seconds), f"{seconds / profile.total_s:.0%}"]
        for cause, seconds in causes
        if seconds >= SMALLEST_SHARE * profile.total_s
    ]
    return Grid([f"why the GPU idles{whose}", "time", "share"], rows)


def _costs(header: str, costs: list[Cost], profile: Profile, longest: int, caption: str) -> Grid:
    placed = any(map(source, costs))
    rows = [
        [
            short_name(each.name, longest),
            *([source(each) or "-"] if placed else []),
            f"{each.calls:,}",
            _time(each.seconds),
            f"{each.seconds / profile.total_s:.1%}",
        ]
        for each in costs
    ]
    labels = [header, *(["largest source"] if placed else [])]
    headers, folded = [*labels, "calls", "time", "share"], (0, len(labels) - 1)
    return Grid(headers, rows, labels=len(labels), caption=caption, folded=folded)


def _syncs(profile: Profile, whose: str, most_rows: int) -> Grid:
    rows = [
        [
            each.operator or each.name,
            str(each.frame.costing(0)) if each.frame else "-",
            f"{each.calls:,}",
            *map(_time, (each.seconds, each.idle_seconds)),
        ]
        for each in profile.syncs[:most_rows]
    ]
    headers = [f"sync{whose}", "where in the code", "calls", "host waits", "GPU idles"]
    caption = "Removing a sync saves at most the GPU's idle time after it."
    return Grid(headers, rows, labels=2, caption=caption, folded=(0, 1))


def _changes(change: Change, most_rows: int, longest: int) -> Grid:
    rows = [
        [
            short_name(each.name, longest),
            " to ".join(dict.fromkeys(map(wording.number, (each.calls_before, each.calls_after)))),
            *map(_time, (each.before, each.after)),
            ("+" if each.after > each.before else "") + _time(each.after - each.before),
        ]
        for each in change.operators[:most_rows]
        if abs(each.after - each.before) >= 1e-6
    ]
    headers = ["against the baseline", "calls", "before", "after", "change"]
    return Grid(headers, rows, caption="For one step, where steps are marked.", folded=(0,))


def _time(seconds: float) -> str:
    """Many kernels take only microseconds."""
    return f"{seconds * 1e6:.0f} µs" if 0 < abs(seconds) < 1e-4 else wording.duration(seconds)
