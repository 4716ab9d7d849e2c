"""How often the report names the planted rank and phase, and how often a healthy job alarms it.

Each job is simulated, written as OTLP spans and put through the whole report.
Run as `python -m benchmarks.diagnosis`; it fails if a target is missed.
"""

import argparse
import contextlib
import io
import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np
from rich.console import Console
from rich.progress import track

from tests.diagnose.synthetic import USUAL_S, Job
from tests.report.spans import ranks_of, report_of

REPORTED_SEED = 3000
"""The thresholds were tuned on seeds below 300, and from 1,000,000 up."""
STEPS = 100
RANKS = (2, 3, 4, 8, 16, 32, 64, 128, 256)
NOISE = 0.03
SPIKES = 0.005
DRIFT, DRIFT_STEPS = 0.05, 50
WANDER, WANDER_STEPS = 0.01, 5
SIZES = ((0.0, 0.03), (0.03, 0.05), (0.05, 0.1), (0.1, 0.3), (0.3, np.inf))
FOUND_TARGET = 0.95
BLAMED_TARGET = 0.01


@dataclass(frozen=True)
class Case:
    job: Job
    fault: tuple[int, str] | None = None
    onset: int = 0
    slowdown: float = 0.0
    """How much longer the fault makes the steps from its onset."""


def _wandering(rng: np.random.Generator, shape: tuple[int, int], size: float, steps: int):
    """Return noise of that standard deviation, which takes about so many steps to forget itself."""
    noise, kept = rng.normal(0, size, shape), np.exp(-1 / steps)
    for step in range(1, shape[1]):
        noise[:, step] = kept * noise[:, step - 1] + np.sqrt(1 - kept**2) * noise[:, step]
    return noise


def case(seed: int) -> Case:
    rng = np.random.default_rng([seed, 1])
    scale = 10 ** rng.uniform(-0.5, 1.5)
    usual_s = {phase: s * scale * rng.uniform(0.5, 1.5) for phase, s in USUAL_S.items()}
    ranks = int(rng.choice(RANKS))
    job = Job.healthy(ranks, STEPS, seed=seed, noise=NOISE, spikes=SPIKES, usual_s=usual_s)
    job.communication_s *= scale
    # Healthy machines are not identical either.
    speeds = rng.normal(1, 0.003, (ranks, 1))
    for table in job.work.values():
        table *= speeds
    # Nor do they keep their speed: all drift together, and each wanders a little by itself.
    together = _wandering(rng, (1, STEPS), DRIFT, DRIFT_STEPS)
    alone = _wandering(rng, (ranks, STEPS), WANDER, WANDER_STEPS)
    for table in job.work.values():
        table *= np.exp(together + alone)
    if seed % 3 != 1:
        return Case(job)

    rank, phase = int(rng.integers(ranks)), str(rng.choice(list(USUAL_S)))
    onset = int(rng.choice([0, rng.integers(1, 70)]))
    before = job.step_s()[onset:].mean()
    delay_s = sum(usual_s.values()) * 10 ** rng.uniform(np.log10(0.03), 0)
    job.work[phase][rank, onset:] += delay_s * rng.normal(1, NOISE, STEPS - onset)
    return Case(job, (rank, phase), onset, job.step_s()[onset:].mean() / before - 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=600)
    parser.add_argument("--first-seed", type=int, default=REPORTED_SEED)
    options = parser.parse_args()

    faulty, found, onset_errors = Counter(), Counter(), []
    healthy = blamed = 0
    alarms: Counter[str] = Counter()
    seeds = range(options.first_seed, options.first_seed + options.jobs)
    for seed in track(seeds, "Diagnosing", console=Console(file=sys.stderr), transient=True):
        planted = case(seed)
        with contextlib.redirect_stderr(io.StringIO()):
            report = report_of(ranks_of(planted.job))
        stragglers = report["stragglers"]
        if planted.fault is None:
            healthy += 1
            blamed += report["status"] != "healthy"
            alarms.update(each.get("kind", "straggler") for each in stragglers + report["findings"])
            continue
        size = next(size for size in SIZES if planted.slowdown < size[1])
        faulty[size] += 1
        if [(s["rank"], s["phase"]) for s in stragglers] == [planted.fault]:
            found[size] += 1
            onset_errors.append(abs(stragglers[0]["first_step"] - planted.onset))

    print(f"{options.jobs} jobs of {STEPS} steps, seeds {seeds[0]} to {seeds[-1]}")
    print("step longer by    jobs   rank and phase named, and no other")
    for low, high in SIZES:
        label = f"{low:.0%} to {high:.0%}" if high < np.inf else f"{low:.0%} or more"
        print(f"{label:<16}{faulty[low, high]:>6}{found[low, high]:>8}")
    hits, jobs = (sum(counts[size] for size in SIZES[1:]) for counts in (found, faulty))
    print(f"3% or more: {hits} of {jobs}, {hits / jobs:.1%} (target: {FOUND_TARGET:.0%} or more)")
    print(
        f"healthy jobs with any alarm: {blamed} of {healthy}, {blamed / healthy:.1%} "
        f"(target: {BLAMED_TARGET:.0%} or less) {dict(alarms)}"
    )
    print(f"first step right to within 2 steps: {np.mean(np.array(onset_errors) <= 2):.1%}")
    return int(hits < FOUND_TARGET * jobs or blamed > BLAMED_TARGET * healthy)


if __name__ == "__main__":
    sys.exit(main())
