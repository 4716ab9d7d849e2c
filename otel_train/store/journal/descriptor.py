"""A program may close all descriptors, as a daemon does. Its own files then get our numbers."""

import os


class Descriptor:
    """Check `is_ours` before each use. Unlike a file object, it does not close when it is freed."""

    def __init__(self, number: int) -> None:
        self.number, self._status = number, os.fstat(number)

    @property
    def is_ours(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.number), self._status)
        except OSError:
            return False
