"""Token files without an index, read in place.

nanoGPT's are nothing but ids. llm.c's and modded-nanogpt's begin with 256 int32s: a magic number, a version,
and the count of the ids that follow. A .npy has NumPy's header, but Dolma's and OLMo's are bare.
"""

import bisect
import itertools
import logging
import os
import re
import struct
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from llm_quant.data.kinds import name_some
from llm_quant.data.tokens.indexed import Stored, check_and_hash, first_outside
from llm_quant.data.tokens.tokenizer import Tokenizer
from llm_quant.data.tokens.view import Tokens
from llm_quant.errors import InputError, reading
from logging_hooks.text import OPENERS

logger = logging.getLogger(__name__)

_HEADER, _HEADER_BYTES = struct.Struct("<3i"), 1024
_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # GPT-2's ids, and Llama 3's
_BARE_DTYPES = ("<i8", "<u4", "<u2")  # widest first: wide ids also pass for narrow ones with zeros between
_SAMPLE_BYTES = 1 << 20
_TEXT = re.compile(rb"[\t\n\r -~]*")


class _Layout(NamedTuple):
    dtype: np.dtype
    offset: int  # of the first id
    row_length: int = 1


class ShardedTokens(Tokens):
    """Reads several files as one. Each read opens its file, since there may be too many to keep open."""

    def __init__(self, files: list[Path], dtype: np.dtype, offsets: list[int]) -> None:
        sizes = [file.stat().st_size - offset for file, offset in zip(files, offsets, strict=True)]
        super().__init__(files[0], dtype, sum(sizes) // dtype.itemsize)
        self._files, self._offsets, self._bounds = files, offsets, [0, *itertools.accumulate(sizes)]

    def _read(self, target: memoryview, position: int) -> int:
        index = bisect.bisect_right(self._bounds, position) - 1
        start, end = self._bounds[index : index + 2]
        with reading(self._files[index]), self._files[index].open("rb", buffering=0) as file:
            offset = self._offsets[index] + position - start
            return os.preadv(file.fileno(), [target[: end - position]], offset)


def open_shards(files: list[Path], tokenizer: Tokenizer) -> Stored:
    with reading():
        layouts = [_layout_of(file, tokenizer) for file in files]
        dtype, offset, row_length = layouts[0]
        for file, layout in zip(files, layouts, strict=True):
            if (layout.dtype, bool(layout.offset), layout.row_length) != (dtype, bool(offset), row_length):
                raise InputError(f"{files[0]} and {file} are token files of two kinds. Give those of one.")
        tokens = ShardedTokens(files, dtype, [layout.offset for layout in layouts])
        stored = check_and_hash(tokens, files, tokenizer, row_length)
    if not offset:
        logger.warning(
            f"No header or index says what {name_some(files, 1)} holds. It is read as {dtype.name}, the "
            f"widest type in which it has only ids of {tokenizer.name}."
        )
    if not offset and (meta := files[0].with_name("meta.pkl")).exists():
        logger.warning(
            f"Warning: {meta} shows that the ids have their own vocabulary. Losses are right, but "
            f"samples and exports will take them for {tokenizer.name}'s."
        )
    return stored


def _layout_of(path: Path, tokenizer: Tokenizer) -> _Layout:
    with path.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
    if head.startswith(b"\x93NUMPY"):
        return _array_layout(path)
    size, (magic, version, count) = path.stat().st_size, _HEADER.unpack_from(head.ljust(_HEADER.size, b"\0"))
    if magic not in (known for known, _ in _DTYPES):
        return _Layout(_bare_dtype(path, head, size, tokenizer), 0)
    if size >= _HEADER_BYTES and (magic, version) not in _DTYPES:
        raise InputError(f"{path} is an llm.c shard of version {version}, which is not supported.")
    dtype = np.dtype(_DTYPES.get((magic, version), "<u2"))
    if size != (expected := _HEADER_BYTES + count * dtype.itemsize) or not count:
        problem = "is truncated" if size < expected else "does not match its header" if count else "is empty"
        raise InputError(f"{path} {problem}: it has {size:,} bytes for {count:,} tokens. Copy it again.")
    return _Layout(dtype, _HEADER_BYTES)


def _array_layout(path: Path) -> _Layout:
    try:
        array = np.load(path, mmap_mode="r")  # reads only the header, and unpickles nothing
    except (ValueError, SyntaxError, TokenError) as error:
        raise InputError(f"{path} is truncated, or is not a plain array ({error}). Save it again.") from None
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
        raise InputError(
            f"{path} holds {array.dtype.name} of shape {array.shape}. "
            "Token ids are whole numbers, in one row or in several of one length, saved in C order."
        )
    if not array.size or array.offset + array.nbytes != path.stat().st_size:
        raise InputError(f"{path} holds {'several arrays' if array.size else 'no tokens'}. Save it again.")
    return _Layout(array.dtype, array.offset, array.shape[1] if array.ndim == 2 and len(array) > 1 else 1)


def _bare_dtype(path: Path, head: bytes, size: int, tokenizer: Tokenizer) -> np.dtype:
    if size < 2:
        raise InputError(f"{path} holds no tokens.")
    # gzip's two bytes are also GPT-2's id 35,615, so its method and flags must fit too.
    if re.match(rb"(?!\x1f\x8b(?!\x08[\0-\x1f]))(%s)" % b"|".join(OPENERS), head):
        raise InputError(f"{path} is compressed, and a token file is read in place. Unpack it.")
    if head.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a NumPy or PyTorch archive. Save only its ids, with `numpy.save`.")
    if size >= 64 and len(_TEXT.sub(b"", head[:4096])) * 20 < len(head[:4096]):
        raise InputError(f"{path} holds text, and its name says tokens. Rename it to {path.stem}.txt.")
    for dtype in map(np.dtype, _BARE_DTYPES):
        ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
        if len(ids) and first_outside(ids, tokenizer.vocab_size) is None:
            if size % dtype.itemsize:
                raise InputError(f"{path} is truncated: it ends within an id of {dtype.name}. Copy it again.")
            return dtype
    raise InputError(
        f"{path} has no header or index, and its type is unclear: in 16, 32 and 64 bits alike it has ids "
        f"that {tokenizer.name} lacks ({tokenizer.vocab_size:,} ids). Set TOKENIZER to the one that made it."
    )
