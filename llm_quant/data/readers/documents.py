"""The documents in a file: the `text` of each JSON record or row, or else the whole file as one."""

import json
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from llm_quant.data.kinds import JSON_LINES_SUFFIXES, unpacked
from llm_quant.data.readers.sheets import Sheet, find_sheet
from llm_quant.data.readers.tables import column_names, read_batches, table_format
from llm_quant.data.readers.text import read_head, read_text
from llm_quant.data.rules import RULES
from llm_quant.errors import InputError, counted

MAX_RECORD_CHARS = 64_000_000
MAX_RECORD_VALUES = 2_000_000  # parsed, each takes up to a hundred bytes
CHAT_FIELDS = 'Chats go in files of their own, with "messages", or with "prompt" and "completion".'

Document = Iterable[str]  # in chunks, so that a text file of any size is never in memory whole
OnBadRecord = Callable[[str], None]

_WARC = re.compile(r"WARC/\d\.\d+\n")
# What makes a file with .json in its name JSON. With none of these, it is text that was misnamed.
_SIGN_OF_JSON = re.compile(
    r"""\A\s*( \Z | \{\s*["'}] | \[\s*(["{\[\]]|\d+\s*,) | (".*"|null)\s*(\n|$) )  # nothing, or a value
    | \A\s*<  # an error page in the place of a download
    | \{\s*("[^"\n]*"|'[^'\n]*')\s*:  # an object anywhere, as after a comment""",
    re.VERBOSE,
)
_TEXT_KEY = re.compile(r"""["']text["']\s*:""", re.IGNORECASE)
_RECORD_START = re.compile(r"""\s*(?:\[\s*)?(\{)\s*["'][^"'\n]*["']\s*:""")
_NEXT_VALUE = re.compile(r"[^\s,\ufeff]")  # files joined with `cat` keep their byte-order marks
_SEVERAL_LINES = re.compile(r"\{([ \t]*\n|.*[,{\[]\n[ \t]+\S)")
_decode = json.JSONDecoder(parse_int=float).raw_decode  # int() refuses very long numbers
_decode_exactly = json.JSONDecoder(
    parse_int=lambda text: (int if len(text) < 999 else float)(text)
).raw_decode


def read_documents(
    path: Path, on_bad_record: OnBadRecord | None = None, field: str = "text", rules: int = RULES
) -> Iterator[Document]:
    """Yield a file's documents. A bad record raises `InputError`, or is skipped for `on_bad_record`."""
    if table_format(path):
        yield from ([text] for text in _table_texts(path, on_bad_record, field))
        return
    head = read_head(path)
    if rules >= 3 and _WARC.match(head):
        raise InputError(
            f"{path} is a WARC crawl archive, with headers between its pages. "
            'Extract their text, as trafilatura or datatrove do, into JSON Lines with a "text" field.'
        )
    if is_json(path, head):
        yield from ([text] for text in _json_texts(path, on_bad_record, field))
    elif rules >= 3 and (sheet := find_sheet(path, head, field)):
        yield from ([text] for text in _sheet_texts(sheet, on_bad_record, field))
    else:
        yield read_text(path)


def is_plain_text(path: Path, field: str = "text") -> bool:
    if table_format(path):
        return False
    head = read_head(path)
    return not is_json(path, head) and not find_sheet(path, head, field)


def is_json(path: Path, head: str) -> bool:
    """Detect JSON by content, then by name. Damaged JSON counts, or it would be trained on as text."""
    if unpacked(path).suffix.lower() in JSON_LINES_SUFFIXES:
        return True
    if {".json", *JSON_LINES_SUFFIXES} & set(map(str.lower, path.suffixes)) and _SIGN_OF_JSON.search(head):
        return True
    start = _RECORD_START.match(head)
    if not start:  # prose, unless most of its other lines are records
        lines = [line for line in head.split("\n") if line.strip()]
        records = [line for line in lines if _RECORD_START.match(line) and _TEXT_KEY.search(line)]
        return 2 * len(records) >= len(lines) > 0
    try:
        _, end = _decode(head, start.start(1))
    except json.JSONDecodeError as error:
        return _ran_out(error) or bool(_TEXT_KEY.search(head))
    except RecursionError:
        return True
    # Prose may open by quoting an object. A record is followed by another, or at least ends its line.
    ends_line = re.match(r"[ \t]*\n", head[end:]) and _TEXT_KEY.search(head[:end])
    return bool(ends_line or re.match(r"[\s,\ufeff]*(\{|\]|$)", head[end:]))


def _json_texts(path: Path, on_bad_record: OnBadRecord | None, field: str) -> Iterator[str]:
    for record in (records := Records(path, on_bad_record)):
        keys = _keys(record, field) if isinstance(record, dict) else []
        if problem := _problem(record, field, keys):
            reject(records.where(), problem, on_bad_record)
        else:
            yield record[keys[0]]


def _table_texts(path: Path, on_bad_record: OnBadRecord | None, field: str) -> Iterator[str]:
    names = column_names(path)
    if len(keys := _keys(names, field)) != 1:
        raise InputError(
            f'{path} needs one column named "input_ids" or "{field}", and has {quoted(names)}. '
            f"Rename one, or name the one with the text with `llm-quant prepare --text-field`. {CHAT_FIELDS}"
        )
    for first, batch in read_batches(path, keys):
        for row, record in enumerate(batch.to_pylist(), first):
            if problem := _problem(record, field, keys):
                reject(f"{path}, row {row}", problem, on_bad_record)
            else:
                yield record[keys[0]]


def _sheet_texts(sheet: Sheet, on_bad_record: OnBadRecord | None, field: str) -> Iterator[str]:
    key, *others = _keys(sheet.names, field)
    if others or sheet.names.count(key) > 1:
        raise InputError(f'{sheet.path}, line {sheet.header_line}: several columns are "{field}". Keep one.')
    column = sheet.names.index(key)
    return (cells[column] for _, cells in sheet_rows(sheet, on_bad_record, column))


def sheet_rows(
    sheet: Sheet, on_bad_record: OnBadRecord | None, column: int
) -> Iterator[tuple[str, list[str]]]:
    """Yield the file and line of each row with its cells. A row must reach `column` and fit the header."""
    width = len(sheet.names)
    for line, cells in sheet.rows():
        if column < len(cells) and not any(cells[width:]):
            yield f"{sheet.path}, line {line}", cells
        else:
            problem = f"the row has {counted(len(cells), 'cell')}, and the header {width}"
            reject(f"{sheet.path}, line {line}", f"{problem}. Put the text in quotes", on_bad_record)


def _keys(names: Collection[str], field: str) -> list[str]:
    return [field] if field in names else [name for name in names if name.lower() == field.lower()]


def quoted(names: Iterable[str]) -> str:
    return ", ".join(json.dumps(name[:40], ensure_ascii=False) for name in islice(names, 8)) or "none"


def reject(place: str, problem: str, on_bad_record: OnBadRecord | None) -> None:
    if on_bad_record is None:
        way_out = "or leave such records out with `llm-quant prepare --skip-bad-records`"
        raise InputError(f"{place}: {problem}, {way_out}.") from None
    on_bad_record(place)


def _ran_out(error: json.JSONDecodeError) -> bool:
    """Tell whether more input could fix the error. A cut literal or escape is reported at its start."""
    return error.msg.startswith("Unterminated string") or error.pos >= len(error.doc) - len("\\ud83d\\ude00")


def _count_values(source: str) -> int:
    """Estimate how many JSON values `source` has, from the commas and brackets outside strings."""
    outside = "".join(source.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    return sum(map(outside.count, ",[{"))


def _problem(record: Any, field: str, keys: list[str]) -> str | None:
    """Say why a record is not a document, or return None. `keys` are its keys that match `field`."""
    if not isinstance(record, dict):
        return f'the record is not a JSON object. Write it as {{"{field}": "..."}}'
    if not keys:
        return (
            f'the record has no "{field}" field (it has {quoted(record)}). {CHAT_FIELDS} Rename a field with '
            f'plain text to "{field}", or name it with `llm-quant prepare --text-field`'
        )
    if len(keys) > 1:
        return f'the record has "{field}" in several letter cases. Keep one'
    if not isinstance(text := record[keys[0]], str):
        return f'"{field}" is {"null" if text is None else reprlib.repr(text)}, not a string. Correct it'
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return f'"{field}" holds {error.object[error.start]!a}, half of a surrogate pair. Remove it'
    return None


class Records:
    """Iterates over consecutive JSON values, bare or in an array, in any layout."""

    def __init__(self, path: Path, on_bad_record: OnBadRecord | None, keeps_integers: bool = False) -> None:
        self.path, self.chunks, self.on_bad_record = path, read_text(path), on_bad_record
        self._decode = _decode_exactly if keeps_integers else _decode
        self.buffer = ""
        self.position = 0  # in the buffer, of the record being read
        self.first_line = 1  # of the buffer

    def __iter__(self) -> Iterator[Any]:
        has_arrays = in_array = has_records = False
        while char := self._skip_to(_NEXT_VALUE):
            has_arrays |= char == "[" and not has_records
            if has_arrays and char == ("]" if in_array else "["):
                in_array = not in_array
                self.position += 1
                continue
            try:
                record, end = self._decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                if not (_ran_out(error) and self._read_more()):
                    self._reject_syntax(error, in_array)
                continue
            except RecursionError:
                raise InputError(f"{self.where()}: the record is nested too deeply. Flatten it.") from None
            has_records = True
            yield record
            self.position = end
        if in_array:
            raise InputError(f"{self.where()}: the array is cut off before its ]. Copy the file again.")

    def where(self) -> str:
        """Name the file and line of the record that is being read."""
        line = self.first_line + self.buffer.count("\n", 0, self.position)
        return f"{self.path}, line {line}"

    def _read_more(self) -> bool:
        """Drop the parsed text and double the buffer, so that a long record is parsed only a few times."""
        rest = self.buffer[self.position :]
        if len(rest) > MAX_RECORD_CHARS:
            raise InputError(
                f"{self.where()}: the record is longer than {MAX_RECORD_CHARS:,} characters. "
                "Split it, or give it as a plain text file, which may be of any size."
            )
        if len(rest) > MAX_RECORD_VALUES and _count_values(rest) > MAX_RECORD_VALUES:
            raise InputError(
                f"{self.where()}: the record holds over {MAX_RECORD_VALUES:,} values. "
                "Make each document a record of its own, and remove large fields that are not text."
            )
        parts, size = [rest], len(rest)
        while size <= min(2 * len(rest), MAX_RECORD_CHARS) and (chunk := next(self.chunks, None)) is not None:
            parts.append(chunk)
            size += len(chunk)
        if size == len(rest):
            return False
        self.first_line += self.buffer.count("\n", 0, self.position)
        self.buffer, self.position = "".join(parts), 0
        return True

    def _skip_to(self, character: re.Pattern[str]) -> str:
        """Move to the next match of `character` and return it, or "" at the end of the file."""
        while not (found := character.search(self.buffer, self.position)):
            self.position = len(self.buffer)
            if not self._read_more():
                return ""
        self.position = found.start()
        return found[0]

    def _reject_syntax(self, error: json.JSONDecodeError, in_array: bool) -> None:
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        place = f"line {self.first_line + error.lineno - 1}"
        problem = f"the record is cut off or is not valid JSON ({reason}, {place}). Correct or remove it"
        if in_array or _SEVERAL_LINES.match(self.buffer, self.position):  # the next may start anywhere
            raise InputError(f"{self.where()}: {problem}.") from None
        reject(self.where(), problem, self.on_bad_record)
        self._skip_to(re.compile("\n"))
