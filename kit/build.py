"""Builds a folder that checks otel_train on a GPU machine without a network: `make gpu-kit`."""

import argparse
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
MOST_MB = 40
LEFT_OUT = {"torch", "numpy", "wandb", "plotly", "py-spy"}
"""The machine has the first two, and the checks need none of the others."""
FOR_TESTS = ["hypothesis", "pytest", "pytest-timeout"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the machine's version of Python")
    parser.add_argument("--machine", default="x86_64", help="its `uname -m`")
    options = parser.parse_args()
    kit = ROOT / "build" / "gpu-kit"
    shutil.rmtree(kit, ignore_errors=True)

    platforms = [f"--platform=manylinux{c}_{options.machine}" for c in ("2014", "_2_17", "_2_28")]
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", f"--wheel-dir={kit}/wheels", ROOT], check=True)
    (built,) = metadata.distributions(path=[str(each) for each in kit.glob("wheels/*")])
    ours = map(Requirement, built.requires or [])
    needed = [str(each) for each in ours if not each.marker and each.name not in LEFT_OUT]
    fits = ["--only-binary=:all:", f"--python-version={options.python}", *platforms]
    subprocess.run([*pip, "download", *fits, f"-d{kit}/wheels", *needed, *FOR_TESTS], check=True)

    unneeded = shutil.ignore_patterns("__pycache__", "samples")
    for name in ("tests", "benchmarks"):
        shutil.copytree(ROOT / name, kit / "checks" / name, ignore=unneeded)
    shutil.copy(ROOT / "pyproject.toml", kit / "checks")
    shutil.copy(ROOT / "kit" / "check.py", kit)
    size_mb = sum(each.stat().st_size for each in kit.rglob("*") if each.is_file()) / 1e6
    if size_mb >= MOST_MB:
        raise SystemExit(f"{kit} has {size_mb:.0f} MB, and must stay under {MOST_MB}.")
    print(f"Copy {kit} ({size_mb:.0f} MB) to the machine, and run: python3 gpu-kit/check.py")


if __name__ == "__main__":
    main()
