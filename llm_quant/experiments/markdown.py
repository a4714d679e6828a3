"""Markdown tables, for `compare` and for the benchmarks, whose tables go into the docs."""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence

Rows = Iterable[Iterable[object]]


def table_lines(titles: Sequence[str], rows: Rows, text_columns: Container[int] = (0,)) -> Iterator[str]:
    """Yield a table's lines. The `text_columns` align left, and the others right. Nothing is escaped."""
    lines = (f"| {' | '.join(map(str, cells))} |" for cells in itertools.chain([titles], rows))
    yield next(lines)
    yield "|" + "".join("---|" if column in text_columns else "--:|" for column in range(len(titles)))
    yield from lines


def print_table(titles: Sequence[str], rows: Rows, text_columns: Container[int] = (0,)) -> None:
    """Print each row as soon as `rows` yields it, since a row may take minutes to measure."""
    for line in table_lines(titles, rows, text_columns):
        print(line, flush=True)
