"""Tells the workers of a process pool from the ranks of a job."""

import multiprocessing

from otel_train.cluster.store import process_group

_POOLS = ("multiprocessing.pool", "concurrent.futures.", "loky.", "joblib.")
_RANKS = "torch.multiprocessing.spawn"


def in_helper() -> bool:
    """Whether multiprocessing has started this process for other work than a rank's."""
    process = multiprocessing.current_process()
    # While a child imports the script again, it does not yet know what it is for.
    if getattr(process, "_inheriting", False):
        return True
    module = getattr(getattr(process, "_target", None), "__module__", None) or ""
    # Whatever group a pool's worker seems to be in: a fork copies its parent's.
    if module.startswith(_POOLS):
        return True
    return process.daemon and module != _RANKS and process_group() is None
