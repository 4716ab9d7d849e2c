"""Tells the workers of a process pool from the ranks of a job."""

import multiprocessing

from otel_train.runtime.ranks.store import process_group

_POOLS = ("multiprocessing.pool", "concurrent.futures.", "loky.", "joblib.")
_RANKS = "torch.multiprocessing.spawn"


def imports_again() -> bool:
    """Whether this is a child that imports the script, and does not yet know what it is for."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def in_pool_worker() -> bool:
    """Whether multiprocessing has started this process for other work than a rank's."""
    if imports_again():
        return True
    process = multiprocessing.current_process()
    module = getattr(getattr(process, "_target", None), "__module__", None) or ""
    # Whatever group a pool's worker seems to be in: a fork copies its parent's.
    if module.startswith(_POOLS):
        return True
    return process.daemon and module != _RANKS and process_group() is None
