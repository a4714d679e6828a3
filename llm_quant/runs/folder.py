"""The run folder: its files, its format version and its lock."""

import contextlib
import fcntl
import json
import logging
import os
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from llm_quant.errors import InputError, check_format, parsing, writing
from llm_quant.runs.log import SWEEP_FILE, log_of, tail
from llm_quant.runs.metadata import Metadata, completed
from logging_hooks.jsonl import strict_json
from logging_hooks.record import Record

logger = logging.getLogger(__name__)

FORMAT = 3
_LOCK_WAIT_SECONDS = 2.0  # a job that was just killed, or someone asking `is_running`, holds it that briefly


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.json"
        self.metrics_file = path / "metrics.jsonl"
        self.summary_file = path / "summary.json"
        self.checkpoints = path / "checkpoints"
        self.tokenizer = path / "tokenizer"
        self._lock_file = path / ".lock"

    def find_log(self) -> Path | None:
        """Return the path of the run's log, which only a point of a sweep has."""
        path = self.path.resolve() if self.path.name in ("", "..") else self.path
        return log_of(path) if (path.parent / SWEEP_FILE).exists() else None

    def holds_run(self) -> bool:
        """Return whether there is a run, even a damaged one. An exported model has a config.json too."""
        if self.metrics_file.exists() or not self.config_file.exists():
            return self.metrics_file.exists()
        is_marked = self.summary_file.exists() or self._lock_file.exists()
        return is_marked or b"run_folder_format" in self.config_file.read_bytes()

    def read_metadata(self) -> Metadata | None:
        """Read config.json, or return None if no run has started here."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. A run needs a folder: choose another --out.")
        if not self.config_file.exists():
            return None
        with parsing(f"{self.config_file} is damaged, or is not a run's. Use another folder."):
            metadata = json.loads(self.config_file.read_bytes())
            check_format(self.path, int(metadata["run_folder_format"]), FORMAT)
        return completed(metadata)

    def read_summary(self) -> dict[str, Any] | None:
        """Read summary.json. There is none while the run is going on, or after a kill."""
        try:
            summary = json.loads(self.summary_file.read_bytes())
        except (OSError, ValueError):
            return None
        return summary if isinstance(summary, dict) else None

    def last_record(self) -> Record:
        for line in reversed(tail(self.metrics_file, 1 << 16)):
            with contextlib.suppress(ValueError):  # torn by a kill, or still being written
                if isinstance(record := json.loads(line), dict) and type(record.get("step")) is int:
                    return record
        return {}

    def write_metadata(self, metadata: Mapping[str, object]) -> None:
        write_json(self.config_file, {"run_folder_format": FORMAT, **metadata})

    def mark_failed(self, earlier: dict[str, Any], **facts: Any) -> None:
        """Replace the `earlier` summary after a failure that came before the trainer's sinks were open."""
        if (self.read_summary() or {}) == earlier:
            with contextlib.suppress(OSError):
                write_json(self.summary_file, {"status": "failed", **facts})

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder. The kernel holds the lock for this process, so a kill leaves none behind."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._lock_file.open("a+")
        with lock:
            try:
                is_ours = _try_lock(lock, fcntl.LOCK_EX, _LOCK_WAIT_SECONDS)
            except OSError:
                logger.warning(f"The file system of {self.path} has no locks: run only one job on it.")
                is_ours = True
            lock.seek(0)
            if not is_ours:
                raise InputError(
                    f"{self.path} is in use by {lock.read() or 'another job'}. Wait, or choose another --out."
                )
            lock.truncate()
            with contextlib.suppress(OSError):  # a full disk is reported by the first write that matters
                os.write(lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
            yield

    def is_claimed(self) -> bool:
        """Return whether this host sees the lock. NFS caches a missing name until its folder is listed."""
        lock = self._lock_file.absolute()
        for folder in reversed(lock.parents[:3]):
            with contextlib.suppress(OSError):
                next(folder.iterdir(), None)
        return lock.exists()

    def is_running(self) -> bool:
        return is_locked(self._lock_file)


def section(stored: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the dict under `key`, or an empty one if it is absent or the file was edited badly."""
    return stored[key] if isinstance(stored.get(key), dict) else {}


def number(value: Any) -> float | None:
    """Return a stored value if it is a finite number, and else None."""
    return value if type(value) in (int, float) and abs(value) < 1e100 else None


def is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            return not _try_lock(file, fcntl.LOCK_SH, 0)
    except OSError:
        return False


def _try_lock(file: Any, kind: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)


def new_folder(name: str) -> RunFolder:
    """Create `runs/NAME-TIME`, with a suffix if another job took that name in the same second."""
    stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    attempt = 1
    while True:
        path = Path(stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
            return RunFolder(path)
        except FileExistsError:
            attempt += 1
        except OSError as error:
            raise InputError(f"{path} cannot be created: {error.strerror}. Pass --out.") from None


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(strict_json(value), indent=1, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    """Write a file atomically, so that readers see the old content or the new."""
    partial = path.with_name(f"{path.name}.tmp")
    partial.write_text(text, encoding="utf-8")
    sync(partial)
    partial.replace(path)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
