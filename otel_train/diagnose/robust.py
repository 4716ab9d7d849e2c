"""Statistics that skip NaN.

numpy's own `nanmedian` is many times slower on small tables, and like `nanmean` it warns about
rows without values, which are ordinary here. Every check calls these, so they are where the live
diagnosis gives way to the training thread.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from otel_train.base.background import yield_gil

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]

MAD_TO_SIGMA = 1.4826
"""Turns a median absolute deviation into the standard deviation of a normal distribution."""
_LOCAL_GROUP = 50


def median(values: Floats) -> float:
    """Return the median of all values, or NaN if there are none."""
    yield_gil()
    if not (present := values[~np.isnan(values)]).size:
        return float("nan")
    present.partition(middle := present.size // 2)
    return float(present[: middle + present.size % 2].max() + present[middle]) / 2


def mean(values: Floats) -> float:
    """Return the mean of all values, or NaN if there are none."""
    present = values[~np.isnan(values)]
    return float(present.mean()) if present.size else float("nan")


def row_medians(table: Floats) -> Floats:
    yield_gil()
    ordered = np.sort(table, axis=1)
    counts = np.count_nonzero(~np.isnan(table), axis=1)
    rows = np.arange(len(table))
    middle: Floats = (ordered[rows, (counts - 1) // 2] + ordered[rows, counts // 2]) / 2
    return middle


def row_means(table: Floats) -> Floats:
    yield_gil()
    counts = np.count_nonzero(~np.isnan(table), axis=1)
    means: Floats = np.nansum(table, axis=1) / np.where(counts, counts, np.nan)
    return means


def means_without_outlier(table: Floats) -> Floats:
    """Return the rows' means, capped at the second largest value: one alone is no pattern."""
    return row_means(np.minimum(table, np.sort(np.nan_to_num(table), axis=1)[:, -2:-1]))


def column_maxima(table: Floats) -> Floats:
    maxima: Floats = np.fmax.reduce(table, axis=0)
    return maxima


def local_medians(series: Floats) -> Floats:
    """Return what is usual around each value: the highest median of its group and the two beside
    it. So a few outliers are never usual, and a lasting rise is usual from its first value on."""
    size = max(1, min(_LOCAL_GROUP, len(series)))
    whole = len(series) // size
    medians = np.pad(row_medians(series[: whole * size].reshape(whole, size)), 1)
    usual: Floats = np.fmax(np.fmax(medians[:-2], medians[2:]), medians[1:-1])
    return usual[np.minimum(np.arange(len(series)) // size, whole - 1)]


def last_known(table: Floats) -> Floats:
    """Return each row's last value that is not NaN."""
    last = table.shape[1] - 1 - (~np.isnan(table))[:, ::-1].argmax(axis=1)
    latest: Floats = table[np.arange(len(table)), last]
    return latest


def spread(values: Floats) -> float:
    """Return a standard deviation that a minority of outliers does not move."""
    return MAD_TO_SIGMA * median(np.abs(values - median(values)))


def excess_over_peers(table: Floats) -> Floats:
    """Return each value less the median of the *other* rows in its column; NaN with no other.

    Leaving the row out matters in small jobs: of two ranks, the slow one would be half the median.
    """
    if len(table) < 2:
        return np.full_like(table, np.nan)
    ordered = np.sort(table, axis=0)
    others = np.count_nonzero(~np.isnan(table), axis=0) - 1
    columns = np.arange(table.shape[1])

    def others_at(position: np.ndarray) -> Floats:
        position = np.maximum(position, 0)
        below = ordered[position, columns]
        found: Floats = np.where(table > below, below, ordered[position + 1, columns])
        return found

    excess: Floats = table - (others_at((others - 1) // 2) + others_at(others // 2)) / 2
    return excess
