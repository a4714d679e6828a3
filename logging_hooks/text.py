"""From a file's bytes to its text, piece by piece as they arrive. Logs and corpora are both read this way.

A file states its own form: its first bytes name its compression, and a byte-order mark names its encoding.
Text without a mark is UTF-8.
"""

import bz2
import codecs
import gzip
import io
import itertools
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PIECE_BYTES = 1 << 16

_ANY_WINDOW = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` needs
OPENERS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(zstd.open, options=_ANY_WINDOW),
}


def decompress(file: io.BufferedReader, head_bytes: int = 4) -> Iterator[bytes]:
    """Yield the first `head_bytes`, then the rest. A damaged archive raises OSError after its good part."""
    start = file.peek()
    stream = next((opener(file) for magic, opener in OPENERS.items() if re.match(magic, start)), file)
    try:
        yield stream.read(head_bytes)
        yield from iter(partial(stream.read1, PIECE_BYTES), b"")
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if getattr(error, "errno", None):  # the system's, and not a decompressor's
            raise
        raise OSError(f"it is cut off or damaged ({error}). Copy or compress it again") from None


def decode(head: bytes, rest: Iterator[bytes], errors: str = "strict") -> Iterator[str]:
    """Decode the pieces to text, without its byte-order mark. `errors` is as for `bytes.decode`."""
    # A log that was truncated under its writer starts with zeros, which would pass for UTF-32.
    encoding = json.detect_encoding(head) if any(head[:4]) else "utf-8"
    if encoding.endswith(("-le", "-be")):  # only a guess, from zero bytes
        raise OSError("it is binary data, or UTF-16 or UTF-32 without a byte-order mark. Save it as UTF-8")
    return codecs.iterdecode(itertools.chain([head], rest), encoding, errors)
