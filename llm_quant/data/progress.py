"""Long work on a corpus: one process does it, the others wait, and all of them show its progress."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

logger = logging.getLogger(__name__)

PROGRESS_SECONDS = 60.0

T = TypeVar("T")


def with_progress(items: Iterable[T], describe: Callable[[T], str]) -> Iterator[T]:
    """Yield the items, and now and then log `describe` of the one that was just handled."""
    logged_at = time.monotonic()
    for item in items:
        yield item
        if time.monotonic() - logged_at >= PROGRESS_SECONDS:
            logger.info(describe(item))
            logged_at = time.monotonic()


def make_once(entry: Path, load: Callable[[], T], make: Callable[[], object]) -> T:
    """Return `load()` of a cache entry. If that fails, one process calls `make()` while the others wait.

    They wait for a file lock, before the ranks meet, so TIMEOUT does not apply. Only rank 0 is heard and any
    rank may get the lock, so its holder shares its progress through a file.
    """
    with suppress(OSError, ValueError):  # a hit takes no lock, so a read-only cache serves too
        return load()
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock, progress = FileLock(f"{entry}.lock"), Path(f"{entry}.progress")

    def share(record: logging.LogRecord) -> bool:
        progress.write_text(record.getMessage())
        return True

    with ExitStack() as stack:
        while not lock.is_locked:
            try:
                stack.enter_context(lock.acquire(timeout=PROGRESS_SECONDS))
            except Timeout:
                with suppress(OSError):
                    logger.info(f"Waiting for another process: {progress.read_text()}")
        with suppress(OSError, ValueError):
            return load()
        stack.callback(progress.unlink, missing_ok=True)
        stack.callback(logger.removeFilter, share)
        logger.addFilter(share)
        make()
        return load()
