"""Arrow and Parquet files, read a few rows at a time. pyarrow is imported only once there is one."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llm_quant.errors import InputError, first_line, reading

BATCH_ROWS = 256

_FORMATS = {rb"PAR1\x15": "Parquet", rb"ARROW1\0\0": "Arrow file", rb"\xff{4}": "Arrow stream"}
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def column_names(path: Path) -> list[str]:
    with _open(path) as (schema, _):
        return schema.names


def read_batches(path: Path, columns: list[str]) -> Iterator[tuple[int, Any]]:
    """Yield record batches of these columns, each with the index of its first row."""
    row = 0
    with _open(path, columns) as (_, stored):
        for batch in stored:
            for start in range(0, len(batch), BATCH_ROWS):
                yield row + start, batch.select(columns).slice(start, BATCH_ROWS)
            row += len(batch)


def table_format(path: Path) -> str | None:
    """Name the file's format by its first bytes, or return None if it is not a table."""
    with reading(path), path.open("rb") as file:
        start = file.read(8)
    return next((name for magic, name in _FORMATS.items() if re.match(magic, start)), None)


@contextmanager
def _open(path: Path, columns: list[str] | None = None) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Open a table, and yield its schema and an iterator of batches with at least these columns."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    kind = table_format(path)
    try:
        with pa.OSFile(os.fsencode(path)) as file:  # not mapped, or its pages would stay resident
            if kind == "Parquet":  # left to itself, it holds a whole row group, of any size
                reader = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                yield reader.schema_arrow, reader.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)
            elif kind == "Arrow file":
                reader = pa.ipc.open_file(file)
                yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            elif file.read_at(8, max(0, file.size() - 8)) == _END_OF_STREAM:
                file.seek(0)
                reader = pa.ipc.open_stream(file)
                yield reader.schema, reader
            else:  # pyarrow takes a stream that was cut between two batches for a whole one
                raise EOFError("it lacks the mark that ends an Arrow stream")
    except (pa.ArrowException, OSError, EOFError) as error:
        reason = first_line(error).rstrip(".")
        raise InputError(f"{path} is cut off or damaged ({reason}). Copy or save it again.") from None
