"""A log file's text, piece by piece as it arrives, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import itertools
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

_PIECE_BYTES = 1 << 16


def _open_zstd(file: io.BufferedReader) -> Any:
    import pyarrow  # zstandard's reader takes a file that was cut off for a whole one

    borrowed = SimpleNamespace(read=file.read, closed=False, close=lambda: None)
    return pyarrow.CompressedInputStream(pyarrow.PythonFile(borrowed, "r"), "zstd")


_OPENERS: dict[bytes | tuple[bytes, ...], Callable[..., Any]] = {
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): _open_zstd,
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


def read_text(file: io.BufferedReader) -> Iterator[str]:
    """A byte that is not text becomes U+FFFD. A damaged archive raises OSError, after its good text."""
    try:
        pieces, head = _unpack(file), b""
        while len(head) < 4 and (piece := next(pieces, None)) is not None:
            head += piece
        # A log that was truncated under its writer starts with zeros, which would pass for UTF-32.
        encoding = json.detect_encoding(head) if any(head[:4]) else "utf-8"
        yield from codecs.iterdecode(itertools.chain([head], pieces), encoding, errors="replace")
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):  # the system's, and not a decompressor's
            raise
        if "too much memory" in str(error):
            raise OSError("it was made with `zstd --long`. Pipe it in from `zstd -dc --long=31`") from None
        raise OSError(f"it is cut off or damaged ({error})") from None


def _unpack(file: io.BufferedReader) -> Iterator[bytes]:
    head = file.peek(8)
    stream = next((opener(file) for magic, opener in _OPENERS.items() if head.startswith(magic)), file)
    return iter(lambda: stream.read1(_PIECE_BYTES), b"")
