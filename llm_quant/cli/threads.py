"""How the threads of a CPU run wait for each other."""

import os

# By default they spin 300,000 times. Beside a busy process, that keeps the awaited thread off the free core.
_WAITING = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "100"}


def sleep_when_waiting() -> None:
    """OpenMP reads this once, as torch is imported. The ranks that a command starts inherit it."""
    if not _WAITING.keys() & os.environ.keys():
        os.environ.update(_WAITING)
