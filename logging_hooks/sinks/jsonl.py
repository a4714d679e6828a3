"""The sink that keeps metrics.jsonl."""

import os
from pathlib import Path
from typing import Any

from logging_hooks.jsonl import format_row, iter_lines
from logging_hooks.record import Record, steps_before_start
from logging_hooks.sinks.base import Sink


class JsonlHook(Sink):
    """Appends each step's record to `path`. Resuming from step N keeps rows 1 to N, and drops the rest."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = Path(path)

    def open(self, trainer: Any) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.path.exists():
            self._drop_rows_after(steps_before_start(trainer))
        self._file = self.path.open("a", encoding="utf-8")

    def write(self, record: Record) -> None:
        self._file.write(format_row(record))
        self._file.flush()

    def close(self, summary: Record, failed: bool) -> None:
        self._file.close()

    def _drop_rows_after(self, step: int) -> None:
        # Written aside and renamed, so that a kill at this moment loses nothing.
        kept = self.path.with_name(f"{self.path.name}.tmp")
        lines = (line.strip() + b"\n" for line, record in iter_lines(self.path) if record["step"] <= step)
        with kept.open("wb") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        kept.replace(self.path)
