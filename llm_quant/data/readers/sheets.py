"""CSV and TSV files with a text column, as spreadsheets and scripts save them."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

from llm_quant.data.kinds import has_sheet_name
from llm_quant.data.readers.text import read_text
from llm_quant.errors import InputError

_LINES_ABOVE_HEADER = 20  # a title, notes, or Excel's sep=;
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a single column, a spreadsheet quotes only its own delimiter, which is unknown
_LINE = re.compile(r"[^\r\n]*[\r\n]|[^\r\n]+")
_SWALLOWED_ROWS = re.compile(r'[^"\r\n]*[\r\n][^"]*')  # a quote inside was doubled, and so the cell is quoted
_LONGEST_CELL = 64_000_000

Row = tuple[int, list[str]]  # its first line, and its cells


@dataclass(frozen=True)
class Sheet:
    path: Path
    header_line: int
    names: list[str]
    delimiter: str
    is_padded: bool  # a space follows each delimiter

    def rows(self) -> Iterator[Row]:
        """Yield the rows below the header, without empty ones and the headers of files that were appended."""
        # Spreadsheets quote a TSV's cells as a CSV's. Scripts often do not, and a quote is then only text.
        is_raw = self.delimiter == "\t" and not self._is_quoted()
        for line, cells in self._read(csv.QUOTE_NONE if is_raw else csv.QUOTE_MINIMAL):
            if is_raw and len(cells) < len(self.names):
                raise InputError(
                    f"{self.path}, line {line}: the row has {len(cells)} of the {len(self.names)} cells. "
                    "If a text has several lines, put it in quotes, and double the quotes inside it."
                )
            yield line, cells

    def _is_quoted(self) -> bool:
        try:
            merges_lines = False
            for _, cells in self._read(csv.QUOTE_MINIMAL):
                if len(cells) > len(self.names):
                    return False
                merges_lines |= any(_SWALLOWED_ROWS.fullmatch(cell) for cell in cells)
        except InputError:
            return False
        # If each line is a whole row, the quotes that would join some of them are text.
        return not merges_lines or any(
            len(cells) != len(self.names) for _, cells in self._read(csv.QUOTE_NONE)
        )

    def _read(self, quoting: int) -> Iterator[Row]:
        csv.field_size_limit(_LONGEST_CELL)
        lines = islice(_lines(self.path), self.header_line, None)
        options = dict(delimiter=self.delimiter, skipinitialspace=self.is_padded, quoting=quoting)
        reader = csv.reader(lines, strict=True, **options)  # type: ignore[arg-type]
        line = self.header_line + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)) and not self._is_header(cells):
                    yield line, cells
                line = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {line}: the row is cut off or is not valid CSV ({error}). "
                "Put the text in quotes, and double the quotes inside it."
            ) from None

    def _is_header(self, cells: list[str]) -> bool:
        return len(cells) == len(self.names) > 1 and list(map(_name, cells)) == self.names


def find_sheet(path: Path, head: str, field: str) -> Sheet | None:
    """Find the header with a column `field` in `head`, the start of the file.

    A file that is not named as a sheet must start with one that has tabs, as a spreadsheet's .txt does.
    """
    is_named = has_sheet_name(path)
    text = head.replace("\0", "")  # which Python 3.10's reader refuses
    lines = [match[0] for match in islice(_LINE.finditer(text), _LINES_ABOVE_HEADER + 1)]
    tables = {
        delimiter: list(_filled_rows(lines, delimiter)) for delimiter in (_DELIMITERS if is_named else "\t")
    }
    last = min(map(_last_line_for_header, tables.values())) if is_named else 1
    for number, line in enumerate(lines[:last], 1):
        for delimiter, rows in tables.items():
            names = list(map(_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
            if field.lower() not in (lowered := list(map(str.lower, names))):
                continue
            if _is_value(lowered.index(field.lower()), names, [cells for at, cells in rows if at > number]):
                return None
            if len(names) > 1:
                return Sheet(path, number, names, delimiter, f"{delimiter} " in line)
            if is_named:
                return Sheet(path, number, names, _NO_DELIMITER, is_padded=False)
    return None


def _filled_rows(lines: list[str], delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    for cells in reader:
        if any(names := list(map(_name, cells))):
            yield line, names
        line = reader.line_num + 1


def _last_line_for_header(rows: list[Row]) -> int:
    """Return the line of the first row whose columns the next row fits. No header can be below it."""
    for (line, cells), (_, below) in pairwise(rows):
        width = max(at for at, cell in enumerate(cells, 1) if cell)
        if width > 1 and len(below) >= width and not any(below[width:]):
            return line
    return _LINES_ABOVE_HEADER


def _is_value(column: int, names: list[str], below: list[list[str]]) -> bool:
    """Tell whether other rows repeat the supposed column name, which is then data and not a header."""
    others = [cells for cells in below if cells != names]
    return sum(cells[column : column + 1] == [names[column]] for cells in others) > 1


def _name(cell: str) -> str:
    return cell.lstrip("\ufeff").strip()


def _lines(path: Path) -> Iterator[str]:
    unfinished: list[str] = []
    for chunk in read_text(path):
        for part in _LINE.findall(chunk):
            unfinished.append(part)
            if part[-1] in "\r\n":
                yield "".join(unfinished)
                unfinished = []
    yield "".join(unfinished)
