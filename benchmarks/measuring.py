"""What the benchmarks share: fresh processes, and figures with their spread."""

import multiprocessing
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def spread(values: Sequence[float], unit: str = "", digits: int = 1) -> str:
    """The median, and the range."""
    median, least, most = statistics.median(values), min(values), max(values)
    return f"{median:.{digits}f}{unit} ({least:.{digits}f} to {most:.{digits}f})"


def verdict(met: bool, target: str) -> str:
    return f"[{'meets' if met else 'MISSES'} the target: {target}]"
