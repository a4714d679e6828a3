"""A corpus file's text, in chunks. Unlike a log, it must be text throughout: all of it is trained on."""

import re
from collections.abc import Iterator
from pathlib import Path

from llm_quant.errors import InputError, reading
from logging_hooks.text import OPENERS, decode, decompress

HEAD_CHARS = 1 << 16

_HEAD_BYTES = 4096
_NOT_TEXT = {
    b"|".join(OPENERS): "compressed twice. Unpack it once",
    rb"PK\x03\x04.*(\[Content_Types]\.xml|xl/work|opendocument)": "an office file. Save it as CSV or as text",
    rb"PK\x03\x04": "a zip archive. Unpack it, and give the folder",
    rb".{257}ustar(\0|  \0)": "a tar archive. Unpack it, and give the folder",
    rb"PAR1\x15|ARROW1\0|\xff{4}": "a compressed Parquet or Arrow table. Unpack it",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def read_text(path: Path) -> Iterator[str]:
    """Yield a file's text in chunks, with no byte-order mark and with CRLF as LF."""
    line, held = 1, ""
    try:
        for chunk in _read_as_written(path):
            text = held + chunk
            held = "\r" if text.endswith("\r") else ""  # its LF may open the next chunk
            line += text.count("\n")
            yield text.removesuffix(held).replace("\r\n", "\n")
        yield held
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding, errors="replace").count("\n")
        raise InputError(
            f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not valid "
            f"{error.encoding.upper()}. If the file is text in another encoding, convert it, "
            "as with `iconv -f WINDOWS-1252 -t UTF-8`."
        ) from None


def read_head(path: Path) -> str:
    """Read enough of the text to tell its format."""
    head, chunks = "", read_text(path)
    while len(head) < HEAD_CHARS and (chunk := next(chunks, None)) is not None:
        head += chunk[: HEAD_CHARS - len(head)]
    return head


def _read_as_written(path: Path) -> Iterator[str]:
    with reading(path), path.open("rb") as file:
        pieces = decompress(file, _HEAD_BYTES)
        head = next(pieces)
        for magic, problem in _NOT_TEXT.items():
            if re.match(magic, head, re.DOTALL):
                raise InputError(f"{path} is {problem}.")
        chunks = decode(head, pieces)
        start = next(chunks, "")
        if start.count("\0") > max(8, len(head) / 50):  # zero bytes are valid UTF-8
            raise InputError(f"{path} is binary data, or text in an unclear encoding. Save it as UTF-8.")
        yield start
        yield from chunks
