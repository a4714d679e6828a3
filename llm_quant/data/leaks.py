"""Finds validation text in a training corpus by its tokens, whichever files the two came from.

The validation text is cut into passages, and a shorter document is one passage. A rolling hash then looks for
them at every position of the corpus.
"""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

import numpy as np
from filelock import FileLock

from llm_quant.data.cache import cache_folder
from llm_quant.data.tokens.tokenizer import ByteTokenizer, Tokenizer
from llm_quant.data.tokens.view import Tokens

logger = logging.getLogger(__name__)

# About 50 words. Unrelated texts share shorter passages by chance. Stored runs depend on every detail here.
PASSAGE_TOKENS, PASSAGE_BYTES = 64, 256
REMEMBER_ABOVE_TOKENS = 1 << 22

_BLOCK = 1 << 18
_EDGE = 4  # so many tokens at the ends of a text may be others where a longer text holds it
_BASE = 0x9E3779B97F4A7C15  # odd, and so it has an inverse modulo 2^64
_FILTER_BITS = 24
_PASSAGE = np.dtype([("hash", "u8"), ("start", "i2"), ("stop", "i2")])  # and which part of it validates


@dataclass(eq=False)
class HeldOut:
    """Validation tokens. `digest` identifies the corpus that they are a part of."""

    tokens: Tokens
    digest: str
    tokenizer: Tokenizer

    @property
    def length(self) -> int:
        return PASSAGE_BYTES if isinstance(self.tokenizer, ByteTokenizer) else PASSAGE_TOKENS

    @cached_property
    def passages(self) -> np.ndarray:
        whole, found = self.tokens.whole(), [np.empty(0, _PASSAGE)]
        for stretch in self.tokens.stretches:
            for start in stretch[::_BLOCK]:
                first, stop = max(0, start - self.length), min(start + _BLOCK, stretch.stop)
                ids = whole[first : stop + self.length]  # the text around it makes a short part findable
                places = np.array(list(self._places(ids, start - first, stop - first)), int).reshape(-1, 2)
                passages = np.empty(len(places), _PASSAGE)
                passages["hash"] = _Hashes(ids).of(*places.T)
                inside = places.clip(start - first, stop - first) - places[:, :1]
                passages["start"], passages["stop"] = inside.T
                found.append(passages)
        return np.concatenate(found)

    def _places(self, ids: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield passages that cover `ids[start:stop]`, each within one document."""
        ends = (np.flatnonzero(ids == self.tokenizer.eos_id) + 1).tolist()
        for first, last in pairwise([0, *ends, len(ids)]):
            low, high, length = max(first, start), min(last, stop), self.length
            if low >= high or last - first < 2:
                continue
            if last - first < length:
                yield first, last
                continue
            edges = low + _EDGE, high - length, high - length - _EDGE
            for at in {max(first, min(at, last - length)) for at in (*range(low, high, length), *edges)}:
                if low < at + length and at < high:
                    yield at, at + length


def find_copies(tokens: Tokens, digest: str, held_out: Sequence[HeldOut]) -> list[range]:
    """Return the spans of `tokens` that are held-out text, in order. A long search is done only once."""
    if len(tokens) + sum(len(each.tokens) for each in held_out) <= REMEMBER_ABOVE_TOKENS:
        return _search(tokens, held_out)
    key = [digest, *((each.digest, each.tokens.stretches, each.tokenizer.eos_id) for each in held_out)]
    note = cache_folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.copies"

    def recall() -> list[range]:
        return [range(*span) for span in json.loads(note.read_bytes())]

    with suppress(OSError, ValueError):
        return recall()
    spans = None
    with suppress(OSError):  # token files need no cache, so it may be missing or read-only
        note.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{note}.lock"):
            with suppress(OSError, ValueError):
                return recall()
            logger.info(f"Searching {len(tokens):,} training tokens for validation text")
            spans = _search(tokens, held_out)
            note.write_text(json.dumps([(span.start, span.stop) for span in spans]))
    return _search(tokens, held_out) if spans is None else spans


def _search(tokens: Tokens, held_out: Sequence[HeldOut]) -> list[range]:
    index = _Index(np.concatenate([each.passages for each in held_out]))
    length, end_id = held_out[0].length, held_out[0].tokenizer.eos_id
    spans: list[range] = []
    for block in range(0, len(tokens), _BLOCK):
        first = max(0, block - 1)  # the id before it says whether a document starts there
        ids = tokens[first : block + _BLOCK + length]
        hashes = _Hashes(ids)
        bounds = np.flatnonzero(np.append(not block, ids == end_id))
        (short,) = np.nonzero(np.diff(bounds) < length)
        at, long_parts = index.find(hashes.rolling(length))
        which, short_parts = index.find(hashes.of(bounds[short], bounds[short + 1]))
        found = np.concatenate([long_parts + at[:, None], short_parts + bounds[short[which], None]])
        spans += _merged(first + found)
    return _merged(np.array([(span.start, span.stop) for span in spans], int).reshape(-1, 2))


def _merged(spans: np.ndarray) -> list[range]:
    """Join rows of (start, stop) that overlap or touch."""
    if not len(spans):
        return []
    starts, stops = np.sort(spans, axis=0).T
    (gaps,) = np.nonzero(starts[1:] > stops[:-1])
    return list(map(range, starts[np.append(0, gaps + 1)].tolist(), stops[np.append(gaps, -1)].tolist()))


class _Index:
    """Passages by their hashes. A table of the hashes' first bits rules most positions out at once."""

    def __init__(self, passages: np.ndarray) -> None:
        self._hashes, which = np.unique(passages["hash"], return_inverse=True)
        self._parts = np.tile([PASSAGE_BYTES, 0], (len(self._hashes), 1))
        np.minimum.at(self._parts[:, 0], which, passages["start"])
        np.maximum.at(self._parts[:, 1], which, passages["stop"])
        self._filter = np.zeros(1 << _FILTER_BITS, bool)
        self._filter[_first_bits(self._hashes)] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of the known hashes, and for each the part of its passage that validates."""
        (likely,) = np.nonzero(self._filter[_first_bits(hashes)])
        rows = np.searchsorted(self._hashes, hashes[likely]).clip(max=len(self._hashes) - 1)
        is_known = self._hashes[rows] == hashes[likely]
        return likely[is_known], self._parts[rows[is_known]]


def _first_bits(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(64 - _FILTER_BITS)).view(np.int64)


class _Hashes:
    """Polynomial hashes modulo 2^64 of any spans of `ids`, as differences of one cumulative sum."""

    def __init__(self, ids: np.ndarray) -> None:
        self._sums = np.zeros(len(ids) + 1, np.uint64)
        np.cumsum((ids.astype(np.uint64) + np.uint64(1)) * _powers(_BASE)[: len(ids)], out=self._sums[1:])
        self._inverses = _powers(pow(_BASE, -1, 2**64))[1:]

    def of(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return (self._sums[stops] - self._sums[starts]) * self._inverses[starts]

    def rolling(self, length: int) -> np.ndarray:
        differences = self._sums[length:] - self._sums[:-length]
        return differences * self._inverses[: len(differences)]


@cache
def _powers(base: int) -> np.ndarray:
    return np.full(_BLOCK + 4 * PASSAGE_BYTES, base, np.uint64).cumprod()
