"""Megatron's indexed format. PREFIX.bin is the ids, back to back. PREFIX.idx is a header, then each
sequence's length (int32), each sequence's byte offset (int64), and the sequence at which each document
starts, followed by their count (int64). All of it is little-endian.

Older tools' "lazy" and "cached" index is read too. After its header come int64 columns: where each sequence's
shape starts and where its ids start (both with a last entry for the end), the shapes, and the documents.
"""

import filecmp
import hashlib
import os
import shutil
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import numpy as np

from llm_quant.data.scratch import scratch_folder
from llm_quant.data.tokens.tokenizer import Tokenizer
from llm_quant.data.tokens.view import Tokens
from llm_quant.errors import InputError

MAX_SEQUENCE_TOKENS = 2**31 - 1  # a longer document is stored as several sequences
SCAN_BLOCKS, SCAN_BLOCK_TOKENS = 256, 1 << 18  # opening reads this much at most: 67 million tokens

Run = tuple[Sequence[int] | np.ndarray, bool]  # ids, and whether they end a document

_MAGIC, _LAZY_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_LAZY_HEADER = struct.Struct("<8s6Q")  # magic, version, code, width, sequences, shapes, documents + 1
# Codes 6 and 7 are floats, on whose widths Megatron's versions and GPT-NeoX disagree. No ids use them.
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_REMAKE = "Copy the pair of files again, or make it anew with `llm-quant prepare`."


def pair(prefix: Path) -> tuple[Path, Path]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def write_indexed(prefix: Path, runs: Iterable[Run], vocab_size: int, end_id: int | None) -> tuple[int, int]:
    """Write the runs, with any `end_id` after each document. Return the counts of documents and tokens.

    Nothing is overwritten: a file that is there with other content raises `FileExistsError`.
    """
    bin_path, idx_path = pair(prefix)
    if idx_path.exists() and not bin_path.exists():  # not a leftover of ours: we write the index last
        raise FileExistsError(None, None, idx_path)
    with suppress(FileExistsError):  # a file in the folder's place is reported by the next line
        prefix.parent.mkdir(parents=True)
    with scratch_folder(prefix.parent) as scratch:
        new_bin, new_idx = pair(scratch / "new")
        with new_bin.open("wb") as bin_file, new_idx.open("wb") as idx_file, ExitStack() as stack:
            earlier = stack.enter_context(bin_path.open("rb")) if bin_path.exists() else None

            def write_ids(ids: bytes) -> None:
                if earlier and earlier.read(len(ids)) != ids:  # at once, and not after hours of tokenizing
                    raise FileExistsError(None, None, bin_path)
                bin_file.write(ids)

            counts = _write(write_ids, idx_file, scratch, runs, vocab_size, end_id)
            for file in (bin_file, idx_file):
                file.flush()
                os.fsync(file.fileno())
        places = {new_bin: bin_path, new_idx: idx_path}
        for new, path in places.items():
            if path.exists() and not filecmp.cmp(new, path, shallow=False):
                raise FileExistsError(None, None, path)
        for new, path in places.items():
            if not path.exists():
                new.replace(path)
    return counts


def _write(
    write_ids: Callable[[bytes], None],
    idx_file: BinaryIO,
    scratch: Path,
    runs: Iterable[Run],
    vocab_size: int,
    end_id: int | None,
) -> tuple[int, int]:
    code = 8 if vocab_size < 65500 else 4  # Megatron's own choice
    dtype = np.dtype(_DTYPES[code])
    end_of_document = b"" if end_id is None else np.array(end_id, dtype).tobytes()
    documents = empty = sequences = tokens = length = 0

    # The index grows with the corpus, so its second and third columns wait on disk, not in memory.
    with TemporaryFile(dir=scratch) as offsets, TemporaryFile(dir=scratch) as document_starts:

        def end_sequence() -> None:
            nonlocal sequences, tokens, length
            idx_file.write(struct.pack("<i", length))
            offsets.write(struct.pack("<q", tokens * dtype.itemsize))
            sequences, tokens, length = sequences + 1, tokens + length, 0

        idx_file.seek(_HEADER.size)
        document_starts.write(struct.pack("<q", 0))
        for ids, is_last in runs:
            if length and len(ids) and length + len(ids) >= MAX_SEQUENCE_TOKENS:
                end_sequence()
            write_ids(np.asarray(ids, dtype).tobytes())
            length += len(ids)
            if not is_last:
                continue
            if length:
                write_ids(end_of_document)
                length += len(end_of_document) // dtype.itemsize
                end_sequence()
                documents += 1
            else:  # Megatron lists it among the documents, with no sequence
                empty += 1
            document_starts.write(struct.pack("<q", sequences))
        for column in (offsets, document_starts):
            column.seek(0)
            shutil.copyfileobj(column, idx_file)
    idx_file.seek(0)
    idx_file.write(_HEADER.pack(_MAGIC, 1, code, sequences, documents + empty + 1))
    return documents, tokens


class IndexedCorpus:
    """A validated .bin and .idx pair: `tokens` reads the ids, and `digest` identifies them."""

    def __init__(self, prefix: Path, tokenizer: Tokenizer) -> None:
        self.bin_path, self.idx_path = pair(prefix)
        try:
            with self.idx_path.open("rb") as file:
                header = file.read(_LAZY_HEADER.size).ljust(_LAZY_HEADER.size, b"\0")
            count = self._read_lazy(header) if header.startswith(_LAZY_MAGIC) else self._read_mapped(header)
            self._check_size(count)
            self.tokens = Tokens(self.bin_path, self._dtype, count)
            self.digest = check_and_hash(self.tokens, self.bin_path, tokenizer)
        except OSError as error:
            raise InputError(
                f"{error.filename or prefix} cannot be read: {error.strerror}. "
                "An indexed corpus is a .bin and an .idx, as `llm-quant prepare` and Megatron write them."
            ) from None

    def sequence_start(self, sequence: int) -> int:
        """Return the position in `tokens` of a sequence's first id."""
        return self._read_index("<i8", self._starts_at + 8 * sequence) // self._steps_per_token

    def _read_index(self, dtype: str, offset: int) -> int:
        return int(np.fromfile(self.idx_path, dtype, count=1, offset=offset)[0])

    def _read_mapped(self, header: bytes) -> int:
        """Parse the header of an "mmap" index, and return the count of tokens."""
        magic, version, code, sequences, documents = _HEADER.unpack_from(header)
        end = _HEADER.size + 12 * sequences + 8 * documents
        self._check_header(magic == _MAGIC and version == 1, end, code)
        self._starts_at, self._steps_per_token = _HEADER.size + 4 * sequences, self._dtype.itemsize
        # A multimodal index goes on with a byte for each sequence, which is 0 for text.
        if np.fromfile(self.idx_path, "i1", count=SCAN_BLOCK_TOKENS, offset=end).any():
            raise InputError(f"{self.idx_path} marks sequences that are not text. Make a corpus of the text.")
        if not sequences:
            return 0
        return self.sequence_start(sequences - 1) + self._read_index("<i4", self._starts_at - 4)

    def _read_lazy(self, header: bytes) -> int:
        _, version, code, _, sequences, shapes, documents = _LAZY_HEADER.unpack(header)
        self._starts_at, self._steps_per_token = _LAZY_HEADER.size + 8 * (sequences + 1), 1
        # fairseq's index has the same magic, but no documents, and so a 0 in the place of their count.
        end = self._starts_at + 8 * (sequences + 1 + shapes + documents)
        self._check_header(version == 1 and documents > 0, end, code)
        return self.sequence_start(sequences)

    def _check_header(self, is_known: bool, end: int, code: int) -> None:
        if not is_known:
            raise InputError(f"{self.idx_path} is not an index in Megatron's format, version 1. {_REMAKE}")
        if self.idx_path.stat().st_size < end:
            raise InputError(f"{self.idx_path} is truncated. {_REMAKE}")
        if code not in _DTYPES:
            raise InputError(
                f"{self.idx_path} has dtype code {code}, which is not an integer type. {_REMAKE}"
            )
        self._dtype: np.dtype = np.dtype(_DTYPES[code])

    def _check_size(self, count: int) -> None:
        size, expected = self.bin_path.stat().st_size, count * self._dtype.itemsize
        if size != expected:
            problem = "is truncated" if size < expected else "does not belong to its index"
            raise InputError(
                f"{self.bin_path} {problem}: it has {size:,} bytes, "
                f"and {self.idx_path.name} describes {expected:,}. {_REMAKE}"
            )
        if not count:
            raise InputError(f"{self.bin_path} holds no tokens. {_REMAKE}")


def check_and_hash(tokens: Tokens, name: object, tokenizer: Tokenizer) -> str:
    """Check the ids and return their hash. A large corpus is only sampled, from first block to last."""
    digest = hashlib.sha256(str(len(tokens)).encode())
    blocks = -(-len(tokens) // SCAN_BLOCK_TOKENS)
    for block in np.linspace(0, blocks - 1, min(blocks, SCAN_BLOCKS)).round():
        start = int(block) * SCAN_BLOCK_TOKENS
        ids = tokens[start : start + SCAN_BLOCK_TOKENS]
        check_ids(ids, start, name, tokenizer)
        digest.update(ids.data)
    return digest.hexdigest()


def check_ids(ids: np.ndarray, start: int, name: object, tokenizer: Tokenizer) -> None:
    """Refuse ids that the tokenizer lacks. `start` is the position of the first in its corpus."""
    if (at := first_outside(ids, tokenizer.vocab_size)) is not None:
        raise InputError(
            f"{name}: token {start + at:,} has id {ids[at]}, outside the vocabulary of "
            f"{tokenizer.name} ({tokenizer.vocab_size:,} ids). Set TOKENIZER to the one that made it."
        )


def first_outside(ids: np.ndarray, vocab_size: int) -> int | None:
    """Return the position of the first id outside a vocabulary of this size, or None."""
    if int(ids.min()) >= 0 and int(ids.max()) < vocab_size:
        return None
    wide = ids.astype(np.int64)
    return int(np.argmax((wide < 0) | (wide >= vocab_size)))
