"""Hidden folders for unfinished work. Each new one removes those that killed processes left beside it."""

import fcntl
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = ".llm-quant-partial-"
ABANDONED_AFTER_SECONDS = 24 * 3600


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a temporary folder in `parent`. A lock marks it as in use while this process lives."""
    remove_abandoned(parent)
    with tempfile.TemporaryDirectory(prefix=PREFIX, dir=parent, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        with (folder / ".new-lock").open("w") as lock:
            with suppress(OSError):  # on a file system without locks, only age shows that it is abandoned
                fcntl.flock(lock, fcntl.LOCK_EX)
                Path(lock.name).rename(_lock_in(folder))  # others must never find it unlocked
            yield folder


def remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{PREFIX}*"):
        with suppress(OSError):  # it is locked, or another user's, or has just gone
            if (lock := _lock_in(folder)).exists():
                with lock.open("a") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            elif time.time() - _last_change(folder) < ABANDONED_AFTER_SECONDS:
                continue
            shutil.rmtree(folder)


def _lock_in(folder: Path) -> Path:
    """Return the folder's lock file. It names this host, as some cluster file systems lock per node."""
    return folder / f".lock-{socket.gethostname()}"


def _last_change(folder: Path) -> float:
    return max(path.lstat().st_mtime for path in (folder, *folder.rglob("*")))
