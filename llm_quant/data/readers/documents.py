"""The documents in a file: the `text` of each JSON record or table row, or else the whole file as one."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from llm_quant.data.readers.tables import column_names, is_table, read_batches
from llm_quant.data.readers.text import read_text
from llm_quant.errors import InputError

MAX_RECORD_CHARS = 64_000_000
MAX_RECORD_VALUES = 2_000_000  # parsed, each takes up to a hundred bytes

Document = Iterable[str]  # in chunks, so that a text file of any size is never in memory whole
OnBadRecord = Callable[[str], None]

_HEAD_CHARS = 1 << 16
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_JSON_LINES_NAME = re.compile(r"\.(jsonl|ndjson)(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE)
_KINDS = {
    type(None): "null",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    str: "a string",
    bytes: "binary",
    list: "an array",
}
_RECORD_START = re.compile(r"""\s*(?:\[\s*)?(\{)\s*["'][^"'\n]*["']\s*:""")
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # files joined with `cat` keep their byte-order marks
_SEVERAL_LINES = re.compile(r"\{([ \t]*\n|.*[,{\[]\n[ \t]+\S)")
_TITLE = re.compile(r"\[[A-Z]")  # such as [INFO], which opens no array
_decode = json.JSONDecoder(parse_int=float).raw_decode  # int() refuses very long numbers


def read_documents(
    path: Path, on_bad_record: OnBadRecord | None = None, field: str = "text"
) -> Iterator[Document]:
    """A bad record raises `InputError`, unless `on_bad_record` is there to be told that it was skipped."""
    if is_table(path):
        yield from ([text] for text in _table_texts(path, on_bad_record, field))
        return
    is_json, chunks = _sniff(path)
    if is_json:
        yield from ([text] for text in _Records(path, chunks, on_bad_record, field))
    else:
        yield chunks


def is_plain_text(path: Path) -> bool:
    return not is_table(path) and not _sniff(path)[0]


def _sniff(path: Path) -> tuple[bool, Iterator[str]]:
    """Whether the file is JSON, and all its text."""
    chunks = read_text(path)
    head = ""
    while len(head) < _HEAD_CHARS and (chunk := next(chunks, None)) is not None:
        head += chunk
    named_json = any(suffix.lower() in _JSON_SUFFIXES for suffix in path.suffixes)
    is_json = bool(_JSON_LINES_NAME.search(path.name)) or _is_json(head[:_HEAD_CHARS], named_json)
    return is_json, chain([head], chunks)


def _table_texts(path: Path, on_bad_record: OnBadRecord | None, field: str) -> Iterator[str]:
    names = column_names(path)
    if len(keys := _keys(names, field)) != 1:
        raise InputError(
            f'{path} needs one column named "input_ids" or "{field}", and has {_quoted(names)}. '
            "Rename one, or name the one with the text with `llm-quant prepare --text-field`."
        )
    for first, batch in read_batches(path, keys):
        for row, text in enumerate(batch[0].to_pylist(), first):
            if isinstance(text, str):
                yield text
            else:
                _reject(f"{path}, row {row}", _not_a_string(field, text), on_bad_record)


def _keys(names: Collection[str], field: str) -> list[str]:
    return [field] if field in names else [name for name in names if name.lower() == field.lower()]


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(json.dumps(name[:40], ensure_ascii=False) for name in islice(names, 8)) or "none"


def _not_a_string(field: str, value: Any) -> str:
    return f'"{field}" is {_KINDS.get(type(value), "an object")}, not a string. Correct it'


def _reject(place: str, problem: str, on_bad_record: OnBadRecord | None) -> None:
    if on_bad_record is None:
        way_out = "or leave such records out with `llm-quant prepare --skip-bad-records`"
        raise InputError(f"{place}: {problem}, {way_out}.") from None
    on_bad_record(place)


def _is_json(head: str, named_json: bool) -> bool:
    """Content decides, and the name breaks ties. Damaged JSON counts, or it would be trained on as text."""
    if named_json and not head.strip():  # a shard with no records
        return True
    if named_json and re.match(r"""\s*(\{\s*["'}]|\[\s*(["{\[\]]|\d+\s*,)|(".*"|null)\s*(\n|$)|<)""", head):
        return True
    if named_json and re.search(r'\{\s*"[^"\n]*"\s*:', head):  # after a comment or a title
        return True
    start = _RECORD_START.match(head)
    if not start:  # prose, unless it is only the first line that is no record
        lines = [line for line in head.split("\n") if line.strip()]
        records = [line for line in lines if _RECORD_START.match(line)]
        return bool(records) and (named_json or 2 * sum(map(_has_text_key, records)) >= len(lines))
    try:
        _, end = _decode(head, start.start(1))
    except json.JSONDecodeError as error:
        return _ran_out(error) or _has_text_key(head)
    except RecursionError:
        return True
    # Prose may open by quoting an object. A record is followed by another, or at least ends its line.
    ends_line = re.match(r"[ \t]*\n", head[end:]) and _has_text_key(head[:end])
    return bool(ends_line or re.match(r"[\s,\ufeff]*(\{|\]|$)", head[end:]))


def _has_text_key(source: str) -> bool:
    return bool(re.search(r"""["']text["']\s*:""", source, re.IGNORECASE))


def _ran_out(error: json.JSONDecodeError) -> bool:
    """Whether more text could mend it. A cut inside a literal or an escape is reported at its start."""
    return error.msg.startswith("Unterminated string") or error.pos >= len(error.doc) - len("\\ud83d\\ude00")


def _count_values(source: str) -> int:
    """Roughly, by the commas and brackets outside strings."""
    outside = "".join(source.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    return sum(map(outside.count, ",[{"))


def _problem(record: Any, field: str, keys: list[str]) -> str | None:
    """What keeps a record from being a document, given those of its keys that match `field`."""
    if not isinstance(record, dict):
        return f'the record is {_KINDS[type(record)]}, not an object. Write it as {{"{field}": "..."}}'
    if not keys:
        return (
            f'the record has no "{field}" field (it has {_quoted(record)}). Rename the field with the text '
            f'to "{field}", or name it with `llm-quant prepare --text-field`'
        )
    if len(keys) > 1:
        return f'the record has "{field}" in several letter cases. Keep one'
    if not isinstance(text := record[keys[0]], str):
        return _not_a_string(field, text)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return f'"{field}" holds {error.object[error.start]!a}, half of a surrogate pair. Remove it'
    return None


class _Records:
    """The texts of JSON objects that follow one another, bare or in an array, laid out in any way."""

    def __init__(
        self, path: Path, chunks: Iterator[str], on_bad_record: OnBadRecord | None, field: str
    ) -> None:
        self.path, self.chunks, self.on_bad_record, self.field = path, chunks, on_bad_record, field
        self.buffer = ""
        self.position = 0  # in the buffer, of the record being read
        self.first_line = 1  # of the buffer

    def __iter__(self) -> Iterator[str]:
        has_arrays = in_array = has_records = False
        while char := self._peek():
            has_arrays |= char == "[" and not has_records and not _TITLE.match(self.buffer, self.position)
            if has_arrays and char == ("]" if in_array else "["):
                in_array = not in_array
                self.position += 1
                continue
            try:
                record, end = self._read_value()
            except json.JSONDecodeError as error:
                self._reject_syntax(error, in_array)
                continue
            has_records = True
            keys = _keys(record, self.field) if isinstance(record, dict) else []
            if problem := _problem(record, self.field, keys):
                _reject(self._where(), problem, self.on_bad_record)
            else:
                yield record[keys[0]]
            self.position = end
        if in_array:
            raise InputError(f"{self._where()}: the array is cut off before its ]. Copy the file again.")

    def _where(self) -> str:
        line = self.first_line + self.buffer.count("\n", 0, self.position)
        return f"{self.path}, line {line}"

    def _read_more(self) -> bool:
        """Drop what was read and double the rest, so that a long record is parsed only a few times."""
        rest = self.buffer[self.position :]
        if len(rest) > MAX_RECORD_CHARS:
            raise InputError(
                f"{self._where()}: the record is longer than {MAX_RECORD_CHARS:,} characters. "
                "Split it, or give it as a plain text file, which may be of any size."
            )
        if len(rest) > MAX_RECORD_VALUES and _count_values(rest) > MAX_RECORD_VALUES:
            raise InputError(
                f"{self._where()}: the record holds over {MAX_RECORD_VALUES:,} values. "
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

    def _peek(self) -> str:
        """Move to the next value, and return its first character; an empty string at the end of the file."""
        while True:
            gap = _BETWEEN_RECORDS.match(self.buffer, self.position)
            self.position = gap.end() if gap else self.position
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def _read_value(self) -> tuple[Any, int]:
        while True:
            try:
                return _decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                if not (_ran_out(error) and self._read_more()):
                    raise
            except RecursionError:
                raise InputError(f"{self._where()}: the record is nested too deeply. Flatten it.") from None

    def _reject_syntax(self, error: json.JSONDecodeError, in_array: bool) -> None:
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        place = f"line {self.first_line + error.lineno - 1}"
        problem = f"the record is cut off or is not valid JSON ({reason}, {place}). Correct or remove it"
        if in_array or _SEVERAL_LINES.match(self.buffer, self.position):  # the next may start anywhere
            raise InputError(f"{self._where()}: {problem}.") from None
        _reject(self._where(), problem, self.on_bad_record)
        while (end := self.buffer.find("\n", self.position)) < 0:
            self.position = len(self.buffer)
            if not self._read_more():
                return
        self.position = end
