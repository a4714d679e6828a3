"""The format of metrics.jsonl: strict JSON, one record a line."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from logging_hooks.record import Record, plain

_NON_FINITE = ("nan", "inf", "-inf")


def strict_json(value: Any) -> Any:
    """Return `value` with non-finite numbers, at any depth, as the strings "nan", "inf" and "-inf"."""
    value = plain(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return value


def format_row(record: Record) -> str:
    return json.dumps(strict_json(record), allow_nan=False) + "\n"


def read_metrics(path: str | os.PathLike[str]) -> list[Record]:
    """Read a metrics.jsonl, with "nan" and "inf" as numbers again. A missing file has no records."""
    return list(iter_metrics(Path(path)))


def iter_metrics(path: Path) -> Iterator[Record]:
    for line, record in iter_lines(path):
        if b'nan"' in line or b'inf"' in line:
            record.update({name: float(value) for name, value in record.items() if value in _NON_FINITE})
        yield record


def iter_lines(path: Path) -> Iterator[tuple[bytes, Record]]:
    """Yield each line that holds a record, and that record as written."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:  # torn by a kill, or still being written
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield line, record
