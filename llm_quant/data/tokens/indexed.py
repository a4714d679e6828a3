"""Megatron's indexed format. PREFIX.bin is the ids, back to back. PREFIX.idx is a header, then each
sequence's length (int32), each sequence's byte offset (int64), and the sequence at which each document
starts, followed by their count (int64). All of it is little-endian.

Older tools' "lazy" and "cached" index is read too. After its header come int64 columns: where each sequence's
shape starts and where its ids start (both with a last entry for the end), the shapes, and the documents.

Conversations have marks in their ids, and so a magic of their own, lest another tool take them for text.
"""

import filecmp
import hashlib
import os
import shutil
import struct
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from llm_quant.data.kinds import name_some
from llm_quant.data.scratch import scratch_folder
from llm_quant.data.tokens.marked import Chats
from llm_quant.data.tokens.tokenizer import Tokenizer
from llm_quant.data.tokens.view import Tokens
from llm_quant.errors import InputError

MAX_SEQUENCE_TOKENS = 2**31 - 1  # a longer document is stored as several sequences
SCAN_BLOCKS, SCAN_BLOCK_TOKENS = 256, 1 << 18  # opening reads this much at most: 67 million tokens

Run = tuple[Sequence[int] | np.ndarray, bool]  # ids, and whether they end a document

_MAGIC, _LAZY_MAGIC, _CHAT_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0", b"LQCHATS\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_LAZY_HEADER = struct.Struct("<8s6Q")  # magic, version, code, width, sequences, shapes, documents + 1
# Codes 6 and 7 are floats, on whose widths Megatron's versions and GPT-NeoX disagree. No ids use them.
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_REMAKE = "Copy the pair of files again, or make it anew with `llm-quant prepare`."


def pair(prefix: Path) -> tuple[Path, Path]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def write_indexed(
    prefix: Path, runs: Iterable[Run], vocab_size: int, end_id: int | None, are_chats: bool = False
) -> tuple[int, int]:
    """Write the runs, with any `end_id` after each document. Return the counts of documents and tokens.

    Nothing is overwritten: a file that is there with other content raises `FileExistsError`.
    """
    bin_path, idx_path = pair(prefix)
    if idx_path.exists() and not bin_path.exists():  # not a leftover of ours: we write the index last
        raise FileExistsError(None, None, idx_path)
    with suppress(FileExistsError):  # a file in the folder's place is reported by the next line
        prefix.parent.mkdir(parents=True)
    code = 8 if vocab_size < 65500 and not are_chats else 4  # for text, Megatron's own choice
    with scratch_folder(prefix.parent) as scratch:
        counts = _write(scratch / "new", runs, _CHAT_MAGIC if are_chats else _MAGIC, code, end_id, bin_path)
        places = dict(zip(pair(scratch / "new"), pair(prefix), strict=True))
        for new, path in places.items():
            if path.exists() and not filecmp.cmp(new, path, shallow=False):
                raise FileExistsError(None, None, path)
        for new, path in places.items():
            if not path.exists():
                new.replace(path)
    return counts


def _write(
    new: Path, runs: Iterable[Run], magic: bytes, code: int, end_id: int | None, old: Path
) -> tuple[int, int]:
    """Write the pair of files at the prefix `new`. If the .bin `old` exists, the ids must equal its own."""
    dtype = np.dtype(_DTYPES[code])
    end_of_document = b"" if end_id is None else np.array(end_id, dtype).tobytes()
    documents = empty = sequences = tokens = length = 0

    with ExitStack() as stack:
        bin_file, idx_file = (stack.enter_context(path.open("wb")) for path in pair(new))
        earlier = stack.enter_context(old.open("rb")) if old.exists() else None
        # The index grows with the corpus, so its second and third columns wait on disk, not in memory.
        offsets, document_starts = (stack.enter_context(TemporaryFile(dir=new.parent)) for _ in range(2))

        def write_ids(ids: bytes) -> None:
            if earlier and earlier.read(len(ids)) != ids:  # at once, and not after hours of tokenizing
                raise FileExistsError(None, None, old)
            bin_file.write(ids)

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
        idx_file.write(_HEADER.pack(magic, 1, code, sequences, documents + empty + 1))
        for file in (bin_file, idx_file):
            file.flush()
            os.fsync(file.fileno())
    return documents, tokens


class Index:
    """A validated .idx, which gives the `dtype` and the `count` of the ids."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            header = file.read(_LAZY_HEADER.size).ljust(_LAZY_HEADER.size, b"\0")
        self.has_chats = header.startswith(_CHAT_MAGIC)
        self.count = self._read_lazy(header) if header.startswith(_LAZY_MAGIC) else self._read_mapped(header)

    def sequence_start(self, sequence: int) -> int:
        """Return the position in the corpus of a sequence's first id."""
        return self._read_index("<i8", self._starts_at + 8 * sequence) // self._steps_per_token

    def bounds(self) -> np.ndarray:
        """Return where each sequence of an "mmap" index starts, and where the last one ends."""
        sequences = (self._starts_at - _HEADER.size) // 4
        lengths = np.fromfile(self.path, "<i4", count=sequences, offset=_HEADER.size)
        bounds = np.append(0, lengths.cumsum(dtype=np.int64))
        if bounds[-1] != self.count or lengths.min() < 1 or self.dtype.itemsize != 4:
            raise InputError(f"{self.path} is damaged. {_REMAKE}")
        return bounds

    def _read_index(self, dtype: str, offset: int) -> int:
        return int(np.fromfile(self.path, dtype, count=1, offset=offset)[0])

    def _read_mapped(self, header: bytes) -> int:
        """Parse the header of an "mmap" index, and return the count of tokens."""
        magic, version, code, sequences, documents = _HEADER.unpack_from(header)
        end = _HEADER.size + 12 * sequences + 8 * documents
        self._check_header(magic in (_MAGIC, _CHAT_MAGIC) and version == 1, end, code)
        self._starts_at, self._steps_per_token = _HEADER.size + 4 * sequences, self.dtype.itemsize
        # A multimodal index goes on with a byte for each sequence, which is 0 for text.
        if np.fromfile(self.path, "i1", count=SCAN_BLOCK_TOKENS, offset=end).any():
            raise InputError(f"{self.path} marks sequences that are not text. Make a corpus of the text.")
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
            raise InputError(f"{self.path} is not an index in Megatron's format, version 1. {_REMAKE}")
        if self.path.stat().st_size < end:
            raise InputError(f"{self.path} is truncated. {_REMAKE}")
        if code not in _DTYPES:
            raise InputError(f"{self.path} has dtype code {code}, which is not an integer type. {_REMAKE}")
        self.dtype: np.dtype = np.dtype(_DTYPES[code])


@dataclass(frozen=True, eq=False)
class Stored:
    """The validated token ids of some files, in place or in the cache."""

    tokens: Tokens
    tokenizer: Tokenizer
    digest: str  # of the ids
    revision: str  # changes with any edit, which `digest` may miss: it only samples a large corpus
    block: int  # the length of a packed row: the ids are cut only at its multiples


def open_indexed(prefix: Path, tokenizer: Tokenizer) -> Stored:
    bin_path, idx_path = pair(prefix)
    try:
        index = Index(idx_path)
        size, expected = bin_path.stat().st_size, index.count * index.dtype.itemsize
        if size != expected:
            problem = "is truncated" if size < expected else "does not belong to its index"
            raise InputError(
                f"{bin_path} {problem}: it has {size:,} bytes, "
                f"and {idx_path.name} describes {expected:,}. {_REMAKE}"
            )
        if not size:
            raise InputError(f"{bin_path} holds no tokens. {_REMAKE}")
        if index.has_chats:
            chats = Chats(bin_path, index.dtype, index.bounds(), tokenizer.eos_id)
            return check_and_hash(chats, [bin_path], tokenizer)
        return check_and_hash(Tokens(bin_path, index.dtype, index.count), [bin_path], tokenizer)
    except OSError as error:
        raise InputError(
            f"{error.filename or prefix} cannot be read: {error.strerror}. "
            "An indexed corpus is a .bin and an .idx, as `llm-quant prepare` and Megatron write them."
        ) from None


def check_and_hash(tokens: Tokens, files: list[Path], tokenizer: Tokenizer, block: int = 1) -> Stored:
    """Check and hash the ids of `files`. A large corpus is only sampled, from its start to its end."""
    digest = hashlib.sha256(str(len(tokens)).encode())
    count = -(-len(tokens) // SCAN_BLOCK_TOKENS)
    for scanned in np.linspace(0, count - 1, min(count, SCAN_BLOCKS)).round():
        start = int(scanned) * SCAN_BLOCK_TOKENS
        ids = tokens[start : start + SCAN_BLOCK_TOKENS]
        check_ids(ids, start, name_some(files, 1), tokenizer)
        digest.update(
            tokens.marked(slice(start, start + len(ids))).data if isinstance(tokens, Chats) else ids.data
        )
    revision = f"{digest.hexdigest()} {[file.stat().st_mtime_ns for file in files]}"
    return Stored(tokens, tokenizer, digest.hexdigest(), revision, block)


def check_ids(ids: np.ndarray, start: int, name: str, tokenizer: Tokenizer) -> None:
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
