"""Runs each faulty job of the tests before and after the fix that its finding advises."""

import os
import tempfile

from benchmarks.measuring import verdict
from tests.diagnose.cases import CASES, outcome


def kinds(report: dict) -> list[str]:
    return ["straggler"] * bool(report["stragglers"]) + [f["kind"] for f in report["findings"]]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, case in CASES.items():
            before, after = (outcome(name, fixed=fixed) for fixed in (False, True))
            wall_s = [report["goodput"]["wall_seconds"] for report in (before, after)]
            costs = [each["cost_seconds"] for each in before["stragglers"] + before["findings"]]
            promised = f"{costs[0]:.1f} s" if costs and costs[0] else "nothing"
            cured = kinds(before) == [case.kind] and not kinds(after)
            print(
                f"{name}: {kinds(before)} then {kinds(after)}; {wall_s[0] / wall_s[1]:.1f} times "
                f"as fast; promised {promised}, saved {wall_s[0] - wall_s[1]:.1f} s",
                verdict(cured, "that finding, then none"),
            )


if __name__ == "__main__":
    main()
