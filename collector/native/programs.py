"""Build the stack's programs with Go, once, at the versions that docker-compose.yml pins."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

BUILDER = "go.opentelemetry.io/collector/cmd/builder@v0.165.0"
MANIFEST = Path(__file__).with_name("builder.yaml")

# As Go modules, Jaeger 2.12.0 is v1.75.0 and Prometheus 3.13.1 is v0.313.1.
GO_PACKAGES = {
    "jaeger": "github.com/jaegertracing/jaeger/cmd/jaeger@v1.75.0",
    "prometheus": "github.com/prometheus/prometheus/cmd/prometheus@v0.313.1",
    "promtool": "github.com/prometheus/prometheus/cmd/promtool@v0.313.1",
}


class StackError(Exception):
    """A program could not be built or started; the message says what to do."""


def program(name: str) -> Path:
    """Return `otelcol-contrib`, `jaeger`, `prometheus` or `promtool`, building it if need be.

    A file of that name in the folder $STACK_PROGRAMS is used instead. A first build takes minutes.
    """
    if folder := os.environ.get("STACK_PROGRAMS"):
        if not Path(folder).is_dir():
            raise StackError(f"STACK_PROGRAMS is {folder}, which is not a folder")
        if (own := Path(folder, name)).exists():
            return own.resolve()
    if name == "otelcol-contrib":
        return cached(name, BUILDER + MANIFEST.read_text(), _build_collector)
    return cached(name, GO_PACKAGES[name], lambda work: build_go(GO_PACKAGES[name], work))


def cached(name: str, recipe: str, make: Callable[[Path], Path]) -> Path:
    """Return the file that `make` leaves in an empty folder, calling it once for each recipe."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "otel-train")
    target = cache.resolve() / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            print(f"Getting {name} into {cache}; this may take minutes, once.", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=cache) as work:
                make(Path(work)).replace(target)
    return target


def build_go(package: str, work: Path) -> Path:
    """Build `path@version` in the folder `work`, and return the executable."""
    # `go install` refuses modules whose go.mod has replace directives; a tool may have them.
    _go(work, "mod", "init", "stack")
    _go(work, "get", "-tool", package)
    # The tag leaves out Prometheus's clients for cloud providers, and means nothing to the others.
    path = package.partition("@")[0]
    _go(work, "build", "-tags=remove_all_sd", "-ldflags=-s -w", "-o", "program", path)
    return work / "program"


def _build_collector(work: Path) -> Path:
    _go(work, "run", BUILDER, "--config", str(MANIFEST))
    return work / "otelcol"


def _go(work: Path, *arguments: str) -> None:
    if shutil.which("go") is None:
        raise StackError("install Go 1.26, or put the release binaries in $STACK_PROGRAMS")
    done = subprocess.run(
        ["go", *arguments],
        cwd=work,
        env={**os.environ, "GOWORK": "off"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        raise StackError(f"go {' '.join(arguments)} failed:\n{done.stdout[-2000:]}")
